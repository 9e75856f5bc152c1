"""Our calls of tokamax's paged attention kernels, which write the step's keys and values themselves."""

from typing import Any

import jax
import jax.numpy as jnp

from quantization.tensor import FP8
from tpu_models.cache import KV, CacheSpec, Chunked, Latent, Sliding
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES, round_up
from tpu_models.kernels.tpu.chunks import by_chunk

_SCALE = jnp.float32


def pool(stores: KV | Latent, count: int, size: int, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    """Numbers narrower than 32 bits are packed into words along an axis of their own."""
    packing = 4 // dtype.itemsize
    shape: tuple[int, ...]
    if isinstance(stores, Latent):
        shape = (round_up(stores.value_dim, LANES) + round_up(stores.dim - stores.value_dim, LANES), size)
    elif dtype == FP8:  # Each key and value is followed by the bytes of its scale.
        shape = (
            2 * stores.heads,
            round_up(stores.dim + jnp.dtype(_SCALE).itemsize, 32) // packing,
            packing,
            size,
        )
    else:
        shape = (size, 2 * stores.heads // packing, packing, round_up(stores.dim, LANES))
    return jax.ShapeDtypeStruct((count, *shape), dtype)


def attend(
    q_TNH: jax.Array,
    k_TKH: jax.Array,
    v_TKH: jax.Array | None,
    pages: jax.Array,
    batch: Ragged,
    *,
    spec: CacheSpec,
    scale: float,
    sinks_N: jax.Array | None,
    reference: bool,
) -> tuple[jax.Array, jax.Array]:
    """As `Backend.attend`. `reference` takes tokamax's plain JAX form of each kernel, which runs anywhere."""
    tokamax = library.load()
    from tokamax._src.ops.experimental.mla.api import multi_head_latent_attention

    live = jnp.arange(len(q_TNH)) < batch.starts[-1]
    if isinstance(spec.reach, Chunked):
        size = pages.shape[-1 if v_TKH is None or pages.dtype == FP8 else 1]
        batch = by_chunk(batch, len(q_TNH), spec.reach.size, size)
    window = spec.reach.size if isinstance(spec.reach, Sliding) else None
    options: dict[str, Any] = {"sm_scale": scale, "sliding_window": window, "implementation": "mosaic_tpu"}
    # The backend has chosen by the chip that the program is for, which need not be this machine's.
    with tokamax.config.cross_compile(True):
        if v_TKH is None:
            options |= {"implementation": "xla", "s_dtype": jnp.float32} if reference else {}
            q, q_rotary = jnp.split(q_TNH, [spec.stores.value_dim], axis=-1)
            k, k_rotary = jnp.split(k_TKH[:, 0].astype(pages.dtype), [spec.stores.value_dim], axis=-1)
            result, pages = multi_head_latent_attention(
                q.swapaxes(0, 1), q_rotary, k, k_rotary, pages, *_metadata(batch), **options
            )
            result = result.swapaxes(0, 1)[..., : spec.stores.value_dim]
        else:
            options |= {"implementation": "reference"} if reference else {}
            if pages.dtype == FP8:
                (k_TKH, k_scale), (v_TKH, v_scale) = _scaled(k_TKH), _scaled(v_TKH)
                options |= {"use_per_token_scale": True, "per_token_scale_dtype": jnp.dtype(_SCALE).name}
                options |= {"dynamic_k_scale": k_scale, "dynamic_v_scale": v_scale}
                options |= {"kv_layout": "SEQ_ALONG_LANE"}
            k, v = k_TKH.astype(pages.dtype), v_TKH.astype(pages.dtype)
            result, pages = tokamax.ops.ragged_paged_attention(
                q_TNH, k, v, pages, *_metadata(batch), sinks_N, **options
            )
    return jnp.where(live[:, None, None], result, 0), pages


def _metadata(batch: Ragged) -> tuple[jax.Array, ...]:
    """The kernels take a faster pass over the leading sequences that have one new token."""
    starts, lengths, table = map(jnp.asarray, batch)
    counts = jnp.diff(starts)
    decoding = jnp.min(jnp.where(counts == 1, len(counts), jnp.arange(len(counts))))
    return lengths, table.ravel(), starts, jnp.stack([decoding, decoding, jnp.sum(counts > 0)])


def _scaled(x_TKH: jax.Array) -> tuple[jax.Array, jax.Array]:
    limit = float(jnp.finfo(FP8).max)
    largest = jnp.abs(x_TKH).max(-1).astype(_SCALE)
    scale = jnp.where(largest > 0, largest / limit, 1.0)
    return jnp.clip(x_TKH / scale[..., None], -limit, limit), scale
