"""Weights that are quantized, or decoded, piece by piece as they are read."""

import math
from dataclasses import dataclass
from functools import cache

import jax
import numpy as np
import qwix

from quantization import rounding, views
from quantization.tensor import F32, FP4, INT4, QuantizedTensor, Weight, part_index
from weight_mapping.arrays import bounded, contiguous, extent, piece_shape, relative, tiles
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import Index, Tensor

_PIECE_ELEMENTS = 4 << 20


@dataclass(frozen=True, eq=False)
class Quantizing(QuantizedTensor):
    """A float tensor, quantized along one axis. Any slice equals that slice of the whole."""

    source: Tensor
    axis: int
    scheme: rounding.Scheme
    name: str = "A weight"

    @property
    def abstract(self) -> qwix.QArray:
        shape = self.source.shape
        scheme = self.scheme
        groups = tuple(size // tile for size, tile in zip(shape, self._tile, strict=True))
        zero_point = jax.ShapeDtypeStruct(groups, scheme.codes) if scheme.zero_point else None
        return qwix.QArray(
            jax.ShapeDtypeStruct(shape, scheme.codes), jax.ShapeDtypeStruct(groups, scheme.scale), zero_point
        )

    @property
    def _tile(self) -> tuple[int, ...]:
        return tuple(self.scheme.group if axis == self.axis else 1 for axis in range(len(self.source.shape)))

    def read(self, index: Index) -> qwix.QArray:
        shape = self.source.shape
        index = bounded(index, shape)
        wide = _widen(index, self._tile)

        def allocate(part: jax.ShapeDtypeStruct) -> np.ndarray:
            # The input axis is last in memory, as the pieces have it.
            sizes = list(extent(part_index(wide, shape, part.shape)))
            sizes.append(sizes.pop(self.axis))
            return np.moveaxis(np.empty(sizes, part.dtype), -1, self.axis)

        result = jax.tree.map(allocate, self.abstract)
        for piece in tiles(wide, piece_shape(extent(wide), _PIECE_ELEMENTS, self._tile)):
            values = contiguous(np.moveaxis(self.source.read(piece), self.axis, -1))
            done = rounding.quantize(values.reshape(-1, self.scheme.group), self.scheme)
            if not np.isfinite(done.scale.astype(F32)).all():
                raise CheckpointError(f"{self.name} holds NaN or infinite values, so it cannot be quantized.")
            for target, part in zip(jax.tree.leaves(result), jax.tree.leaves(done), strict=True):
                where = part_index(relative(piece, wide), result.shape, target.shape)
                bits = f"u{part.itemsize}"
                np.moveaxis(target[where], self.axis, -1).view(bits)[...] = part.view(bits).reshape(
                    *values.shape[:-1], -1
                )
        return result.replace(qvalue=result.qvalue[relative(index, wide)])


def decoded(weight: Weight, dtype: np.typing.DTypeLike = F32) -> Tensor:
    """The values that a quantized weight stands for. A float one is returned as it is."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    tile = weight.abstract.scale_tile_shape

    def compute(index: Index) -> np.ndarray:
        wide = _widen(index, tile)
        part = weight.read(wide)
        split = [size for pair in zip(part.scale.shape, tile, strict=True) for size in pair]
        within = tuple(range(1, len(split), 2))
        values = _floats(part.qvalue).reshape(split)
        if part.zero_point is not None:
            values -= np.expand_dims(_floats(part.zero_point), within)
        values *= np.expand_dims(part.scale.astype(F32), within)
        return values.reshape(part.shape)[relative(index, wide)].astype(dtype, copy=False)

    return views.View(weight.shape, np.dtype(dtype), compute)


def packed_bytes(weight: Weight) -> int:
    """The size with two 4-bit codes to a byte."""
    parts = jax.tree.leaves(weight.abstract) if isinstance(weight, QuantizedTensor) else [weight]
    return (
        sum(math.prod(p.shape) * (4 if p.dtype in (INT4, FP4) else 8 * p.dtype.itemsize) for p in parts) // 8
    )


def _widen(index: Index, tile: tuple[int, ...]) -> Index:
    return tuple(slice(s.start // n * n, -(-s.stop // n) * n) for s, n in zip(index, tile, strict=True))


def _floats(codes: np.ndarray) -> np.ndarray:
    """Several times faster than the casts of ml_dtypes, and a transposed array stays so."""
    return _table(codes.dtype)[codes.view(np.uint8)]


@cache
def _table(dtype: np.dtype) -> np.ndarray:
    bits = np.arange(256, dtype=np.uint8) & (0x0F if dtype in (INT4, FP4) else 0xFF)
    return bits.view(dtype).astype(F32)
