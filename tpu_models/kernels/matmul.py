"""Matmuls on a weight in any of its forms: an array, a `qwix.QArray` or a backend's `Packed`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from quantization import ops
from quantization.tensor import Activations
from tpu_models.kernels.base import Packed
from tpu_models.kernels.dense import einsum, quantizable_einsum
from tpu_models.kernels.grouped import tiled_grouped_matmul


def matmul(x: jax.Array, weight: Any, activations: Activations | None = None) -> jax.Array:
    """`x[..., in] @ weight[out, in].T` in float32."""
    if isinstance(weight, Packed):
        return weight.matmuls(x, [weight])[0]
    if isinstance(weight, qwix.QArray):
        return ops.matmul(x, weight, activations)
    return quantizable_einsum("...i,oi->...o", x, weight)


def fusable(weights: Sequence[Any]) -> bool:
    """Whether one call of `Packed.matmuls` takes them all."""
    return isinstance(weights[0], Packed) and len({type(weight) for weight in weights}) == 1


def grouped_matmul(x: jax.Array, weight: Any, sizes: jax.Array, activations: Activations | None) -> jax.Array:
    """`x[rows, in]` against `[E, in, out]`, `sizes[e]` consecutive rows each. Further rows give 0."""
    packed = isinstance(weight, Packed)
    if activations and not (packed and weight.rounds_activations):
        x = ops.round_activations(x, activations)
    return weight.grouped_matmul(x, sizes) if packed else tiled_grouped_matmul(x, weight, sizes)


def per_head_matmul(x_TNI: jax.Array, weight_NIO: Any) -> jax.Array:
    x_NTI = x_TNI.swapaxes(0, 1)  # XLA's CPU backend multiplies bfloat16 only where the batch axes lead.
    if not isinstance(weight_NIO, Packed):
        return einsum("nti,nio->nto", x_NTI, weight_NIO).swapaxes(0, 1)
    heads, tokens, _ = x_NTI.shape
    result = weight_NIO.grouped_matmul(x_NTI.reshape(heads * tokens, -1), jnp.full(heads, tokens, jnp.int32))
    return result.reshape(heads, tokens, -1).swapaxes(0, 1)


def rows(weight: Any, ids: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """`weight[ids]`, decoding only those rows."""
    if isinstance(weight, Packed):
        return weight.rows(ids).astype(dtype)
    count = weight.shape[0]
    flat = ids.ravel()

    def take(part: jax.Array) -> jax.Array:
        index = flat // (count // len(part))
        # A TPU holds narrow scales transposed, and would copy them all to gather whole rows.
        narrow = 1 < part.shape[1] < min(128, weight.shape[1])
        return part.at[(index[:, None], jnp.arange(part.shape[1])) if narrow else index].get(mode="clip")

    taken = jax.tree.map(take, weight)
    known = (flat >= 0) & (flat < count)
    return jnp.where(known[:, None], ops.dequantize(taken, dtype), jnp.nan).reshape(*ids.shape, -1)
