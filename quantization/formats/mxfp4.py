"""`quant_method: mxfp4` (GPT-OSS): stacked experts as e2m1 codes, with a power of two for every 32."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantization import views
from quantization.formats.base import Format, Layout, Source
from quantization.tensor import BF16, FP4, Stored
from weight_mapping.tensor import Tensor

_BYTES = (np.dtype(np.uint8),)


class MXFP4(Format):
    method = "mxfp4"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._float = self._exempt(settings, "lm_head")

    def layout(self, name: str) -> Layout | None:
        return (
            Layout(FP4, columns=32, exponents=True)
            if ".experts." in name and not self._float.search(name)
            else None
        )

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith("_blocks"):
            return None
        weight = name.removesuffix("_blocks")
        blocks = source.take(name, _BYTES, (None, None, None, 16))
        experts, outputs, groups, _ = blocks.shape
        exponents = source.take(weight + "_scales", _BYTES, (experts, outputs, groups))
        fields = views.unpacked(views.reshaped(blocks, (experts, outputs, groups * 16), keep=2), 4)
        # The float checkpoint is [expert, in, out].
        codes = views.transposed(views.mapped(fields, FP4, np.asarray))
        return weight, Stored(codes, views.transposed(views.mapped(exponents, BF16, _powers)))

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        experts, inputs, outputs = weight.shape
        fields = views.mapped(views.transposed(weight.codes), np.uint8, np.asarray)
        blocks = views.reshaped(
            views.packed(fields, 4, np.uint8), (experts, outputs, inputs // 32, 16), keep=2
        )
        exponents = views.mapped(views.transposed(weight.scale), np.uint8, _exponents)
        return {name + "_blocks": blocks, name + "_scales": exponents}


def _powers(exponents: np.ndarray) -> np.ndarray:
    """The bits of `2**(e - 127)` in bfloat16, which has the same bias. The smallest is subnormal."""
    return np.maximum(exponents.astype(np.uint16) << 7, 0x40)


def _exponents(powers: np.ndarray) -> np.ndarray:
    return (powers.view(np.uint16) >> 7).astype(np.uint8)
