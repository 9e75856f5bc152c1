"""Differentiable attention over whole sequences."""

from functools import partial

import jax
import jax.numpy as jnp

try:
    from qwix._src.interception import disable_interceptions
except ImportError:  # The name is private. Without it, only quantization-aware training suffers.
    disable_interceptions = lambda function: function  # noqa: E731

MASKED = -1e30
"""A score that the softmax turns to zero. Finite, so that a row with nothing to see gives no NaN."""

_QUERY_TILE = 512


def quantizable_einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Accumulates in float32, and keeps float32 inputs whole where an accelerator would round them."""
    precision = "highest" if a.dtype == b.dtype == jnp.float32 else None
    product = jnp.einsum(equation, a, b, preferred_element_type=jnp.float32, precision=precision)
    return product.astype(jnp.float32)  # Qwix's stand-in ignores the preferred type.


einsum = disable_interceptions(quantizable_einsum)
"""Hidden from Qwix, whose rules thus reach only what a recipe can, and never a kernel's cached trace."""


@partial(jax.jit, static_argnames="scale")
def dense_attention(
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKV: jax.Array,
    first_BT: jax.Array,
    live_BT: jax.Array | None,
    *,
    scale: float,
    sinks_N: jax.Array | None,
) -> jax.Array:
    """Token t sees the live tokens from `first_BT[:, t]` to t. Memory is linear in T, gradients included."""
    batch, length, heads, _ = q_BTNH.shape
    index = jnp.arange(length)

    def attend(query: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        q_BNH, first_B, last = query
        seen_BC = (index >= first_B[:, None]) & (index <= last)
        if live_BT is not None:
            seen_BC &= live_BT | (index == last)
        q_BKGH = q_BNH.reshape(batch, k_BTKH.shape[2], -1, q_BNH.shape[-1])
        scores = jnp.where(seen_BC[:, None, None], einsum("bkgh,bckh->bkgc", q_BKGH, k_BTKH) * scale, MASKED)
        weights = jax.nn.softmax(scores)
        if sinks_N is not None:
            total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            weights *= jax.nn.sigmoid(total - sinks_N.reshape(*q_BKGH.shape[1:3], 1))
        return einsum("bkgc,bckv->bkgv", weights.astype(v_BTKV.dtype), v_BTKV).reshape(batch, heads, -1)

    queries = (q_BTNH.swapaxes(0, 1), first_BT.T, index)
    if length <= _QUERY_TILE:
        result = jax.vmap(attend)(queries)
    else:
        result = jax.lax.map(jax.checkpoint(attend), queries, batch_size=_QUERY_TILE)
    return result.swapaxes(0, 1).astype(q_BTNH.dtype)
