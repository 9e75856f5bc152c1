"""A weight in the kernels' layout, and the products that it takes part in."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.kernels.base import Packed
from tpu_models.kernels.cpu import library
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

    def call(self, name: str, results: Any) -> Callable[..., Any]:
        fields = dataclasses.astuple(self)[1:]
        settings = [field if isinstance(field, int) else library.TYPES.index(field) for field in fields]
        return library.call(name, self.isa, settings, results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CpuPacked(Packed):
    data: jax.Array
    """The bytes of the codes, then of the scales: one array, since each costs microseconds in every step."""
    layout: Layout = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Of the weight before it was packed."""

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["CpuPacked"]) -> list[jax.Array]:
        results: dict[int, jax.Array] = {}
        for layout in dict.fromkeys(weight.layout for weight in weights):
            alike = {i: weight for i, weight in enumerate(weights) if weight.layout == layout}
            rows = _rows_of(x, layout)
            shapes = [_floats(len(rows), weight.shape[0]) for weight in alike.values()]
            data = [weight.data for weight in alike.values()]
            results.update(zip(alike, layout.call("matmuls", shapes)(rows, *data), strict=True))
        return [results[i].reshape(*x.shape[:-1], weight.shape[0]) for i, weight in enumerate(weights)]

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        call = self.layout.call("grouped_matmul", _floats(len(x), self.shape[-1]))
        return call(_rows_of(x, self.layout), sizes.astype(jnp.int32), self.data)

    def rows(self, ids: jax.Array) -> jax.Array:
        outputs, inputs = self.shape
        call = self.layout.call("rows", _floats(ids.size, inputs))
        return call(ids.astype(jnp.int32), self.data, outputs=np.int64(outputs)).reshape(*ids.shape, inputs)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _rows_of(x: jax.Array, layout: Layout) -> jax.Array:
    if x.shape[-1] != layout.inputs:
        raise ConfigError(f"An input of shape {x.shape} does not fit a weight with {layout.inputs} inputs.")
    return x.astype(jnp.float32).reshape(math.prod(x.shape[:-1]), layout.inputs)
