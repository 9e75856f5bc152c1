"""An embedding whose rows are whole lanes. A TPU lays others out by column, and copies them to look up."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from tpu_models.kernels import matmul
from tpu_models.kernels.base import Packed
from tpu_models.kernels.tpu.chips import to_lanes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Table(Packed):
    data: jax.Array
    width: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weight: jax.Array) -> "Table":
        return cls(to_lanes(weight), weight.shape[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[0], self.width

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["Table"]) -> list[jax.Array]:
        return [matmul.matmul(to_lanes(x), weight.data) for weight in weights]

    def rows(self, ids: jax.Array) -> jax.Array:
        return matmul.rows(self.data, ids, jnp.float32)[..., : self.width]
