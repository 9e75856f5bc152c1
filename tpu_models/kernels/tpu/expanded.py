"""Latent attention for long runs of new tokens, which expands each page to keys and values in vector memory.

For DeepSeek's sizes a query and a key take 640 operations a head in this form, and 2,304 in the absorbed one.
Expanding a key takes 262,144, so it pays from about 160 queries on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_models.cache import Full
from tpu_models.kernels.base import Ragged, UpWeights
from tpu_models.kernels.dense import MASKED
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES, SCALAR_MEMORY, Chip, to_lanes
from tpu_models.kernels.tpu.limits import Paging
from weight_mapping.arrays import round_up

LONG = 256
"""The new tokens from which a sequence is expanded, and the queries in a tile."""

Absorbed = Callable[[jax.Array, jax.Array, jax.Array, Ragged], tuple[jax.Array, jax.Array]]
"""(queries, latents, pages, batch) -> (results, pages)"""


def serves(chip: Chip, paging: Paging, q_TNH: Any, up: UpWeights, batch: Ragged) -> bool:
    """A step that can hold only one long run is mostly a full batch that decodes, and is left alone."""
    tokens, _, size = q_TNH.shape
    stores = paging.spec.stores
    sides = (*up.keys.shape[1:], up.values.shape[2], stores.dim)
    row = 2 * (round_up(size, LANES) + round_up(up.values.shape[2], LANES)) * q_TNH.dtype.itemsize
    row += (2 * LANES + round_up(up.values.shape[2], LANES)) * 4
    return (
        isinstance(paging.spec.reach, Full)
        and q_TNH.dtype == paging.dtype == up.keys.dtype
        and all(side % 16 == 0 for side in sides)
        and tokens >= 2 * LONG
        and tokens * row <= chip.vector_memory // 2
        and 2 * 4 * (tokens // LONG) * batch.table.shape[1] <= SCALAR_MEMORY // 2
    )


def attend(
    q_TNH: jax.Array,
    k_T1H: jax.Array,
    up: UpWeights,
    pages: jax.Array,
    batch: Ragged,
    *,
    absorbed: Absorbed,
    scale: float,
    chip: Chip,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Long runs go through the kernels here, and the other sequences through `absorbed`."""
    tokens = len(q_TNH)
    counts = jnp.diff(batch.starts)
    long = counts >= LONG
    rows = jnp.arange(tokens)
    owner = jnp.sum(rows[:, None] >= batch.starts[1:-1], axis=1)

    # The short ones close ranks, since the other kernel takes sequences that follow one another.
    order = jnp.argsort(long, stable=True)
    starts = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum((counts * ~long)[order])])
    short = Ragged(starts, (batch.lengths * ~long)[order], batch.table[order])
    moved = jnp.argsort(long[owner] & (rows < batch.starts[-1]), stable=True)
    others, pages = absorbed(q_TNH[moved], k_T1H[moved], pages, short)

    (chosen,) = jnp.nonzero(long, size=tokens // LONG)
    used = jnp.arange(len(chosen)) < long.sum()
    runs = jnp.stack([batch.starts[chosen], batch.starts[chosen + 1], batch.lengths[chosen]]) * used
    options: dict[str, Any] = {"interpret": interpret, "vector_memory": chip.vector_memory}
    with library.precision_for(pages):
        pages = _write(k_T1H[:, 0], up.values.shape[1], pages, runs, batch.table[chosen], **options)
        own = _attend(q_TNH, up, pages, runs, batch.table[chosen], scale, **options)
    expanded = long[owner] & (rows < batch.starts[-1])
    return jnp.where(expanded[:, None, None], own, others[jnp.argsort(moved)]), pages


def _visits(first: jax.Array, stop: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Lists each run's pages from `first` up to `stop`: the run, the page's number in it, and how many."""
    ends = jnp.cumsum(stop - first)
    index = jnp.arange(size)
    run = jnp.sum(index[:, None] >= ends[:-1], axis=1)
    return run, stop[run] - (ends[run] - index), ends[-1]


def _write(
    k_TH: jax.Array,
    rank: int,
    pages: jax.Array,
    runs: jax.Array,
    table: jax.Array,
    *,
    interpret: bool,
    vector_memory: int,
) -> jax.Array:
    """In a kernel, since XLA would copy the pool to scatter along its last axis."""
    starts, ends, lengths = runs
    _, width, size = pages.shape
    cached = lengths - (ends - starts)
    run, number, count = _visits(cached // size, -(-lengths // size), len(k_TH) // size + 2 * len(table))
    positions = number[:, None] * size + jnp.arange(size)
    padded = jnp.concatenate([to_lanes(part) for part in jnp.split(k_TH, [rank], axis=-1)], axis=-1)
    new = padded.at[positions + (starts - cached)[run, None]].get(mode="clip").swapaxes(1, 2)
    page = jnp.where(jnp.arange(len(run)) < count, table.at[run, number].get(mode="clip"), 0)
    low = cached[run] - number * size
    high = jnp.where(count > 0, lengths[run] - number * size, 0)

    def write(page: Any, low: Any, high: Any, new: Any, old: Any, result: Any) -> None:
        slot = lax.broadcasted_iota(jnp.int32, (width, size), 1)
        visit = pl.program_id(0)
        result[...] = jnp.where((slot >= low[visit]) & (slot < high[visit]), new[...], old[...])

    in_pool = pl.BlockSpec((None, width, size), lambda visit, page, *_: (page[visit], 0, 0))
    return pl.pallas_call(
        write,
        jax.ShapeDtypeStruct(pages.shape, pages.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(jnp.maximum(count, 1),),
            in_specs=[pl.BlockSpec((None, width, size), lambda visit, *_: (visit, 0, 0)), in_pool],
            out_specs=in_pool,
        ),
        input_output_aliases={4: 0},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vector_memory),
        name="latent_write",
        interpret=interpret,
    )(page, low, high, new, pages)


def _attend(
    q_TNH: jax.Array,
    up: UpWeights,
    pages: jax.Array,
    runs: jax.Array,
    table: jax.Array,
    scale: float,
    *,
    interpret: bool,
    vector_memory: int,
) -> jax.Array:
    """One head's queries stay in vector memory while the pages pass by."""
    q_NTH = jnp.pad(q_TNH, ((0, -len(q_TNH) % LONG), (0, 0), (0, 0))).swapaxes(0, 1)
    heads, tokens, _ = q_NTH.shape
    _, width, size = pages.shape
    value_size = up.values.shape[2]
    run, number, count = _visits(jnp.zeros_like(runs[2]), -(-runs[2] // size), table.size)
    page = jnp.where(jnp.arange(len(run)) < count, table.at[run, number].get(mode="clip"), 0)

    def of_head(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda head, *_: (head, 0, 0))

    result = jax.ShapeDtypeStruct((heads, tokens, value_size), q_TNH.dtype)
    found = pl.pallas_call(
        partial(_kernel, scale=scale, pages_each=table.shape[1]),
        result,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=5,
            grid=(heads, jnp.maximum(count, 1)),
            in_specs=[
                *map(of_head, (q_NTH, up.keys, up.values)),
                pl.BlockSpec((None, width, size), lambda _, visit, page, *rest: (page[visit], 0, 0)),
            ],
            out_specs=of_head(result),
            scratch_shapes=[pltpu.VMEM((tokens, n), jnp.float32) for n in (1, 1, value_size)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vector_memory
        ),
        name="latent_prefill",
        interpret=interpret,
    )(page, run * table.shape[1] + jnp.clip(number, 0, table.shape[1] - 1), *runs, q_NTH, *up, pages)
    return found.swapaxes(0, 1)[: len(q_TNH)]


def _kernel(*refs: Any, scale: float, pages_each: int) -> None:
    _, entries, starts, ends, lengths, q, key_weight, value_weight, page, result, peak, total, sums = refs
    visit = pl.program_id(1)
    plain, rank = key_weight.shape
    size = page.shape[1]
    dtype = q.dtype
    run = lax.div(entries[visit], pages_each)
    first_key = lax.rem(entries[visit], pages_each) * size
    start = starts[run]
    end = ends[run]
    shift = lengths[run] - end  # From a row to its position.

    @pl.when(visit == 0)
    def begin() -> None:
        peak[...] = jnp.full_like(peak, MASKED)
        total[...] = jnp.ones_like(total)  # The first real score wipes it out.
        sums[...] = jnp.zeros_like(sums)

    latents = page[:rank]
    keys = jnp.dot(key_weight[...], latents, preferred_element_type=jnp.float32).astype(dtype)
    keys = jnp.concatenate([keys, page[pl.ds(round_up(rank, LANES), q.shape[1] - plain)]])
    values = jnp.dot(value_weight[...].T, latents, preferred_element_type=jnp.float32).astype(dtype)

    @pl.loop(lax.div(jnp.maximum(start, first_key - shift), LONG), lax.div(end + LONG - 1, LONG))
    def attend(tile: jax.Array) -> None:
        rows = pl.ds(pl.multiple_of(tile * LONG, LONG), LONG)
        row = tile * LONG + lax.broadcasted_iota(jnp.int32, (LONG, size), 0)
        key = first_key + lax.broadcasted_iota(jnp.int32, (LONG, size), 1)
        scores = jnp.dot(q[rows], keys, preferred_element_type=jnp.float32) * scale
        scores = jnp.where((row >= start) & (row < end) & (key <= row + shift), scores, -jnp.inf)
        new_peak = jnp.maximum(peak[rows], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        decay = jnp.exp(peak[rows] - new_peak)
        product = lax.dot_general(
            weights.astype(dtype), values, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        )
        sums[rows] = sums[rows] * decay + product
        total[rows] = total[rows] * decay + weights.sum(-1, keepdims=True)
        peak[rows] = new_peak

    @pl.when(visit == pl.num_programs(1) - 1)
    def finish() -> None:
        result[...] = (sums[...] / total[...]).astype(dtype)
