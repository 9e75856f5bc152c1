"""`quant_method: fp8`: e4m3 codes with a scale per block (DeepSeek, Qwen3) or per tensor."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from quantization import views
from quantization.formats.base import FLOATS, Format, Layout, Source
from quantization.tensor import F32, FP8, Stored
from weight_mapping.tensor import Tensor

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_SUFFIXES = (".weight_scale", ".weight_scale_inv")


class BlockFP8(Format):
    method = "fp8"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "fmt", "e4m3")
        self._choice(settings, "activation_scheme", "dynamic", "static")
        block = settings.get("weight_block_size")
        rows, columns = (None, None) if block is None else self._block(block, "weight_block_size")
        self._layout = Layout(FP8, rows, columns, scale=F32, exponents=settings.get("scale_fmt") == "ue8m0")
        # Despite its name, weight_scale_inv multiplies.
        self._suffix = "_scale" if block is None else "_scale_inv"
        # Scales that are powers of two may be stored as their exponents, and those as plain bytes.
        self._exponents = (_E8M0, np.dtype(np.uint8)) if self._layout.exponents else (_E8M0,)
        self._float = self._exempt(settings, "lm_head")

    def layout(self, name: str) -> Layout | None:
        return None if self._float.search(name) else self._layout

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(_SUFFIXES):
            return None
        weight = name.removesuffix("_inv").removesuffix("_scale")
        codes = source.take(weight, [FP8], (None, None))
        stored = source.left[name]
        scale = source.blockwise(name, (*FLOATS, *self._exponents), self._layout, codes.shape)
        if name != weight + self._suffix or stored.dtype in self._exponents:
            source.extras[name] = stored
        if stored.dtype in self._exponents:
            scale = views.mapped(scale, F32, lambda part: part.view(_E8M0).astype(F32))
        return weight, Stored(codes, scale)

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if any(name + suffix in extras for suffix in ("_scale", "_scale_inv")):  # In the source's spelling.
            return {name: weight.codes}
        scale = self._layout.gather(weight.scale, weight.shape)
        if self._suffix == "_scale":
            scale = views.reshaped(scale, ())
        return {name: weight.codes, name + self._suffix: scale}
