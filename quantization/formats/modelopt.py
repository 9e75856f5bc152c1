"""`quant_method: modelopt`, from NVIDIA's Model Optimizer: NVFP4, FP8 with one scale, or some of each."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from quantization import views
from quantization.formats import nvfp4
from quantization.formats.base import FLOATS, Format, Layout, Source
from quantization.tensor import F32, FP4, FP8, Stored
from weight_mapping.errors import ConfigError
from weight_mapping.tensor import Tensor

_NVFP4 = nvfp4.Spelling(codes="", matrix_scale="_scale_2", divides=False)
_FP8 = Layout(FP8, rows=None, scale=F32)
_LAYOUTS = {"nvfp4": nvfp4.LAYOUT, "w4a16_nvfp4": nvfp4.LAYOUT, "fp8": _FP8}
_MIXED = "mixed_precision"


class ModelOpt(Format):
    method = "modelopt"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if "quantization" in settings:  # As hf_quant_config.json nests them.
            settings = self._section(settings, "quantization")
        if self._algorithm(settings, _MIXED) == _MIXED:
            layers = self._section(settings, "quantized_layers")
            self._layouts = {name: _LAYOUTS[self._algorithm(self._section(layers, name))] for name in layers}
        else:
            self._layouts = {"*": _LAYOUTS[self._algorithm(settings)]}
        self._float = [*self._names(settings, "ignore"), *self._names(settings, "exclude_modules")]

    def _algorithm(self, settings: Mapping[str, Any], *more: str) -> str:
        if not settings.get("quant_algo"):
            raise ConfigError("modelopt needs a quant_algo, such as NVFP4, in its settings.")
        algorithm = self._choice(settings, "quant_algo", *_LAYOUTS, *more)
        if _LAYOUTS.get(algorithm) is nvfp4.LAYOUT:
            self._choice(settings, "group_size", nvfp4.GROUP)
        return algorithm

    def layout(self, name: str) -> Layout | None:
        def covers(pattern: str) -> bool:
            return fnmatchcase(name, f"{pattern}.*") or fnmatchcase(name, f"*.{pattern}.*")

        if any(map(covers, self._float)):
            return None
        return next((layout for pattern, layout in self._layouts.items() if covers(pattern)), None)

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(".weight_scale"):
            return None
        weight = name.removesuffix("_scale")
        if weight in source.left and source.left[weight].dtype == FP8:
            codes = source.take(weight, [FP8], (None, None))
            return weight, Stored(codes, source.blockwise(name, FLOATS, _FP8, codes.shape))
        return weight, _NVFP4.decode(weight, source)

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if weight.codes.dtype == FP4:
            return _NVFP4.encode(name, weight, extras)
        return {
            name: weight.codes,
            name + "_scale": views.reshaped(_FP8.gather(weight.scale, weight.shape), ()),
        }
