"""Our call of tokamax's latent attention, which writes the step's latents itself.

Its public function transposes the queries from an order that ours are not in, and runs a third pass that
would always be empty. So this runs the two passes that have work, from the kernel's parts.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from tpu_models.cache import Sliding
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.tpu import library, limits
from tpu_models.kernels.tpu.chips import to_lanes
from tpu_models.kernels.tpu.limits import Paging, Tiles
from weight_mapping.arrays import round_up

_Queries = tuple[jax.Array, jax.Array]
"""The latent part and the rotary part. Results take the place of the first."""


def padded_heads(heads: int) -> int:
    """The kernel moves a token's queries in whole tiles of 16 heads."""
    return round_up(heads, 16)


def attend(
    q_TNH: jax.Array,
    k_T1H: jax.Array,
    pages: jax.Array,
    batch: Ragged,
    *,
    paging: Paging,
    scale: float,
    tiles: tuple[Tiles, Tiles] | None,
) -> tuple[jax.Array, jax.Array]:
    """`tiles` are for decode and prefill. None takes tokamax's plain JAX form, which runs anywhere."""
    heads = q_TNH.shape[1]
    rank = paging.spec.stores.value_dim
    reach = paging.spec.reach
    q = q_TNH if q_TNH.dtype == pages.dtype else q_TNH.astype(jnp.float32)
    q = jnp.pad(q, ((0, 0), (0, padded_heads(heads) - heads), (0, 0)))
    rows, rotary = map(to_lanes, jnp.split(q, [rank], axis=-1))
    new = [to_lanes(part) for part in jnp.split(k_T1H[:, 0].astype(pages.dtype), [rank], axis=-1)]
    run = _reference if tiles is None else partial(_kernel, tiles=tiles)
    window = reach.size if isinstance(reach, Sliding) else None

    # The kernel copies its whole page table into scalar memory, so a large one goes a few rows at a time.
    sequences, width = batch.table.shape
    calls = -(-sequences // (limits.LATENT_TABLE // (width + 4)))
    each = -(-sequences // calls)
    spare = calls * each - sequences
    starts = jnp.pad(batch.starts, (0, spare), mode="edge")
    lengths = jnp.pad(batch.lengths, (0, spare))
    table = jnp.pad(batch.table, ((0, spare), (0, 0)))

    def call(index: jax.Array | int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        take = partial(lax.dynamic_slice_in_dim, start_index=index * each)
        some = Ragged(
            take(starts, slice_size=each + 1), *(take(x, slice_size=each) for x in (lengths, table))
        )
        return run((state[0], rotary), new, state[1], some, scale, window)

    with library.precision_for(rows, pages):
        used = -(-jnp.sum(jnp.diff(starts) > 0) // each)
        rows, pages = call(0, (rows, pages)) if calls == 1 else lax.fori_loop(0, used, call, (rows, pages))
    return rows[:, :heads, :rank].astype(q_TNH.dtype), pages


def _kernel(
    queries: _Queries,
    new: list[jax.Array],
    pages: jax.Array,
    batch: Ragged,
    scale: float,
    window: int | None,
    tiles: tuple[Tiles, Tiles],
) -> tuple[jax.Array, jax.Array]:
    library.load()
    from tokamax._src.ops.experimental.mla.kernel import configs, kernel, mla_wrapper, schedule

    rows, rotary = queries
    lengths, table, starts, distribution = library.metadata(batch)
    by_head = jax.eval_shape(lambda x: x.swapaxes(0, 1), rows)
    decode, prefill = (configs.BlockSizes(t.queries, t.chunk, t.keys, t.batch, n_buffer=2) for t in tiles)
    passes = mla_wrapper.mode_configs(
        by_head,
        rotary,
        pages,
        lengths,
        table,
        sm_scale=scale,
        sliding_window=window,
        decode_block_sizes=decode,
        prefill_block_sizes=prefill,
        modes=(configs.MlaCase.DECODE, configs.MlaCase.MIXED),
    )
    columns = [kernel.prepare_kv_inputs_for_transposed_kv_cache(part) for part in new]
    for config in passes.values():
        kernel.static_validate_inputs(
            by_head, rotary, *new, pages, lengths, table, starts, distribution, cfgs=config
        )
        planned = schedule.generate_mla_metadata(starts, lengths, table, distribution, cfgs=config)
        rows, pages = kernel._mla_ragged_paged_attention_kernel(  # noqa: SLF001
            starts, lengths, planned, rows, rotary, *columns, pages, cfgs=config
        )
    return rows, pages


def _reference(
    queries: _Queries, new: list[jax.Array], pages: jax.Array, batch: Ragged, scale: float, window: int | None
) -> tuple[jax.Array, jax.Array]:
    library.load()
    from tokamax._src.ops.experimental.mla.api import multi_head_latent_attention

    rows, rotary = queries
    result, pages = multi_head_latent_attention(
        rows.swapaxes(0, 1),
        rotary,
        *new,
        pages,
        *library.metadata(batch),
        sm_scale=scale,
        sliding_window=window,
        s_dtype=jnp.float32,
        implementation="xla",
    )
    index = jnp.arange(len(rows))[:, None, None]
    owned = (index >= batch.starts[0]) & (index < batch.starts[-1])
    return jnp.where(owned, result.swapaxes(0, 1), rows), pages
