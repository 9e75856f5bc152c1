"""Stacked experts as tokamax's grouped matmul takes them, so that a step converts and copies nothing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from quantization.tensor import FP4
from tpu_models.kernels.base import Packed
from tpu_models.kernels.tpu import library


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stack(Packed):
    data: jax.Array
    """`[E, in, out]`: numbers, or codes."""
    scale: jax.Array | None
    """Float32 `[E, groups, 1, out]`."""
    reference: bool = dataclasses.field(metadata={"static": True})

    rounds_activations = False

    @classmethod
    def of(cls, weight: jax.Array | qwix.QArray, *, has_fp4: bool, reference: bool) -> "Stack":
        if not isinstance(weight, qwix.QArray):
            return cls(weight, None, reference)
        codes, (experts, _, outputs) = weight.qvalue, weight.shape
        scale = weight.scale.astype(jnp.float32)
        for axis, size in ((0, experts), (2, outputs)):
            scale = jnp.repeat(scale, size // scale.shape[axis], axis)
        if codes.dtype == FP4 and not has_fp4:
            codes, scale = _doubled(codes), scale / 2
        return cls(codes, scale[:, :, None], reference)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def part_axes(self) -> list[tuple[int | None, ...]]:
        return [(0, 1, 2)] if self.scale is None else [(0, 1, 2), (0, 1, None, 2)]

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"implementation": "mosaic_tpu_v2", "zero_initialize": True}
        scale = self.scale
        if self.reference:
            options, scale = {"implementation": "xla"}, None if scale is None else scale[:, :, 0]
        weight = self.data if scale is None else qwix.QArray(self.data, scale)
        return library.load().ragged_dot(x, weight, sizes, preferred_element_type=jnp.float32, **options)

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
        raise TypeError("Stacked experts need the sizes of their groups.")

    def rows(self, ids: jax.Array) -> jax.Array:
        raise TypeError("Stacked experts are no embedding.")


@jax.jit
def _doubled(codes: jax.Array) -> jax.Array:
    """Twice any e2m1 number is a whole number."""
    return (codes.astype(jnp.bfloat16) * 2).astype(jnp.int8)
