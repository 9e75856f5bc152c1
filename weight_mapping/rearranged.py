"""The lazy tensor that reshapes, transposes, stacks and splits by a layout."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from weight_mapping import arrays
from weight_mapping.layout import Shape, Side, names_of, shape_of
from weight_mapping.tensor import Index, Tensor


@dataclass(frozen=True, eq=False)
class Rearranged:
    """Several tensors laid out as `source`, seen as one laid out as `target`."""

    parts: Sequence[Tensor]
    """One for each position along the `stacked` axes, in row-major order."""
    source: Side
    target: Side
    sizes: Mapping[str, int]
    stacked: tuple[str, ...]
    """The named axes that only `target` has."""
    selected: Mapping[str, int]
    """A position along each named axis that only `source` has."""

    @property
    def shape(self) -> Shape:
        return shape_of(self.target, self.sizes)

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        if 0 in arrays.extent(index):
            return np.empty(arrays.extent(index), self.dtype)
        box = {name: slice(position, position + 1) for name, position in self.selected.items()}
        for group, span in zip(self.target, index, strict=True):
            box |= self._box(group, span)
        order = names_of(self.target)
        shape = arrays.extent(tuple(box[name] for name in order))
        positions = list(
            itertools.product(*(range(box[name].start, box[name].stop) for name in self.stacked))
        )
        if len(positions) == 1:
            result = self._part(positions[0], box).reshape(shape)
        else:
            result = arrays.empty(shape, self.dtype)
            for position in positions:
                at = {name: i - box[name].start for name, i in zip(self.stacked, position, strict=True)}
                arrays.copy(
                    arrays.view(result, [at.get(n, slice(None)) for n in order]), self._part(position, box)
                )
        covered = tuple(self._span(group, box) for group in self.target)
        return arrays.view(result.reshape(arrays.extent(covered)), arrays.relative(index, covered))

    def _part(self, position: tuple[int, ...], box: Mapping[str, slice]) -> np.ndarray:
        """The box's share of one part, with its named axes in the target's order."""
        number = 0
        for name, i in zip(self.stacked, position, strict=True):
            number = number * self.sizes[name] + i
        spans = []
        covered: dict[str, slice] = {}
        for group in self.source:
            wider = self._widen(group, box)
            spans.append(self._span(group, wider))
            covered |= wider
        names = names_of(self.source)
        held = tuple(covered[name] for name in names)
        data = np.asarray(self.parts[number].read(tuple(spans))).reshape(arrays.extent(held))
        data = arrays.view(data, arrays.relative(tuple(box[name] for name in names), held))
        order = [names.index(name) for name in (*self.selected, *names_of(self.target)) if name in names]
        return arrays.view(data.transpose(order), (0,) * len(self.selected))

    def _box(self, group: tuple[str, ...], span: slice) -> dict[str, slice]:
        """The smallest consecutive box of named axes that holds a span of their product."""
        box = {}
        first = span.start
        last = span.stop - 1
        for name in reversed(group):
            size = self.sizes[name]
            box[name] = (
                slice(first % size, last % size + 1) if first // size == last // size else slice(0, size)
            )
            first = first // size
            last = last // size
        return box

    def _widen(self, group: tuple[str, ...], box: Mapping[str, slice]) -> dict[str, slice]:
        """Grow a box until its elements are consecutive."""
        wider = {}
        narrow = True
        for name in group:
            wider[name] = box[name] if narrow else slice(0, self.sizes[name])
            narrow = narrow and box[name].stop - box[name].start == 1
        return wider

    def _span(self, group: tuple[str, ...], box: Mapping[str, slice]) -> slice:
        first = last = 0
        for name in group:
            first = first * self.sizes[name] + box[name].start
            last = last * self.sizes[name] + box[name].stop - 1
        return slice(first, last + 1)
