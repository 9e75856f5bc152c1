"""A weight in the kernels' layout, and the products that it takes part in."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from tpu_models.kernels.base import Packed
from tpu_models.kernels.cpu.calls import TYPES, Call
from weight_mapping.errors import ConfigError


@dataclass(frozen=True)
class Layout:
    """An instruction set, then `Layout` of native/kernels.h. Weights with equal layouts can share a call."""

    isa: str
    codes: str
    scales: str | None
    zero_points: bool
    inputs: int
    block: int
    group_chunks: int
    rounding: str | None
    rounding_group: int

    def call(self, kernel: str, results: Sequence[jax.ShapeDtypeStruct], *more: int) -> Call:
        fields = dataclasses.astuple(self)[1:]
        settings = [field if isinstance(field, int) else TYPES.index(field) for field in fields]
        return Call(self.isa, kernel, (*settings, *more), tuple(results))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CpuPacked(Packed):
    data: jax.Array
    """The bytes of the codes, then of the scales: one array, since each costs microseconds in every step."""
    layout: Layout = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Of the weight before it was packed."""
    exact: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether to multiply again by what the kernel's 16-bit inputs lose, so that float32 stays whole."""

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["CpuPacked"]) -> list[jax.Array]:
        results: dict[int, jax.Array] = {}
        for layout in dict.fromkeys(weight.layout for weight in weights):
            alike = {i: weight for i, weight in enumerate(weights) if weight.layout == layout}
            rows = _rows_of(x, layout)
            shapes = [_floats(len(rows), weight.shape[0]) for weight in alike.values()]
            data = [weight.data for weight in alike.values()]
            parts = _parts(rows, layout, any(weight.exact for weight in alike.values()))
            products = zip(*(layout.call("matmuls", shapes)(part, *data) for part in parts), strict=True)
            results.update(zip(alike, map(_total, products), strict=True))
        return [results[i].reshape(*x.shape[:-1], weight.shape[0]) for i, weight in enumerate(weights)]

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        call = self.layout.call("grouped_matmul", [_floats(len(x), self.shape[-1])])
        parts = _parts(_rows_of(x, self.layout), self.layout, self.exact)
        return _total([call(part, sizes.astype(jnp.int32), self.data)[0] for part in parts])

    def rows(self, ids: jax.Array) -> jax.Array:
        outputs, inputs = self.shape
        call = self.layout.call("rows", [_floats(ids.size, inputs)], outputs)
        return call(ids.astype(jnp.int32), self.data)[0].reshape(*ids.shape, inputs)


def _parts(rows: jax.Array, layout: Layout, exact: bool) -> list[jax.Array]:
    """Terms of a sum. The first is the rows on the grid that `prepare_row` in native/inputs.h rounds to."""
    if not exact or layout.rounding or layout.codes not in ("int8", "int4", "fp4"):
        return [rows]
    chunks = jnp.pad(rows, ((0, 0), (0, -layout.inputs % layout.block))).reshape(len(rows), -1, layout.block)
    step = jnp.maximum(jnp.abs(chunks).max(-1, keepdims=True) / (127 * 257), 2.0**-126)
    rounded = (jnp.round(chunks / step) * step).reshape(len(rows), -1)[:, : layout.inputs]
    return [rounded, rows - rounded]


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _rows_of(x: jax.Array, layout: Layout) -> jax.Array:
    if x.shape[-1] != layout.inputs:
        raise ConfigError(f"An input of shape {x.shape} does not fit a weight with {layout.inputs} inputs.")
    return x.astype(jnp.float32).reshape(math.prod(x.shape[:-1]), layout.inputs)
