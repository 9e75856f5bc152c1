"""Decides which operations go into which native program, and gives the rest back to JAX."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from tpu_models.kernels.cpu.calls import call_p
from tpu_models.kernels.cpu.fusion.graph import Node, Value, flatten
from tpu_models.kernels.cpu.fusion.instructions import instructions_for
from tpu_models.kernels.cpu.fusion.program import Program
from tpu_models.kernels.cpu.fusion.views import View, views_after

T = TypeVar("T")


def fuse(function: Callable[[jax.Array], T], x: jax.Array) -> T:
    """`function(x)`. XLA keeps what does not depend on `x`, such as RoPE's angles, and shares it."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(x)
    stream = Value(x.shape, x.dtype, array=x)
    nodes, outputs = flatten(jaxpr, [stream])
    planner = _Planner(stream)
    for node in nodes:
        planner.place(node)
    return jax.tree.unflatten(jax.tree.structure(shapes), planner.evaluate(outputs))


class _Planner:
    """Adds to one program until XLA needs one of its values. Then the next program begins."""

    def __init__(self, stream: Value) -> None:
        self._streamed = {stream}
        self._views: dict[Value, View] = {}
        self._owners: dict[Value, Program] = {}
        self._program = Program()
        self._for_xla: list[Node] = []

    def place(self, node: Node) -> None:
        if streamed := bool(self._streamed.intersection(node.inputs)):
            self._streamed.update(node.outputs)
        operands = list(map(self._view, node.inputs))
        if node.name == call_p.name:
            self._add_kernel(node)
        elif len(operands) == 1 and node.outputs and all(views := views_after(node, operands[0])):
            self._views.update(zip(node.outputs, filter(None, views), strict=True))
        elif streamed and (instructions := instructions_for(node, operands)):
            for instruction in instructions:
                self._program.add_instruction(instruction)
            self._own(node, operands)
        else:
            for value in node.inputs:
                self._export(value)
            self._for_xla.append(node)

    def evaluate(self, outputs: Sequence[Value]) -> list[Any]:
        for value in outputs:
            self._export(value)
        for node in self._for_xla:  # In order, so that the recursion stays shallow.
            self._apply(node)
        return list(map(self._array, outputs))

    def _view(self, value: Value) -> View:
        return self._views.get(value) or View.whole(value)

    def _add_kernel(self, node: Node) -> None:
        call = node.params["call"]
        arguments = []
        for index, value in enumerate(node.inputs):
            view = self._view(value)
            if index in dict(call.in_place) or view.base.dtype != value.dtype or not view.dense_from(0):
                self._export(value)
                view = View.whole(value)
            arguments.append(view)
        self._program.add_kernel(call, arguments, node.outputs)
        self._own(node, arguments)

    def _own(self, node: Node, operands: Sequence[View]) -> None:
        """The open program has taken the node, and reads what earlier programs made from their results."""
        self._owners.update(dict.fromkeys(node.outputs, self._program))
        for view in operands:
            if (owner := self._owners.get(view.base)) and owner is not self._program:
                owner.results[view.base] = None

    def _export(self, value: Value) -> None:
        base = self._view(value).base
        if owner := self._owners.get(base):
            owner.results[base] = None
            if owner is self._program:
                self._program = Program()

    def _array(self, value: Value) -> Any:
        if value.array is None:
            program = self._owners.get(value)
            if program and program.kernels:  # Without one, XLA would gain nothing but a call.
                arguments = list(map(self._array, program.arguments))
                with jax.named_scope("fused"):
                    results = program.call()(*arguments)
                for result, array in zip(program.results, results, strict=False):
                    result.array = array
            else:
                assert value.source
                self._apply(value.source)
        return value.array

    def _apply(self, node: Node) -> None:
        for value, array in zip(node.outputs, node.apply(list(map(self._array, node.inputs))), strict=True):
            value.array = array
