"""Our call of tokamax's lightning indexer, which scores a paged cache of FP8 keys and picks the best."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from quantization.tensor import FP8
from tpu_models.cache import Indexed
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES, SCALAR_MEMORY, Chip, to_lanes
from tpu_models.kernels.xla import slots
from weight_mapping.arrays import round_up

_PACKING = 4
"""Bytes in a word, whose tokens lie along an axis of their own."""
_KEYS = 2048
_QUERIES = 16
"""Both in a tile."""
_TILE_WORDS = 3
"""In the kernel's schedule, for each tile."""
_SCALAR_WORDS = 3 * SCALAR_MEMORY // 4 // 4
_LARGEST_PAGE = 512
_EXPONENT_BIAS = 127


def obstacle(chip: Chip, size: int, dtype: str, *, any_size: bool = False) -> str | None:
    if chip.generation < 7:
        return "it needs a tpu7x or later"
    if dtype != "fp8":
        return 'it takes only FP8 keys, which `kv_cache_dtype="fp8"` allows'
    least = _PACKING if any_size else LANES
    if size & (size - 1) or not least <= size <= _LARGEST_PAGE:
        return f"`block_size` must be a power of two from {least} to {_LARGEST_PAGE}"
    return None


def pages(stores: Indexed, count: int, size: int) -> jax.ShapeDtypeStruct:
    """A token has its key, padded to whole lanes, and then the exponent of its scale, padded likewise."""
    width = round_up(stores.index_dim, LANES) + LANES
    return jax.ShapeDtypeStruct((count, size // _PACKING, _PACKING, width), jnp.uint8)


def pick(
    q_TNI: jax.Array,
    k_TI: jax.Array,
    weights_TN: jax.Array,
    pool: jax.Array,
    batch: Ragged,
    *,
    top_k: int,
    chip: Chip,
    reference: bool,
) -> tuple[jax.Array, jax.Array]:
    """Writes the step's keys, which the kernel does not, and gives the picks and the pool."""
    library.load()
    from tokamax._src.ops.lightning_indexer.kernel.streamindex_topk import streamindex_topk
    from tokamax._src.ops.lightning_indexer.reference import lightning_indexer

    tokens = len(k_TI)
    size = pool.shape[1] * _PACKING
    page, slot = slots(tokens, batch, len(pool), size)
    pool = pool.at[page, slot // _PACKING, slot % _PACKING].set(_encoded(k_TI), mode="drop")

    sequences, width = batch.table.shape
    top_k = min(top_k, width * size)
    tile_pages = min(_KEYS // size, width)
    # Beneath tokamax's op, which refuses to be traced where there is no TPU.
    kernel = partial(
        streamindex_topk,
        compression_ratio=1,
        num_kv_pages_per_block=tile_pages,
        num_queries_per_block=(1, _QUERIES, _QUERIES),
        vmem_limit_bytes=3 * chip.vector_memory // 4,
    )
    run = lightning_indexer if reference else kernel

    # Its page table and its schedule lie in scalar memory, so a large batch goes a few sequences at a time.
    schedule = _TILE_WORDS * -(-width // tile_pages)
    capacity = _SCALAR_WORDS - schedule * -(-tokens // _QUERIES)
    each = min(max(capacity // (width + schedule + 2), 1), sequences)

    def call(index: jax.Array | int, picked: jax.Array) -> jax.Array:
        chosen = index * each + jnp.arange(each + 1)
        starts = batch.starts.at[chosen].get(mode="clip")
        lengths, table = (x.at[chosen[:-1]].get(mode="fill", fill_value=0) for x in batch[1:])
        first = starts[0]
        queries = (jnp.roll(x, -first, 0) if each < sequences else x for x in (q_TNI, weights_TN))
        found = run(*queries, pool, *library.metadata(Ragged(starts - first, lengths, table)), k=top_k)
        rows = jnp.arange(tokens)[:, None]
        found = jnp.roll(found, first, 0) if each < sequences else found
        return jnp.where((rows >= first) & (rows < starts[-1]), found, picked)

    nothing = jnp.full((tokens, top_k), -1, jnp.int32)
    used = -(-jnp.sum(jnp.diff(batch.starts) > 0) // each)
    return (lax.fori_loop(0, used, call, nothing) if each < sequences else call(0, nothing)), pool


def _encoded(k_TI: jax.Array) -> jax.Array:
    """With the least power of two as the scale that brings a key within FP8's range."""
    k_TI = k_TI.astype(jnp.float32)
    _, exponent = jnp.frexp(jnp.abs(k_TI).max(-1, keepdims=True) / float(jnp.finfo(FP8).max))
    exponent = jnp.clip(exponent, 1 - _EXPONENT_BIAS, _EXPONENT_BIAS)
    codes = lax.bitcast_convert_type(jnp.ldexp(k_TI, -exponent).astype(FP8), jnp.uint8)
    return jnp.concatenate(
        [to_lanes(codes), to_lanes((exponent + _EXPONENT_BIAS).astype(jnp.uint8))], axis=-1
    )
