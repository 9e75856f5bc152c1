"""`quant_method: fp8`: e4m3 codes with a scale per block (DeepSeek, Qwen3) or per tensor."""

from collections.abc import Mapping
from typing import Any

from quantization import views
from quantization.formats.base import FLOATS, Format, Layout, Source
from quantization.tensor import F32, FP8, Stored
from weight_mapping.tensor import Tensor


class BlockFP8(Format):
    method = "fp8"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "fmt", "e4m3")
        self._choice(settings, "activation_scheme", "dynamic", "static")
        block = settings.get("weight_block_size")
        rows, columns = (None, None) if block is None else self._block(block, "weight_block_size")
        self._layout = Layout(FP8, rows, columns, scale=F32)
        # Despite its name, weight_scale_inv multiplies.
        self._suffix = "_scale" if block is None else "_scale_inv"
        self._float = self._exempt(settings, "lm_head")

    def layout(self, name: str) -> Layout | None:
        return None if self._float.search(name) else self._layout

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(".weight" + self._suffix):
            return None
        weight = name.removesuffix(self._suffix)
        codes = source.take(weight, [FP8], (None, None))
        return weight, Stored(codes, source.blockwise(name, FLOATS, self._layout, codes.shape))

    def _encode(self, name: str, weight: Stored) -> dict[str, Tensor]:
        scale = self._layout.gather(weight.scale, weight.shape)
        if self._suffix == "_scale":
            scale = views.reshaped(scale, ())
        return {name: weight.codes, name + self._suffix: scale}
