"""Ragged paged attention.

The query heads that share a key head lie together as rows, `group` of them for each token. A program takes a
tile of one sequence's rows through the context with a running softmax, so prefill and decode are one kernel
for any group size. A step too small to fill the card is also split along the context, and then merged.
"""

import math
from itertools import pairwise, product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_models.cache import KV, CacheSpec, Latent
from tpu_models.kernels.base import AttentionShape, Ragged, TileSizes
from tpu_models.kernels.dense import MASKED, capped
from tpu_models.kernels.gpu.blocks import Tiling, divide, dot, launch, load, ragged_tiles, side, store
from tpu_models.kernels.xla import Store

_LOG2_E = math.log2(math.e)  # Scores are kept in base two, which the hardware exponentiates.


def fits(stores: KV | Latent) -> bool:
    """Whether the blocks fit in the 99 KiB of shared memory that the smaller cards have."""
    if isinstance(stores, KV):
        return stores.dim <= 256
    return stores.value_dim <= 512 and stores.dim - stores.value_dim <= 64


def tile_choices(shape: AttentionShape) -> list[TileSizes]:
    """Rows, columns, warps and stages, the default first."""
    group = shape.heads // shape.spec.stores.heads
    if side(shape.spec.stores.value_dim) > 128:
        usual = (side(group if shape.decode else 32, 32), 32, 8, 2)
    else:
        usual = (side(group, 64), 64, 4, 3) if shape.decode else (128, 64, 8, 3)
    rows = [usual[0]] if shape.decode else [usual[0], usual[0] // 2]
    others = product(rows, (usual[1] // 2, usual[1], 2 * usual[1]), (4, 8), (2, 3))
    return list(dict.fromkeys([usual, *others]))


def choose_tiling(q_TNH: jax.Array, sequences: int, spec: CacheSpec, tiles: TileSizes) -> Tiling:
    tokens, heads, _ = q_TNH.shape
    group = heads // spec.stores.heads
    rows, columns, warps, stages = (16, 16, 4, 1) if q_TNH.dtype == jnp.float32 else tiles
    programs = spec.stores.heads * max(sequences * pl.cdiv(group, rows), tokens * group // rows)
    splits = min(32, pl.next_power_of_2(pl.cdiv(1024, programs))) if tokens <= sequences else 1
    return Tiling(rows, columns, splits, warps, stages)


def paged_attention(
    q_TNH: jax.Array,
    pages: tuple[Store, ...],
    batch: Ragged,
    *,
    spec: CacheSpec,
    scale: float,
    sinks_N: jax.Array | None,
    tiles: TileSizes,
    interpret: bool,
) -> jax.Array:
    """Attention over pages that already hold the step's own keys and values."""
    tokens, heads, _ = q_TNH.shape
    stores = spec.stores
    tiling = choose_tiling(q_TNH, len(batch.lengths), spec, tiles)
    group = heads // stores.heads
    row_tiles = ragged_tiles(jnp.diff(batch.starts) * group, tokens * group, tiling.rows)
    page_size = pages[0].data.shape[1]
    dtype = q_TNH.dtype
    block = tiling.columns
    # A latent key is read as its value and the rest, so that the value is read once.
    edges = sorted({0, stores.value_dim, stores.dim})

    def columns(start: int, stop: int) -> tuple[jax.Array, Any]:
        index = start + jnp.arange(side(stop - start))[None]
        return index, index.size == stop - start or index < stop

    def attention(
        q: Any, pools: Any, tiles: Any, lengths: Any, table: Any, sinks: Any, *results: Any
    ) -> None:
        rest, kv_head = divide(pl.program_id(0), stores.heads)
        tile, split = divide(rest, tiling.splits)
        tile = len(tiles) - 1 - tile  # The later a prompt's tile, the longer it takes: those start first.
        sequence, start, end = (tiles[tile, field] for field in range(3))

        @pl.when(start < end)
        def _() -> None:
            rows = start + jnp.arange(tiling.rows)
            owned = rows < end
            token, member = divide(rows, group)
            head = kv_head * group + member
            shift = lengths[sequence] - end // group
            position = token + shift
            first = spec.reach.first(position)
            lowest = spec.reach.first(start // group + shift)
            highest = (jnp.minimum(start + tiling.rows, end) - 1) // group + shift
            parts = [columns(*span) for span in pairwise(edges)]
            queries = [
                load(q, token[:, None], head[:, None], at, mask=owned[:, None] & ok) for at, ok in parts
            ]

            def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                peak, total, result = state
                context = index * block + jnp.arange(block)
                # Other slots may hold NaN, which a weight of zero would not remove.
                written = (context >= lowest) & (context <= highest)
                entry, slot = divide(context, page_size)
                page = load(table, sequence, entry, mask=written)

                def read(pool: Store, at: jax.Array, ok: Any) -> jax.Array:
                    x = load(pool.data, page[:, None], slot[:, None], kv_head, at, mask=written[:, None] & ok)
                    return x.astype(dtype)

                def scaled(x: jax.Array, pool: Store) -> jax.Array:
                    if pool.scale is None:
                        return x
                    return x * load(pool.scale, page, slot, kv_head, mask=written)[None]

                keys = [read(pools[0], *part) for part in parts]
                products = [dot(a, b, transposed=True) for a, b in zip(queries, keys, strict=True)]
                scores = scaled(sum(products[1:], products[0]), pools[0]) * (scale * _LOG2_E)
                scores = capped(scores, spec.softcap and spec.softcap * _LOG2_E)
                seen = (context[None] >= first[:, None]) & (context[None] <= position[:, None])
                scores = jnp.where(seen, scores, -jnp.inf)
                new_peak = jnp.maximum(peak, scores.max(1))
                weights = jnp.exp2(scores - new_peak[:, None])
                decay = jnp.exp2(peak - new_peak)
                values = read(pools[1], *parts[0]) if isinstance(stores, KV) else keys[0]
                result = result * decay[:, None] + dot(scaled(weights, pools[-1]).astype(dtype), values)
                return new_peak, total * decay + weights.sum(1), result

            # A sink starts the first split's softmax. Any real score wipes out the stand-in for one.
            peak = jnp.full(tiling.rows, MASKED, jnp.float32)
            if sinks is not None:
                peak = jnp.where(split == 0, load(sinks, head).astype(jnp.float32) * _LOG2_E, peak)
            at, ok = parts[0]
            state = (peak, jnp.ones_like(peak), jnp.zeros((tiling.rows, at.size), jnp.float32))
            begin = lowest // block
            stop = highest // block + 1
            share = pl.cdiv(stop - begin, tiling.splits)
            begin += split * share
            peak, total, result = lax.fori_loop(begin, jnp.minimum(begin + share, stop), step, state)
            place = (token[:, None], head[:, None], split, at)
            store(results[0], *place, value=result / total[:, None], mask=owned[:, None] & ok)
            if tiling.splits > 1:
                store(results[1], token, head, split, value=peak + jnp.log2(total), mask=owned)

    def merge(partial: Any, masses: Any, starts: Any, out: Any) -> None:
        token, head = divide(pl.program_id(0), heads)
        split = jnp.arange(tiling.splits)
        at, ok = columns(0, stores.value_dim)
        live = jnp.broadcast_to(token < starts[len(starts) - 1], split.shape)
        mass = load(masses, token, head, split, mask=live)
        weights = jnp.exp2(mass - mass.max())
        values = load(partial, token, head, split[:, None], at, mask=live[:, None] & ok)
        result = (values * weights[:, None]).sum(0, keepdims=True) / weights.sum()
        store(out, token, head, at, value=result, mask=at < stores.value_dim)

    shape = (tokens, heads, tiling.splits, stores.value_dim)
    arguments = (q_TNH, pages, row_tiles, batch.lengths, batch.table, sinks_N)
    programs = len(row_tiles) * tiling.splits * stores.heads
    if tiling.splits == 1:
        result = launch(attention, jax.ShapeDtypeStruct(shape, dtype), programs, tiling, interpret)(
            *arguments
        )
        return jnp.where(jnp.arange(tokens)[:, None, None] < batch.starts[-1], result[:, :, 0], 0)
    partials = [jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, shape[:3])]
    partials = launch(attention, partials, programs, tiling, interpret)(*arguments)
    merged = jax.ShapeDtypeStruct((tokens, heads, stores.value_dim), dtype)
    return launch(merge, merged, tokens * heads, Tiling(1, 1), interpret)(*partials, batch.starts)
