"""Lazy tensors for a rule with `parts`: one stored tensor that joins parameters of unequal sizes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from weight_mapping import arrays
from weight_mapping.errors import CheckpointError
from weight_mapping.layout import Shape, Side, coarsen, names_of
from weight_mapping.rearranged import Rearranged
from weight_mapping.tensor import Index, Tensor


def split(
    tensor: Tensor, sides: tuple[Side, Side], sizes: Mapping[str, int], axis: str, lengths: Sequence[int]
) -> list[Tensor]:
    """The parts. A companion, such as the scales, that has one value along `axis` gives it to each."""
    own = coarsen(sizes, sides[0], tensor.shape)
    step = sizes[axis] // own[axis]
    if own[axis] > 1 and any(length % step for length in lengths):
        raise CheckpointError(f"Groups of {step} straddle the parts of {list(lengths)} in a fused tensor.")
    flat, place = _flat(sides[0], axis)
    whole = Rearranged([tensor], sides[0], flat, own, (), {})
    parts: list[Tensor] = []
    for end, length in zip(itertools.accumulate(lengths), lengths, strict=True):
        count = max(length // step, 1)
        part = _Slice(whole, place, (end - length) // step, count)
        parts.append(Rearranged([part], flat, sides[1], own | {axis: count}, (), {}))
    return parts


def join(
    parts: Sequence[Tensor],
    sides: tuple[Side, Side],
    sizes: Mapping[str, int],
    axis: str,
    lengths: Sequence[int],
    name: str,
) -> Tensor:
    """The inverse of `split`. `name` is the result's."""
    each = [coarsen({**sizes, axis: n}, sides[1], part.shape) for part, n in zip(parts, lengths, strict=True)]
    shared = max(lengths) > 1 and all(own[axis] == 1 for own in each)
    kinds = {
        (part.dtype, *(own | {axis: shared or length // own[axis]}).values())
        for part, own, length in zip(parts, each, lengths, strict=True)
    }
    if len(kinds) > 1:
        found = ", ".join(f"{part.dtype}{list(part.shape)}" for part in parts)
        raise CheckpointError(f"The parts of {name} differ: {found}.")
    flat, place = _flat(sides[0], axis)
    flattened = [
        Rearranged([part], sides[1], flat, own, (), {}) for part, own in zip(parts, each, strict=True)
    ]
    joined = _Joined(flattened[:1] if shared else flattened, place)
    return Rearranged([joined], flat, sides[0], each[0] | {axis: joined.shape[place]}, (), {})


def _flat(side: Side, axis: str) -> tuple[Side, int]:
    """A side in which each named axis stands alone, and where `axis` is in it."""
    return tuple((name,) for name in names_of(side)), names_of(side).index(axis)


def _replaced(values: tuple, place: int, value: object) -> tuple:
    return (*values[:place], value, *values[place + 1 :])


@dataclass(frozen=True, eq=False)
class _Slice:
    whole: Tensor
    axis: int
    start: int
    length: int

    @property
    def shape(self) -> Shape:
        return _replaced(self.whole.shape, self.axis, self.length)

    @property
    def dtype(self) -> np.dtype:
        return self.whole.dtype

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        span = index[self.axis]
        return self.whole.read(
            _replaced(index, self.axis, slice(self.start + span.start, self.start + span.stop))
        )


@dataclass(frozen=True, eq=False)
class _Joined:
    parts: Sequence[Tensor]
    axis: int

    @property
    def shape(self) -> Shape:
        return _replaced(self.parts[0].shape, self.axis, sum(part.shape[self.axis] for part in self.parts))

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        span = index[self.axis]
        result = arrays.empty(arrays.extent(index), self.dtype)
        start = 0
        for part in self.parts:
            first = max(span.start, start)
            last = min(span.stop, start + part.shape[self.axis])
            if first < last:
                values = part.read(_replaced(index, self.axis, slice(first - start, last - start)))
                place = (*[slice(None)] * self.axis, slice(first - span.start, last - span.start))
                arrays.copy(arrays.view(result, place), values)
            start += part.shape[self.axis]
        return result
