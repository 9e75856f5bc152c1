"""Differentiable attention over whole sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models import sharding
from tpu_models.kernels.sharded import along_sequence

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


def capped(x: jax.Array, softcap: float | None) -> jax.Array:
    return x if softcap is None else softcap * jnp.tanh(x / softcap)


@partial(jax.jit, static_argnames=("scale", "softcap"))
def dense_attention(
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKV: jax.Array,
    first_BT: jax.Array,
    live_BT: jax.Array | None,
    *,
    scale: float,
    sinks_N: jax.Array | None,
    softcap: float | None = None,
    last_BT: jax.Array | None = None,
    picked_BTP: jax.Array | None = None,
) -> jax.Array:
    """Token t sees the live tokens from `first_BT[:, t]` to `last_BT[:, t]`, or else to t.

    With `picked_BTP`, it sees only those of them that are listed there.

    Memory is linear in T, gradients included.
    """
    last_BT = jnp.arange(q_BTNH.shape[1])[None] if last_BT is None else last_BT
    shards = sharding.sequence_shards(q_BTNH)
    # Each device's tile is its share of one, since the scores of a tile span the whole row.
    attend = partial(_in_tiles, scale=scale, softcap=softcap, tile=-(-_QUERY_TILE // shards))
    if shards == 1:
        return attend(q_BTNH, k_BTKH, v_BTKV, sinks_N, (first_BT, last_BT, picked_BTP), live_BT)
    reach = (*(jnp.broadcast_to(x, q_BTNH.shape[:2]) for x in (first_BT, last_BT)), picked_BTP)
    mesh = sharding.mesh_under(q_BTNH)
    return along_sequence(attend, mesh, q_BTNH, k_BTKH, v_BTKV, sinks_N, reach, live_BT)


def _in_tiles(
    q_BTNH: jax.Array,
    k_BCKH: jax.Array,
    v_BCKV: jax.Array,
    sinks_N: jax.Array | None,
    reach: tuple[jax.Array, jax.Array, jax.Array | None],
    live_BC: jax.Array | None,
    *,
    scale: float,
    softcap: float | None,
    tile: int,
) -> jax.Array:
    first_BT, last_BT, picked_BTP = reach
    batch, _, heads, size = q_BTNH.shape
    length = k_BCKH.shape[1]
    k_BKCH = k_BCKH.swapaxes(1, 2)
    v_BKCV = v_BCKV.swapaxes(1, 2)
    index = jnp.arange(length)
    tiles = -(-q_BTNH.shape[1] // tile)

    def attend(query: Any) -> jax.Array:
        q_BTNH, first_BT1, last_1T1, picked_BTP = query
        seen_BTC = (index >= first_BT1) & (index <= last_1T1)
        if picked_BTP is not None:
            seen_BTC &= picked_mask(picked_BTP, length)
        if live_BC is not None:
            seen_BTC &= live_BC[:, None] | (index == last_1T1)
        # In this order no array of scores is ever transposed.
        q_BKGTH = q_BTNH.swapaxes(1, 2).reshape(batch, k_BKCH.shape[1], -1, q_BTNH.shape[1], size)
        scores = capped(einsum("bkgth,bkch->bkgtc", q_BKGTH, k_BKCH) * scale, softcap)
        scores = jnp.where(seen_BTC[:, None, None], scores, MASKED)
        weights = jax.nn.softmax(scores)
        if sinks_N is not None:
            total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            weights *= jax.nn.sigmoid(total - sinks_N.reshape(*scores.shape[1:3], 1, 1))
        result = einsum("bkgtc,bkcv->bkgtv", weights.astype(v_BKCV.dtype), v_BKCV)
        return result.reshape(batch, heads, *result.shape[3:]).swapaxes(1, 2).astype(q_BTNH.dtype)

    queries = (q_BTNH, first_BT[..., None], last_BT[..., None], picked_BTP)
    return attend(queries) if tiles == 1 else in_pieces(jax.checkpoint(attend), queries, tiles)


def masked_attention(
    q_BTNH: jax.Array,
    k_BCKH: jax.Array,
    v_BCKV: jax.Array,
    visible_BTC: jax.Array,
    scale: float,
    sinks_N: jax.Array | None = None,
    softcap: float | None = None,
    on_weights: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Makes all the weights `[B, N, T, C]` at once. A token that sees nothing gets zeros."""
    batch, length, heads, size = q_BTNH.shape
    q_BTKGH = q_BTNH.reshape(batch, length, k_BCKH.shape[2], -1, size)
    scores = einsum("btkgh,bckh->bkgtc", q_BTKGH, k_BCKH).reshape(batch, heads, length, -1)
    scores = jnp.where(visible_BTC[:, None], capped(scores * scale, softcap), MASKED)
    weights = jax.nn.softmax(scores) * visible_BTC[:, None]
    if sinks_N is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1, keepdims=True) - sinks_N[:, None, None])
    weights = (on_weights(weights) if on_weights else weights).astype(v_BCKV.dtype)
    result = einsum("bkgtc,bckv->btkgv", weights.reshape(batch, *q_BTKGH.shape[2:4], length, -1), v_BCKV)
    return result.reshape(batch, length, heads, -1).astype(q_BTNH.dtype)


def picked_mask(picked_BTP: jax.Array, length: int) -> jax.Array:
    """`[B, T, length]`, true at the listed positions. One of -1 lists nothing."""
    batch, row, _ = jnp.indices(picked_BTP.shape, sparse=True)
    mask = jnp.zeros((*picked_BTP.shape[:2], length), bool)
    return mask.at[batch, row, picked_BTP].set(True, mode="drop", wrap_negative_indices=False)


def in_pieces(function: Callable[[Any], Any], arrays: Any, count: int) -> Any:
    """`function(arrays)`, on one of `count` pieces of their second axis at a time. The batch stays whole.

    Where rows are split along `sequence`, a piece takes a part of each device's share, so that none moves.
    """
    first = jax.tree.leaves(arrays)[0]
    length = first.shape[1]
    shards = sharding.sequence_shards(first)
    share = -(-length // shards)
    count = min(count, share)

    def cut(x: jax.Array) -> jax.Array:
        rows, _, *rest = x.shape
        x = sharding.pad_tokens(x, shards).reshape(rows, shards, share, *rest)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -share % count), *[(0, 0)] * len(rest)])
        return jnp.moveaxis(x.reshape(rows, shards, count, -1, *rest), 2, 0).reshape(count, rows, -1, *rest)

    def join(x: jax.Array) -> jax.Array:
        _, rows, _, *rest = x.shape
        x = jnp.moveaxis(x.reshape(count, rows, shards, -1, *rest), 0, 2).reshape(rows, shards, -1, *rest)
        return x[:, :, :share].reshape(rows, -1, *rest)[:, :length]

    def on_piece(piece: Any) -> Any:
        return function(jax.tree.map(sharding.constrain_tokens, piece) if shards > 1 else piece)

    return jax.tree.map(join, jax.lax.map(on_piece, jax.tree.map(cut, arrays)))
