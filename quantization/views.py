"""Lazy views of tensors, in pairs that undo each other. Formats are written in terms of these."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from weight_mapping.arrays import bounded, contiguous
from weight_mapping.tensor import Index, Tensor, whole


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """A tensor that is computed from others. `compute` gets a number for every start and stop."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[Index], np.ndarray]

    def read(self, index: Index) -> np.ndarray:
        return self.compute(bounded(index, self.shape))


def mapped(source: Tensor, dtype: np.typing.DTypeLike, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """Apply `change` to each element, and take the bits of the result as `dtype`."""
    return View(source.shape, np.dtype(dtype), lambda index: change(source.read(index)).view(dtype))


def transposed(source: Tensor) -> Tensor:
    """Swap the last two axes."""
    *outer, rows, columns = source.shape
    return View(
        (*outer, columns, rows),
        source.dtype,
        lambda index: source.read((*index[:-2], index[-1], index[-2])).swapaxes(-1, -2),
    )


def reshaped(source: Tensor, shape: tuple[int, ...], keep: int = 0) -> Tensor:
    """Reshape all but the first `keep` axes. The others are read whole."""

    def compute(index: Index) -> np.ndarray:
        part = source.read((*index[:keep], *whole(source.shape[keep:])))
        part = part.reshape(part.shape[:keep] + shape[keep:])
        return np.asarray(part[(slice(None),) * keep + index[keep:]])

    return View(shape, source.dtype, compute)


def repeated(source: Tensor, shape: tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
    """Element i of each axis is element `i // step` of the source."""

    def compute(index: Index) -> np.ndarray:
        spans = list(zip(index, steps, strict=True))
        part = source.read(tuple(slice(span.start // step, -(-span.stop // step)) for span, step in spans))
        for axis, (span, step) in enumerate(spans):
            if step > 1:
                part = part.take(np.arange(span.start, span.stop) // step - span.start // step, axis)
        return part

    return source if shape == source.shape else View(shape, source.dtype, compute)


def strided(source: Tensor, steps: tuple[int, ...]) -> Tensor:
    """Element i of each axis is element `i * step` of the source."""

    def compute(index: Index) -> np.ndarray:
        spans = (
            slice(span.start * step, (span.stop - 1) * step + 1 if span.stop else 0)
            for span, step in zip(index, steps, strict=True)
        )
        return source.read(tuple(spans))[tuple(slice(None, None, step) for step in steps)]

    shape = tuple(-(-size // step) for size, step in zip(source.shape, steps, strict=True))
    return source if shape == source.shape else View(shape, source.dtype, compute)


def permuted(source: Tensor, order: Callable[[], np.ndarray]) -> Tensor:
    """Column i is column `order()[i]` of the source."""

    def compute(index: Index) -> np.ndarray:
        return source.read((*index[:-1], slice(0, source.shape[-1]))).take(order()[index[-1]], -1)

    return View(source.shape, source.dtype, compute)


def unpacked(words: Tensor, bits: int, size: int | None = None, lanes: list[int] | None = None) -> Tensor:
    """The 4-bit or 8-bit fields along the last axis as uint8, least significant first.

    With `lanes`, field k of a word is column `lanes[k]` of its columns. `size` drops padding.
    """
    count = words.dtype.itemsize * 8 // bits

    def compute(index: Index) -> np.ndarray:
        span = index[-1]
        first = span.start // count
        fields = contiguous(words.read((*index[:-1], slice(first, -(-span.stop // count))))).view(np.uint8)
        if bits == 4:
            pairs = fields.astype("<u2")
            fields = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        if lanes:
            fields = fields.reshape(-1, count).take(np.argsort(lanes), 1).reshape(fields.shape)
        return fields[..., span.start - first * count : span.stop - first * count]

    return View((*words.shape[:-1], size or words.shape[-1] * count), np.dtype(np.uint8), compute)


def packed(fields: Tensor, bits: int, dtype: np.typing.DTypeLike, lanes: list[int] | None = None) -> Tensor:
    """The inverse of `unpacked`. A last word that is not full is padded with zeros."""
    count = np.dtype(dtype).itemsize * 8 // bits
    size = fields.shape[-1]

    def compute(index: Index) -> np.ndarray:
        start = index[-1].start * count
        stop = index[-1].stop * count
        part = contiguous(fields.read((*index[:-1], slice(start, min(stop, size)))))
        if stop > size:
            part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, stop - size)])
        if lanes:
            part = part.reshape(-1, count).take(lanes, 1).reshape(part.shape)
        if bits == 4:
            pairs = part.view("<u2")
            part = (pairs | pairs >> 4).astype(np.uint8)
        return part.view(dtype)

    return View((*fields.shape[:-1], -(-size // count)), np.dtype(dtype), compute)
