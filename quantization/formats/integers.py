"""What the formats that pack integers into 32-bit words share: offsets and scattered groups."""

from collections.abc import Callable
from functools import cache

import numpy as np

from quantization import views
from quantization.formats.base import Layout
from quantization.tensor import INT4, INT8, Stored
from weight_mapping.arrays import materialize
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import Tensor

CODES = {4: INT4, 8: INT8}
BITS = {INT4: 4, INT8: 8}


def signed(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields less `2**(bits - 1)`. Codes and zeros move alike, so `q - zero` stays."""
    top_bit = np.uint8(1 << bits - 1)
    return views.mapped(fields, CODES[bits], lambda part: part ^ top_bit)


def unsigned(codes: Tensor) -> Tensor:
    """The inverse of `signed`."""
    bits = BITS[codes.dtype]
    top_bit = np.uint8(1 << bits - 1)
    mask = np.uint8((1 << bits) - 1)
    return views.mapped(codes, np.uint8, lambda part: (part.view(np.uint8) ^ top_bit) & mask)


def sort_inputs(codes: Tensor, groups: Tensor, layout: Layout, name: str) -> tuple[Tensor, Tensor | None]:
    """Codes whose groups are contiguous, and the order of inputs that makes them so, if one is needed."""
    inputs = codes.shape[-1]

    @cache
    def order() -> np.ndarray:
        stored = materialize(groups)
        result = np.argsort(stored, kind="stable") if layout.ordered else np.arange(inputs)
        if not np.array_equal(stored[result], np.arange(inputs) // (layout.columns or inputs)):
            kind = "groups" if layout.ordered else "consecutive groups (the config declares no act-order)"
            raise CheckpointError(f"{name} does not put the inputs in {kind} of {layout.columns or inputs}.")
        return result.astype(np.int32)

    if layout.ordered:
        return views.permuted(codes, order), _computed((1, inputs), lambda: order()[None])

    def checked(part: np.ndarray) -> np.ndarray:
        order()
        return part

    return views.mapped(codes, codes.dtype, checked), None


def scatter_inputs(weight: Stored, layout: Layout) -> tuple[Tensor, Tensor | None]:
    """The inverse of `sort_inputs`: the codes in the layer's own order, and each input's group."""
    order = weight.order
    inputs = weight.shape[-1]
    if order is None:
        return weight.codes, None
    position = cache(lambda: np.argsort(materialize(order)[0]).astype(np.int32))
    groups = _computed((inputs,), lambda: position() // (layout.columns or inputs))
    return views.permuted(weight.codes, position), groups


def _computed(shape: tuple[int, ...], values: Callable[[], np.ndarray]) -> Tensor:
    return views.View(shape, np.dtype(np.int32), lambda index: values()[index])
