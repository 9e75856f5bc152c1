"""The dense pass on a TPU: JAX's splash attention, a differentiable flash kernel that skips masked blocks."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models import sharding
from tpu_models.cache import Reach, Sliding
from tpu_models.kernels.base import notice
from tpu_models.kernels.sharded import on_each_device
from tpu_models.kernels.tpu.chips import LANES
from weight_mapping.arrays import round_up

_LONGEST = 2**17
"""The kernel holds a table of all pairs of blocks in scalar memory."""


def serves(q: jax.Array) -> bool:
    """Float32 stays with XLA, which does not round it. So does a mesh that we cannot split the work over."""
    mesh = jax.typeof(q).sharding.mesh
    on_one_device = mesh.size <= 1 or mesh.are_all_axes_manual
    if q.dtype != jnp.bfloat16 or not (on_one_device or sharding.mesh_under(q)):
        return False
    if (mesh.abstract_device.platform if mesh.abstract_device else jax.default_backend()) != "tpu":
        return False
    if q.shape[1] > _LONGEST:
        notice(f"Dense attention over more than {_LONGEST} tokens runs on plain XLA, which is slower.")
        return False
    from tpu_models.kernels.checks.dense import flash_works

    return flash_works(q.shape[-1])


@partial(jax.jit, static_argnames=("reach", "scale", "softcap", "interpret"))
def flash_attention(
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKV: jax.Array,
    offsets_BT: jax.Array,
    live_BT: jax.Array | None,
    *,
    reach: Reach,
    scale: float,
    sinks_N: jax.Array | None,
    softcap: float | None = None,
    interpret: bool = False,
) -> jax.Array:
    """A token lies `offsets_BT` into its sequence, whose live tokens it sees within `reach`."""
    length = q_BTNH.shape[1]
    window = reach.size if isinstance(reach, Sliding) else None
    # A segment is named by its first token, and each chunk is one. Padding forms a segment of its own.
    segments = jnp.arange(length) - offsets_BT + (0 if window else reach.first(offsets_BT))
    segments = segments if live_BT is None else jnp.where(live_BT, segments, -1)

    def attend(q: Any, k: Any, v: Any, sinks: Any, segments: Any, _: None = None) -> tuple[jax.Array, None]:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        block = min(512, round_up(length, LANES))
        padding = ((0, 0), (0, -length % block))
        size = (round_up(length, block),) * 2
        mask = splash.LocalMask(size, (window - 1, 0), 0) if window else splash.CausalMask(size)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]),
            block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
            attn_logits_soft_cap=softcap,
            interpret=interpret,
        )
        q, k, v = (jnp.pad(x, (*padding, (0, 0), (0, 0))).swapaxes(1, 2) for x in (q, k, v))
        segments = jnp.pad(segments, padding, constant_values=-1)
        result = jax.vmap(partial(kernel, sinks=sinks))(q, k, v, splash.SegmentIds(segments, segments))
        return result.swapaxes(1, 2)[:, :length], None

    q_BTNH = (q_BTNH.astype(jnp.float32) * scale).astype(q_BTNH.dtype)
    arguments = (q_BTNH, k_BTKH, v_BTKV, sinks_N, segments)
    mesh = sharding.mesh_under(q_BTNH)
    return (attend(*arguments) if mesh is None else on_each_device(attend, mesh, *arguments))[0]
