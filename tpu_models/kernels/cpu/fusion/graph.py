"""A jaxpr as one flat list of operations."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal

_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    source: "Node | None" = None
    array: Any = None
    """Set from the start for an input or a constant, and for the rest once JAX has it."""

    @classmethod
    def of(cls, aval: Any, source: "Node | None" = None, array: Any = None) -> "Value":
        return cls(aval.shape, aval.dtype, source, array)


@dataclass(eq=False)
class Node:
    equation: Any
    inputs: list[Value]
    scope: str
    """Its path in a profile."""
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def apply(self, arrays: Sequence[Any]) -> Sequence[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager, jax.named_scope(self.scope) if self.scope else nullcontext():
            results = primitive.bind(*arrays, **self.params)
        return results if primitive.multiple_results else [results]


def flatten(jaxpr: Any, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """The operations that a closed jaxpr's outputs need, with calls inlined, and those outputs."""
    nodes: list[Node] = []
    outputs = _inline(jaxpr, inputs, nodes, "")
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if node.equation.effects or needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1], outputs


def _inline(closed: Any, inputs: Sequence[Value], nodes: list[Node], outer: str) -> list[Value]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        values[variable] = Value.of(variable.aval, array=constant)

    def read(atom: Any) -> Value:
        return Value.of(atom.aval, array=atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        scope = f"{outer}/{equation.source_info.name_stack}".strip("/")
        node = Node(equation, list(map(read, equation.invars)), scope)
        if node.name in _BODIES:
            node.outputs = _inline(node.params[_BODIES[node.name]], node.inputs, nodes, scope)
        else:
            node.outputs = [Value.of(variable.aval, node) for variable in equation.outvars]
            nodes.append(node)
        values.update(zip(equation.outvars, node.outputs, strict=True))
    return list(map(read, jaxpr.outvars))
