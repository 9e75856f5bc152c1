"""Our call of tokamax's ragged paged attention, which writes the step's keys and values itself.

Its public function fixes the size of the schedule, which a long step would overrun. So this runs the same two
passes from the kernel's parts.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from quantization.tensor import FP8
from tpu_models.cache import Sliding
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES
from tpu_models.kernels.tpu.limits import SCALE, Paging, Tiles, max_tiles
from tpu_models.kernels.xla import slots
from weight_mapping.arrays import round_up


def attend(
    q_TNH: jax.Array,
    k_TKH: jax.Array,
    v_TKH: jax.Array,
    pages: jax.Array,
    batch: Ragged,
    *,
    paging: Paging,
    scale: float,
    sinks_N: jax.Array | None,
    tiles: tuple[Tiles, Tiles] | None,
) -> tuple[jax.Array, jax.Array]:
    """`tiles` are for decode and prefill. None takes tokamax's plain JAX form, which runs anywhere."""
    size = q_TNH.shape[-1]
    reach = paging.spec.reach
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, paging.head_size - size))) for x in (q_TNH, k_TKH, v_TKH))
    k, k_scale = _stored(k, pages.dtype)
    v, v_scale = _stored(v, pages.dtype)
    # The kernel keeps its scores and sums in the dtype of its result, which takes the place of the queries.
    arrays = (q.astype(jnp.float32), k, v, k_scale, v_scale, pages, batch)
    sinks = None if sinks_N is None else sinks_N.astype(jnp.float32)
    window = reach.size if isinstance(reach, Sliding) else None
    with library.precision_for(pages):
        if tiles is None:
            result, pages = _reference(*arrays, sinks, paging, scale, window)
        else:
            result, pages = _kernel(*arrays, sinks, paging, scale, window, tiles)
    return result[..., :size].astype(q_TNH.dtype), pages


