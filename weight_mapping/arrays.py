"""Moving array data with bounded memory: pieces, aligned buffers, fast transposes and casts."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weight_mapping.tensor import Index, Tensor, whole

PIECE_BYTES = 16 << 20
_ALIGNMENT = 64
_TILE = 256


@dataclass(frozen=True, eq=False)
class Absent:
    """A tensor of which only the shape and dtype are known."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, index: Index) -> np.ndarray:
        raise RuntimeError("This tensor is abstract: it has a shape and no values.")


@dataclass(frozen=True, eq=False)
class _Cast:
    source: Tensor
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, index: Index) -> np.ndarray:
        return _assemble(self.source, index, self.dtype)


def cast(tensor: Tensor, dtype: np.typing.DTypeLike) -> Tensor:
    """The tensor in another dtype, converted as it is read."""
    return tensor if tensor.dtype == dtype else _Cast(tensor, np.dtype(dtype))


def nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def power_of_two(maximum: int) -> int:
    """The largest that does not pass `maximum`, and at least 1."""
    return 1 << max(maximum.bit_length() - 1, 0)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def bounded(index: Index, shape: tuple[int, ...]) -> Index:
    """The same index, with a number for every start and stop."""
    spans = (span.indices(size) for span, size in zip(index, shape, strict=True))
    return tuple(slice(start, max(start, stop)) for start, stop, _ in spans)


def extent(index: Index) -> tuple[int, ...]:
    """The shape of a bounded index."""
    return tuple(span.stop - span.start for span in index)


def relative(part: Index, index: Index) -> Index:
    """Where `part` lies within `index`."""
    return tuple(slice(p.start - i.start, p.stop - i.start) for p, i in zip(part, index, strict=True))


def overlap(first: Index, second: Index) -> Index:
    """What two bounded indices share. Where that is nothing, an extent is not positive."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def view(array: np.ndarray, index: Sequence[slice | int]) -> np.ndarray:
    """`array[index]`, which stays an array even when it has no axes."""
    key: Any = (*index, ...)
    return array[key]


def piece_shape(
    shape: tuple[int, ...], elements: int, units: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """A block of at most `elements`, cut along the leading axes, with each side a multiple of its unit."""
    block = [max(size, 1) for size in shape]
    for axis, unit in enumerate(units or (1,) * len(shape)):
        fits = elements // (math.prod(block) // block[axis])
        block[axis] = min(block[axis], max(unit, fits // unit * unit))
    return tuple(block)


def tiles(index: Index, block: tuple[int, ...]) -> Iterator[Index]:
    """Cover a bounded index with blocks, in row-major order."""
    return itertools.product(
        *(
            [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]
            for span, step in zip(index, block, strict=True)
        )
    )


def pieces(tensor: Tensor, limit: int = PIECE_BYTES) -> Iterator[Index]:
    """Consecutive parts of a tensor, of at most `limit` bytes each."""
    return tiles(whole(tensor.shape), piece_shape(tensor.shape, limit // tensor.dtype.itemsize))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A new array, aligned so that JAX on a CPU adopts it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A contiguous array as a flat buffer. The dtypes of ml_dtypes do not offer one themselves."""
    return array.reshape(-1).view(np.uint8)


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, several times faster than NumPy where `source` is transposed."""
    if target.dtype == source.dtype and target.itemsize <= 8:
        bits = f"u{target.itemsize}"  # NumPy copies its own dtypes much faster than those of ml_dtypes.
        target = target.view(bits)
        source = source.view(bits)
    if source.ndim < 2 or min(source.shape[-2:]) < 16 or abs(source.strides[-1]) <= abs(source.strides[-2]):
        np.copyto(target, source, casting="unsafe")
        return
    # Tiles stay in the cache, and the padding keeps their rows from competing for the same cache sets.
    scratch = np.empty((_TILE, _TILE + _ALIGNMENT // source.itemsize), source.dtype)
    for tile in tiles(whole(source.shape), (1,) * (source.ndim - 2) + (_TILE, _TILE)):
        rows, columns = extent(tile[-2:])
        where = (*(span.start for span in tile[:-2]), *tile[-2:])
        scratch[:columns, :rows] = source[where].T
        target[where] = scratch[:columns, :rows].T


def contiguous(array: np.ndarray) -> np.ndarray:
    """The array itself if it is row-major and aligned, or else such a copy."""
    array = np.asarray(array)
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    result = empty(array.shape, array.dtype)
    copy(result, array)
    return result


def materialize(tensor: Tensor, index: Index | None = None) -> np.ndarray:
    """Read into one row-major, aligned array, with little memory beside it."""
    index = whole(tensor.shape) if index is None else bounded(index, tensor.shape)
    small = math.prod(extent(index)) * tensor.dtype.itemsize <= PIECE_BYTES
    if small or getattr(tensor, "reads_in_place", False):
        return contiguous(tensor.read(index))
    return _assemble(tensor, index, tensor.dtype)


def equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values, compared piece by piece."""
    if first.shape != second.shape:
        return False
    if first.dtype != second.dtype:
        first = cast(first, np.float32)
        second = cast(second, np.float32)
    return all(
        np.array_equal(as_bytes(contiguous(first.read(piece))), as_bytes(contiguous(second.read(piece))))
        for piece in pieces(first, 4 << 20)
    )


def _assemble(tensor: Tensor, index: Index, dtype: np.dtype) -> np.ndarray:
    index = bounded(index, tensor.shape)
    result = empty(extent(index), dtype)
    for piece in tiles(index, piece_shape(result.shape, PIECE_BYTES // tensor.dtype.itemsize)):
        copy(view(result, relative(piece, index)), np.asarray(tensor.read(piece)))
    return result
