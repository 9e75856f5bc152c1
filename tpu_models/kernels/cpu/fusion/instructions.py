"""From JAX's arithmetic to the instructions of native/rowwise.h, in which no row depends on another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpu_models.kernels.cpu.fusion.graph import Node, Value
from tpu_models.kernels.cpu.fusion.views import View

OPS = (
    "copy",
    "reduce_sum",
    "logistic",
    "tanh",
    "rsqrt",
    "add",
    "sub",
    "mul",
    "div",
    "max",
    "min",
    "select_n",
)
"""JAX's names, in the order of `Op` in native/kernels.h."""
_FLOAT = np.dtype(np.float32)


class Instruction(NamedTuple):
    """Each view is `[rows, outer, inner]`."""

    op: str
    result: View
    operands: Sequence[View]


def instructions_for(node: Node, operands: Sequence[View]) -> list[Instruction] | None:
    """None if the kernels cannot do what the node does."""
    if len(node.outputs) != 1 or not all(view.readable and 0 not in view.shape for view in operands):
        return None
    result = View.whole(node.outputs[0])
    shape = result.shape
    if result.base.dtype != _FLOAT or not shape:
        return None
    first = operands[0]
    match node.name:
        case "concatenate" | "stack":
            return _joined(result, operands, node.params["axis" if node.name == "stack" else "dimension"])
        case "reduce_sum" if tuple(node.params["axes"]) == (len(shape),):
            return _summed(result, first)
        case "neg":
            return _mapped("mul", result, [first, View.whole(Value((), _FLOAT, array=-1.0))])
        case "square" | "integer_pow" if node.params.get("y", 2) == 2:
            return _mapped("mul", result, [first, first])
        case "integer_pow" if node.params["y"] == 3:
            square = _temporary(shape)
            steps = _mapped("mul", square, [first, first])
            return steps and steps + (_mapped("mul", result, [square, first]) or [])
        case name if name in OPS[2:] and (name != "select_n" or len(operands) == 3):
            return _mapped(name, result, operands)
    return None


def _mapped(op: str, result: View, operands: Sequence[View]) -> list[Instruction] | None:
    views = _as_matrices([result, *(view.broadcast(result.shape) for view in operands)])
    if views is None:
        return None
    steps: list[Instruction] = []
    ready = [_as_floats(view, steps) for view in views[1:]]
    return [*steps, Instruction(op, views[0], ready)]


def _summed(result: View, operand: View) -> list[Instruction] | None:
    sums = replace(result, shape=operand.shape, strides=(*result.strides, 0))
    views = _as_matrices([sums, operand])
    if views is None or operand.shape[-1] == 1 or operand.strides[-1] == 0:
        return None
    steps: list[Instruction] = []
    ready = _as_floats(views[1], steps)
    return [*steps, Instruction("reduce_sum", views[0], [ready])]


def _joined(result: View, parts: Sequence[View], axis: int) -> list[Instruction] | None:
    """A stack's parts lack the axis."""
    steps = []
    start = 0
    for part in parts:
        size = part.shape[axis] if len(part.shape) == len(result.shape) else 1
        place = result.part(axis, start, size).reshaped(part.shape)
        views = place and _as_matrices([place, part])
        if not axis or not views:
            return None
        steps.append(Instruction("copy", views[0], views[1:]))
        start += size
    return steps


def _as_matrices(views: Sequence[View]) -> list[View] | None:
    """Views of one shape as `[rows, outer, inner]`, if a row has no more axes than that."""
    rows, *sizes = views[0].shape
    axes = [size for size in sizes if size > 1]
    if len(axes) > 2:
        return None
    shape = (rows, *[1, 1, *axes][-2:])
    return [view.reshaped(shape) or view for view in views]


def _as_floats(view: View, steps: list[Instruction]) -> View:
    """As runs of float32, by way of a copy if need be. What is repeated within a row is copied once."""
    if view.constant or (view.base.dtype == _FLOAT and view.strides[2] <= 1):
        return view
    sizes = (size if stride else 1 for size, stride in zip(view.shape[1:], view.strides[1:], strict=True))
    copy = _temporary((view.shape[0], *sizes))
    steps.append(Instruction("copy", copy, [replace(view, shape=copy.shape)]))
    return copy.broadcast(view.shape)


def _temporary(shape: tuple[int, ...]) -> View:
    return View.whole(Value(shape, _FLOAT))
