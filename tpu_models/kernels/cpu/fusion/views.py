"""Operations that move no number: each result is another way to index the memory of an earlier value."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from tpu_models.kernels.cpu.fusion.graph import Node, Value

_WIDENED = ("float32", "bfloat16", "float16", "bool")


@dataclass(frozen=True)
class View:
    """The offset and the strides count numbers, and not bytes."""

    base: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, value: Value) -> "View":
        return cls(value, value.shape, _dense(value.shape))

    @property
    def constant(self) -> bool:
        """Whether its base is one number, known while tracing."""
        return not self.base.shape and not isinstance(self.base.array, jax.Array | None)

    @property
    def readable(self) -> bool:
        """Whether an instruction can read it, after a copy if need be."""
        return self.constant or self.base.dtype.name in _WIDENED

    def dense_from(self, axis: int) -> bool:
        axes = zip(self.shape[axis:], self.strides[axis:], _dense(self.shape[axis:]), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def keeps_rows(self) -> bool:
        """Whether each of its rows lies in the same row of its base."""
        rows, *sizes = self.base.shape
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape[1:], self.strides[1:], strict=True)
        )
        return (
            self.shape[0] == rows
            and last < math.prod(sizes)
            and (rows == 1 or self.strides[0] == math.prod(sizes))
        )

    def broadcast(self, shape: tuple[int, ...], axes: Sequence[int] | None = None) -> "View":
        """`axes` are the places of its own axes in `shape`."""
        own = zip(range(len(self.shape)) if axes is None else axes, self.shape, self.strides, strict=True)
        strides = {axis: stride for axis, size, stride in own if size > 1}
        return replace(self, shape=shape, strides=tuple(strides.get(axis, 0) for axis in range(len(shape))))

    def part(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], step * self.strides[axis], *self.strides[axis + 1 :])
        return View(self.base, shape, strides, self.offset + start * self.strides[axis])

    def reshaped(self, shape: tuple[int, ...]) -> "View | None":
        if [size for size in shape if size > 1] == [size for size in self.shape if size > 1]:
            kept = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
            return replace(self, shape=shape, strides=tuple(next(kept) if size > 1 else 0 for size in shape))
        if self.dense_from(0):
            return replace(self, shape=shape, strides=_dense(shape))
        if shape[0] == self.shape[0] and self.dense_from(1):
            return replace(self, shape=shape, strides=(self.strides[0], *_dense(shape[1:])))
        return None


def views_after(node: Node, view: View) -> Sequence[View | None]:
    """One for each output of a node whose only input is `view`. None where numbers must move."""
    params = node.params
    shape = node.outputs[0].shape
    match node.name:
        case "convert_element_type" if params["new_dtype"] == np.float32 and view.readable:
            return [view]
        case "broadcast_in_dim":
            return [view.broadcast(shape, params["broadcast_dimensions"])]
        case "reshape" | "squeeze" if node.name == "squeeze" or params["dimensions"] is None:
            return [view.reshaped(shape)]
        case "slice":
            steps = params["strides"] or [1] * len(shape)
            for axis, where in enumerate(zip(params["start_indices"], shape, steps, strict=True)):
                view = view.part(axis, *where)
            return [view]
        case "split":
            sizes = list(map(int, params["sizes"]))
            starts = itertools.accumulate(sizes, initial=0)
            return [
                view.part(params["axis"], start, size) for start, size in zip(starts, sizes, strict=False)
            ]
    return [None]


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
