"""A quantized matrix in the order that lets the TPU compiler decode it inside the matmul."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import qwix

from quantization import ops
from quantization.tensor import INT8, Activations
from tpu_models.kernels.base import Packed
from tpu_models.kernels.dense import einsum


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Columns(Packed):
    """`[in, out]`. With groups along the last axis, as stored, XLA spreads the scales over a whole matrix."""

    weight: qwix.QArray
    activations: Activations | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weight: qwix.QArray, activations: Activations | None) -> "Columns":
        return cls(jax.tree.map(jnp.transpose, weight), activations)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape[::-1]

    @property
    def part_axes(self) -> list[tuple[int, ...]]:
        return [(1, 0)] * len(jax.tree.leaves(self.weight))

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["Columns"]) -> list[jax.Array]:
        return [weight.local_matmul(x) for weight in weights]

    def local_matmul(self, x: jax.Array) -> jax.Array:
        codes = self.weight.qvalue
        scale = self.weight.scale.astype(jnp.float32)
        per_channel = scale.shape == (1, codes.shape[1]) and self.weight.zero_point is None
        if per_channel and codes.dtype == INT8 and self.activations == Activations("int8"):
            largest = jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32)
            step = jnp.where(largest > 0, largest / 127, 1.0)
            sums = jnp.dot(jnp.round(x / step).astype(jnp.int8), codes, preferred_element_type=jnp.int32)
            return sums * step * scale[0]
        x = ops.round_activations(x, self.activations) if self.activations else x
        if per_channel:
            return einsum("...i,io->...o", x, codes.astype(x.dtype)) * scale[0]
        return einsum("...i,io->...o", x, ops.dequantize(self.weight, x.dtype))