def read(pages: jax.Array, ids_SP: jax.Array, paging: Paging, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The keys and the values `[S, P * page size, K, H]` in these pages, for XLA to attend to."""
    stores = paging.spec.stores
    # A scale's bytes may spell NaN, which a copy need not keep.
    held = pages[ids_SP].view(jnp.uint8) if pages.dtype == FP8 else pages[ids_SP]
    held = jnp.moveaxis(held, -1, 2) if paging.tokens_in_lanes else held
    held = held.reshape(len(ids_SP), ids_SP.shape[1] * paging.size, stores.heads, 2, -1)
    x = held[..., : stores.dim].view(pages.dtype).astype(jnp.float32)
    if pages.dtype == FP8:
        scale = held[..., paging.head_size : paging.head_size + SCALE.itemsize]
        x *= lax.bitcast_convert_type(scale, SCALE)[..., None]
    return x[..., 0, :].astype(dtype), x[..., 1, :].astype(dtype)


def _stored(x_TKH: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array | None]:
    """The numbers for a page, and for fp8 each head's scale."""
    if dtype != FP8:
        return x_TKH.astype(dtype), None
    limit = float(jnp.finfo(FP8).max)
    largest = jnp.abs(x_TKH).max(-1).astype(SCALE)
    scale = jnp.where(largest > 0, largest / limit, 1.0)
    return jnp.clip(x_TKH / scale[..., None], -limit, limit).astype(FP8), scale


def _kernel(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    k_scale: jax.Array | None,
    v_scale: jax.Array | None,
    pages: jax.Array,
    batch: Ragged,
    sinks: jax.Array | None,
    paging: Paging,
    scale: float,
    window: int | None,
    tiles: tuple[Tiles, Tiles],
) -> tuple[jax.Array, jax.Array]:
    library.load()
    from jax.experimental.pallas import tpu as pltpu
    from tokamax._src.ops.batched_rpa.kernel import configs, kernel, schedule, scheduler, wrapper

    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    lengths, table, starts, distribution = library.metadata(batch)
    layout = configs.KVLayout["SEQ_ALONG_LANE" if paging.tokens_in_lanes else "HEAD_ALONG_SUBLANE"]
    lowest = float(jnp.finfo(jnp.float32).min)
    model = configs.ModelConfigs(
        heads, kv_heads, size, lowest, sm_scale=scale, sliding_window=window, soft_cap=paging.spec.softcap
    )
    serving = configs.ServingConfigs(
        num_seqs=len(lengths),
        page_size=paging.size,
        total_q_tokens=tokens,
        num_page_indices=len(table),
        dtype_q=q.dtype,
        dtype_kv=pages.dtype,
        dtype_out=q.dtype,
        per_token_scale=k_scale is not None,
        per_token_scale_dtype=None if k_scale is None else SCALE,
        kv_layout=layout,
    )
    rows, new, spread_sinks = wrapper.prepare_inputs(
        q, k, v, q.dtype, pages.dtype, k_scale, v_scale, layout, paging.size, sinks
    )
    counts = jnp.diff(starts)
    cached = lengths - counts
    for mode, each in zip((configs.RpaCase.DECODE, configs.RpaCase.MIXED), tiles, strict=True):
        blocks = configs.BlockSizes(each.queries, each.chunk, each.keys, each.batch)
        config = configs.RpaConfigs(blocks, model, serving, mode, pltpu.get_tpu_info().vmem_capacity_bytes)
        # The schedule is written in whole pieces, the last of which may be empty.
        piece = schedule.RpaSchedule.max_steps_ub(config) * each.batch
        needed = max_tiles(each, tokens, len(lengths), batch.table.shape[1] * paging.size, window)
        config = replace(config, serve=replace(serving, max_schedule_size_multiplier=needed // piece + 1))
        config.validate_inputs(q, k, v, pages, lengths, table, starts, distribution, sinks)
        planned = scheduler.generate_rpa_metadata(
            starts, cached, cached, counts, distribution, table, config, scheduler=scheduler.BaseScheduler()
        )
        rows, pages, _ = kernel.rpa_kernel(planned, rows, new, pages, None, spread_sinks, cfgs=config)
    return wrapper.prepare_outputs(rows)[..., :size].swapaxes(0, 1).reshape(q.shape), pages


def _reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    k_scale: jax.Array | None,
    v_scale: jax.Array | None,
    pages: jax.Array,
    batch: Ragged,
    sinks: jax.Array | None,
    paging: Paging,
    scale: float,
    window: int | None,
) -> tuple[jax.Array, jax.Array]:
    attend = library.load().ops.ragged_paged_attention
    options: dict[str, Any] = {
        "sm_scale": scale,
        "sliding_window": window,
        "soft_cap": paging.spec.softcap,
        "implementation": "reference",
    }
    if not paging.tokens_in_lanes:
        return attend(q, k, v, pages, *library.metadata(batch), sinks, **options)
    # tokamax's reference knows the other layout alone, so this writes the pages and gives it a decoded copy.
    size = paging.head_size
    count, vectors, words, packing, _ = pages.shape
    new = jnp.stack([k, v], axis=2).reshape(len(k), vectors, size)
    if k_scale is not None and v_scale is not None:
        scales = jnp.stack([k_scale, v_scale], axis=2).reshape(len(k), vectors)
        new = jnp.concatenate([new, lax.bitcast_convert_type(scales, FP8)], axis=-1)
    bits = f"uint{8 * pages.dtype.itemsize}"  # A scale's bytes may spell NaN, which a copy need not keep.
    new = jnp.pad(new.view(bits), ((0, 0), (0, 0), (0, words * packing - new.shape[-1])))
    page, slot = slots(len(k), batch, count, paging.size)
    held = pages.view(bits).at[page, ..., slot].set(new.reshape(-1, vectors, words, packing), mode="drop")
    by_token = jnp.moveaxis(held, -1, 1).reshape(count, paging.size, vectors, 1, -1)
    decoded = by_token[..., :size].view(pages.dtype).astype(jnp.float32)
    if k_scale is not None:
        decoded *= lax.bitcast_convert_type(by_token[..., size : size + SCALE.itemsize], SCALE)[..., None]
    decoded = jnp.pad(decoded, [(0, 0)] * 4 + [(0, round_up(size, LANES) - size)])
    k = k.astype(jnp.float32)
    v = v.astype(jnp.float32)
    result, _ = attend(q, k, v, decoded, *library.metadata(batch), sinks, skip_kv_update=True, **options)
    return result, held.view(pages.dtype)
