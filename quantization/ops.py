"""Matmuls on quantized weights in plain JAX: differentiable in the input, and every backend's reference."""

import jax
import jax.numpy as jnp
import qwix

from quantization.tensor import Activations


def dequantize(weight: jax.Array | qwix.QArray, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """The values that `weight` stands for, computed in float32."""
    if not isinstance(weight, qwix.QArray):
        return weight.astype(dtype)
    tiles = [n for pair in zip(weight.scale.shape, weight.scale_tile_shape, strict=True) for n in pair]
    spread = tuple(range(1, len(tiles), 2))
    values = weight.qvalue.astype(jnp.float32).reshape(tiles)
    if weight.zero_point is not None:
        values -= jnp.expand_dims(weight.zero_point.astype(jnp.float32), spread)
    values *= jnp.expand_dims(weight.scale.astype(jnp.float32), spread)
    return values.reshape(weight.shape).astype(dtype)


def round_activations(x: jax.Array, how: Activations) -> jax.Array:
    """`x` after quantizing along its last axis and decoding again. Gradients pass straight through."""
    groups = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, how.group or x.shape[-1])
    limit = 127.0 if how.qtype == "int8" else 448.0
    largest = jnp.abs(groups).max(-1, keepdims=True)
    scale = jnp.where(largest > 0, largest / limit, 1.0)
    scaled = jnp.clip(groups / scale, -limit, limit)
    codes = jnp.round(scaled) if how.qtype == "int8" else scaled.astype(how.qtype).astype(jnp.float32)
    return (groups + jax.lax.stop_gradient(codes * scale - groups)).reshape(x.shape).astype(x.dtype)


def matmul(x: jax.Array, weight: qwix.QArray, activations: Activations | None = None) -> jax.Array:
    """`x[..., in] @ weight[out, in].T` in float32."""
    if activations is not None:
        x = round_activations(x, activations)
    precision = "highest" if x.dtype == jnp.float32 else None  # An accelerator would round float32 inputs.
    values = dequantize(weight, x.dtype)
    return jnp.einsum("...i,oi->...o", x, values, preferred_element_type=jnp.float32, precision=precision)
