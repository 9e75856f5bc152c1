"""`quant_method: awq`: 4-bit codes and zero points, packed along the outputs in an interleaved order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantization import views
from quantization.formats.base import FLOATS, WORDS, Format, Layout, Source
from quantization.formats.integers import signed, unsigned
from quantization.tensor import INT4, Stored
from weight_mapping.tensor import Tensor

_LANES = [0, 2, 4, 6, 1, 3, 5, 7]


class AWQ(Format):
    method = "awq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "bits", 4)
        self._choice(settings, "version", "gemm")
        self._choice(settings, "format", "gemm")
        self._choice(settings, "zero_point", True)
        group = self._size(settings.get("group_size", 128), "group_size")
        self._layout = Layout(INT4, columns=group, zero_point=True)
        self._float = self._exempt(settings, "lm_head")

    def layout(self, name: str) -> Layout | None:
        return None if self._float.search(name) else self._layout

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(".qweight"):
            return None
        module = name.removesuffix(".qweight")
        codes = _unpack(source.take(name, WORDS, (None, None)))
        outputs, groups = self._layout.blocks(codes.shape)
        scale = views.transposed(source.take(module + ".scales", FLOATS, (groups, outputs)))
        zeros = _unpack(source.take(module + ".qzeros", WORDS, (groups, outputs // 8)))
        scale, zeros = (self._layout.spread(part, codes.shape) for part in (scale, zeros))
        return module + ".weight", Stored(codes, scale, zeros)

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert weight.zero_point is not None
        module = name.removesuffix(".weight")
        return {
            module + ".qweight": _pack(weight.codes),
            module + ".qzeros": _pack(self._layout.gather(weight.zero_point, weight.shape)),
            module + ".scales": views.transposed(self._layout.gather(weight.scale, weight.shape)),
        }


def _unpack(words: Tensor) -> Tensor:
    return views.transposed(signed(views.unpacked(words, 4, lanes=_LANES), 4))


def _pack(codes: Tensor) -> Tensor:
    return views.packed(unsigned(views.transposed(codes)), 4, np.int32, _LANES)
