"""Normalization, always computed in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers.params import Init, Spec

Norm = Callable[[Init, int, float], Any]
"""A class of norm, which is made from an `Init`, a width and an epsilon."""


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """`x` in float32, scaled to a root mean square of one along its last axis."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, init: Init, width: int, eps: float) -> None:
        self.weight = init((width,), Spec((None,), "ones"))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return (unit_rms(x, self.eps) * self.weight[...]).astype(x.dtype)


class OffsetRMSNorm(RMSNorm):
    """Multiplies by one plus its weight."""

    def __init__(self, init: Init, width: int, eps: float) -> None:
        self.weight = init((width,), Spec((None,), "zeros"))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return (unit_rms(x, self.eps) * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, init: Init, width: int, eps: float) -> None:
        super().__init__(init, width, eps)
        self.bias = init((width,), Spec((None,), "zeros"))

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x.astype(jnp.float32) - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        return (unit_rms(centred, self.eps) * self.weight[...] + self.bias[...]).astype(x.dtype)
