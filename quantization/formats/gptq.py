"""`quant_method: gptq`: 4-bit or 8-bit codes packed along the inputs, whose groups may be scattered."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantization import views
from quantization.formats.base import FLOATS, WORDS, Format, Layout, Source
from quantization.formats.integers import CODES, scatter_inputs, signed, sort_inputs, unsigned
from quantization.tensor import Stored
from weight_mapping.errors import ConfigError
from weight_mapping.tensor import Tensor


class GPTQ(Format):
    method = "gptq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._bits = self._choice(settings, "bits", 4, 8)
        versions = {self._choice(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
        self._choice(settings, "pack_dtype", "int32")
        self._choice(settings, "is_marlin_format", False)
        if settings.get("dynamic"):
            raise ConfigError("gptq with per-module settings (`dynamic`) is not supported.")
        # The first version subtracts a 1 in every field from each packed word of zero points, with borrow.
        self._zero_offset = 0 if "gptq_v2" in versions else (2**32 - 1) // (2**self._bits - 1)
        group = self._size(settings.get("group_size", 128), "group_size")
        ordered = bool(settings.get("desc_act")) and group is not None
        self._layout = Layout(CODES[self._bits], columns=group, zero_point=True, ordered=ordered)
        self._float = self._exempt(settings, "visual", *([] if settings.get("lm_head") else ["lm_head"]))

    def layout(self, name: str) -> Layout | None:
        return None if self._float.search(name) else self._layout

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(".qweight"):
            return None
        module = name.removesuffix(".qweight")
        bits = self._bits
        layout = self._layout
        codes = signed(views.unpacked(views.transposed(source.take(name, WORDS, (None, None))), bits), bits)
        outputs, groups = layout.blocks(codes.shape)
        scale = source.take(module + ".scales", FLOATS, (groups, outputs))
        words = source.take(module + ".qzeros", WORDS, (groups, -(-outputs * bits // 32)))
        zeros = signed(views.unpacked(_plus(words, self._zero_offset), bits, outputs), bits)
        scale, zeros = (layout.spread(views.transposed(part), codes.shape) for part in (scale, zeros))
        order = None
        index = module + ".g_idx"
        if layout.ordered or index in source.left:
            codes, order = sort_inputs(codes, source.carry(index, WORDS, codes.shape[1:]), layout, index)
        return module + ".weight", Stored(codes, scale, zeros, order)

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert weight.zero_point is not None
        module = name.removesuffix(".weight")
        bits = self._bits
        layout = self._layout
        codes, groups = scatter_inputs(weight, layout)
        zeros = views.transposed(layout.gather(weight.zero_point, weight.shape))
        return {
            module + ".qweight": views.transposed(views.packed(unsigned(codes), bits, np.int32)),
            module + ".qzeros": _plus(views.packed(unsigned(zeros), bits, np.int32), -self._zero_offset),
            module + ".scales": views.transposed(layout.gather(weight.scale, weight.shape)),
        } | ({} if groups is None else {module + ".g_idx": groups})


def _plus(words: Tensor, offset: int) -> Tensor:
    """Add to whole words, which wrap around at 32 bits."""
    return views.mapped(words, np.int32, lambda part: part.view(np.uint32) + np.uint32(offset % 2**32))
