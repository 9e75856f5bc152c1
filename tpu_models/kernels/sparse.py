"""Attention over the keys that an indexer picks (arXiv 2512.02556), in plain XLA.

I is the indexer's key size. P is the picks of one token: positions in any order, then -1 if there are fewer.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_models.cache import Indexed, Latent
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.dense import MASKED, einsum, in_pieces
from tpu_models.kernels.grouped import tile_of

_QUERY_TILE = 32
_ROWS = 8
_BLOCK = 256


def _scores(q_STNI: jax.Array, weights_STN: jax.Array, k_SCI: jax.Array) -> jax.Array:
    matches = jax.nn.relu(einsum("stni,sci->stnc", q_STNI, k_SCI))
    return einsum("stn,stnc->stc", weights_STN.astype(jnp.float32), matches)


@partial(jax.jit, static_argnames="top_k")
def dense_pick(
    q_BTNI: jax.Array,
    k_BTI: jax.Array,
    weights_BTN: jax.Array,
    first_BT: jax.Array,
    live_BT: jax.Array | None,
    *,
    top_k: int,
) -> jax.Array:
    """Of the live tokens from `first_BT[:, t]` to t. There must be more than `top_k` tokens in a row."""
    index = jnp.arange(k_BTI.shape[1])

    def pick(query: tuple[jax.Array, ...]) -> jax.Array:
        q, weights, first, last = query
        seen = (index >= first[..., None]) & (index <= last[..., None])
        seen = seen if live_BT is None else seen & live_BT[:, None]
        return masked_pick(q, k_BTI, weights, seen, top_k)

    return in_pieces(pick, (q_BTNI, weights_BTN, first_BT, index[None]), -(-len(index) // _QUERY_TILE))


def masked_pick(
    q_BTNI: jax.Array, k_BCI: jax.Array, weights_BTN: jax.Array, seen_BTC: jax.Array, top_k: int
) -> jax.Array:
    best, picked = lax.top_k(jnp.where(seen_BTC, _scores(q_BTNI, weights_BTN, k_BCI), -jnp.inf), top_k)
    return jnp.where(best > -jnp.inf, picked, -1)


def paged_pick(
    q_TNI: jax.Array, weights_TN: jax.Array, store: Any, batch: Ragged, stores: Indexed
) -> jax.Array:
    """`store` has the indexer's keys, the step's among them. Time follows the sequences' real lengths."""
    starts, lengths, table = batch
    tokens = len(q_TNI)
    size = store.data.shape[1]
    top_k = min(stores.top_k, table.shape[1] * size)
    stride = min(-(-max(top_k, _BLOCK) // size), table.shape[1])
    keys = Latent(stores.index_dim, stores.index_dim)

    def pick(result: jax.Array, sequences_S: jax.Array, rows_ST: jax.Array, used_ST: jax.Array) -> jax.Array:
        positions_ST = jnp.where(used_ST, rows_ST + (lengths - starts[1:])[sequences_S, None], -1)
        q = q_TNI[rows_ST]
        weights = weights_TN[rows_ST]

        def merge(index: jax.Array, kept: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            ids = table.at[sequences_S[:, None], index * stride + jnp.arange(stride)].get(mode="clip")
            context = index * stride * size + jnp.arange(stride * size)
            scores = _scores(q, weights, store.read(ids, keys, q.dtype)[:, :, 0])
            scores = jnp.where(context <= positions_ST[..., None], scores, -jnp.inf)
            best, places = lax.top_k(jnp.concatenate([kept[0], scores], axis=-1), top_k)
            older = jnp.take_along_axis(kept[1], places, axis=-1, mode="clip")
            return best, jnp.where(places < top_k, older, context[0] + places - top_k)

        shape = (*rows_ST.shape, top_k)
        nothing = (jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))
        best, picked = lax.fori_loop(0, positions_ST.max() // (stride * size) + 1, merge, nothing)
        picked = jnp.where(best > -jnp.inf, picked, -1)
        return result.at[jnp.where(used_ST, rows_ST, tokens)].set(picked, mode="drop")

    # Sequences with one new token go a few at a time, and the others one tile of queries at a time.
    counts = jnp.diff(starts)
    singles = jnp.argsort(counts != 1, stable=True)
    together = min(_ROWS, len(counts))
    longer = jnp.where(counts == 1, 0, counts)
    height = min(_QUERY_TILE, tokens)

    def decode(index: jax.Array, result: jax.Array) -> jax.Array:
        sequences = lax.dynamic_slice_in_dim(singles, index * together, together)
        return pick(result, sequences, starts[sequences, None], counts[sequences, None] == 1)

    def prefill(index: jax.Array, result: jax.Array) -> jax.Array:
        sequence, offset = tile_of(index, longer, height)
        rows = (starts[sequence] + offset + jnp.arange(height))[None]
        return pick(result, sequence[None], rows, rows < starts[sequence + 1])

    result = jnp.full((tokens, top_k), -1, jnp.int32)
    result = lax.fori_loop(0, -(-jnp.sum(counts == 1) // together), decode, result)
    return lax.fori_loop(0, jnp.sum(-(-longer // height)), prefill, result) if height > 1 else result


def paged_attend(
    q_TNH: jax.Array,
    picked_TP: jax.Array,
    owner_T: jax.Array,
    store: Any,
    batch: Ragged,
    stores: Indexed,
    scale: float,
) -> jax.Array:
    """Reads from `store` the picked latents and no others."""
    size = store.data.shape[1]
    height = min(_ROWS, len(q_TNH))
    width = min(_BLOCK, picked_TP.shape[1])
    picked_TP = jnp.pad(picked_TP, ((0, 0), (0, -picked_TP.shape[1] % width)), constant_values=-1)

    def visit(index: jax.Array, result: jax.Array) -> jax.Array:
        q, picked, owner = (
            lax.dynamic_slice_in_dim(x, index * height, height) for x in (q_TNH, picked_TP, owner_T)
        )

        def block(number: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, sums = state
            some = lax.dynamic_slice_in_dim(picked, number * width, width, axis=1)
            at = jnp.maximum(some, 0)
            k = store.tokens(batch.table[owner[:, None], at // size], at % size, stores, q.dtype)
            k = jnp.where(some[..., None] >= 0, k[:, :, 0], 0)
            scores = jnp.where(some[:, None] >= 0, einsum("tnh,tph->tnp", q, k) * scale, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            odds = jnp.exp(scores - new_peak)
            decay = jnp.exp(peak - new_peak)
            sums = sums * decay + einsum("tnp,tpv->tnv", odds.astype(q.dtype), k[..., : stores.value_dim])
            return new_peak, total * decay + odds.sum(-1, keepdims=True), sums

        state = tuple(
            jnp.full((*q.shape[:2], columns), value, jnp.float32)
            for columns, value in ((1, MASKED), (1, 1), (stores.value_dim, 0))
        )
        _, total, sums = lax.fori_loop(0, -(-jnp.sum(picked >= 0, axis=1).max() // width), block, state)
        return lax.dynamic_update_slice_in_dim(result, (sums / total).astype(q.dtype), index * height, 0)

    result = jnp.zeros((*q_TNH.shape[:2], stores.value_dim), q_TNH.dtype)
    return lax.fori_loop(0, -(-batch.starts[-1] // height), visit, result)
