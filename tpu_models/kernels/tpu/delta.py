"""The gated delta rule on tokamax's kernel, which also does the convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_models.cache import StateSpec
from tpu_models.kernels.base import Resumed, States
from tpu_models.kernels.recurrent.delta import DeltaInputs, DeltaWeights, GatedDelta
from tpu_models.kernels.recurrent.scans import next_kept
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES


def obstacle(spec: StateSpec, *, any_size: bool = False) -> str | None:
    if type(spec) is not GatedDelta:
        return "there is no kernel for it"
    if not any_size and (spec.key_dim % LANES or spec.value_dim % LANES):
        return (
            f"its keys of {spec.key_dim} and values of {spec.value_dim} numbers must be multiples of {LANES}"
        )
    return None


def states(spec: GatedDelta, count: int) -> States:
    shapes = ((spec.taps - 1, spec.heads * spec.channels), (spec.heads * spec.group, *spec.shapes[1][1:]))
    return tuple(jax.ShapeDtypeStruct((count, *shape), jnp.float32) for shape in shapes)


def recur(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: States,
    batch: Resumed,
    *,
    spec: GatedDelta,
    reference: bool,
) -> tuple[jax.Array, States]:
    """A call keeps one state for each sequence, so a step with snapshots or drafts takes several."""
    starts, lengths, sources, keeps_T = map(jnp.asarray, batch)
    tokens = len(keeps_T)
    ends = starts[1:]
    stops_T = next_kept(keeps_T)
    rows = (spec.by_kind(inputs.channels), *(x.reshape(tokens, -1) for x in (inputs.strength, inputs.step)))
    taps = spec.by_kind(weights.taps.swapaxes(0, 1)).T[:, None]
    kernel = _kernel(reference)

    def visit(carry: Any) -> Any:
        firsts, sources, pool, result = carry
        counts = jnp.where(firsts < ends, stops_T[firsts] + 1 - firsts, 0)
        targets = jnp.where(counts > 0, keeps_T[stops_T[firsts]], 0)
        # The kernel wants single tokens first and unused sequences last, with no rows between them.
        order = jnp.argsort(jnp.where(counts > 0, jnp.minimum(counts, 2), 3), stable=True)
        bounds = jnp.cumulative_sum(counts[order], include_initial=True)
        index = jnp.arange(tokens)
        owner = jnp.sum(index[:, None] >= bounds[1:-1], axis=1)
        span = jnp.where(index < bounds[-1], firsts[order][owner] + index - bounds[owner], tokens)
        singles = jnp.sum(counts == 1)
        pool, y = kernel(
            *(x.astype(jnp.float32).at[span].get(mode="fill", fill_value=0) for x in rows),
            pool,
            taps.astype(jnp.float32),
            None,
            weights.log_rate.ravel(),
            weights.step_bias.ravel(),
            bounds,
            targets[order],
            jnp.stack([singles, singles, jnp.sum(counts > 0)]),
            jnp.where(counts > 0, lengths - ends + firsts + counts, 0)[order],
            sources[order],
            n_kq=spec.heads,
            n_v=spec.heads * spec.group,
            d_k=spec.key_dim,
            d_v=spec.value_dim,
            kernel_size=spec.taps,
        )
        result = result.at[span].set(y.reshape(result.shape), mode="drop")
        return firsts + counts, targets, tuple(pool), result

    carry = (starts[:-1], sources, tuple(pool), jnp.zeros((tokens, spec.heads, spec.width), jnp.float32))
    _, _, pool, result = lax.while_loop(lambda carry: jnp.any(carry[0] < ends), visit, carry)
    return result, pool


def _kernel(reference: bool) -> Any:
    """Beneath tokamax's op, which refuses to be traced where there is no TPU."""
    library.load()
    from tokamax._src.ops.causal_conv1d_gated_delta_rule import wrapper
    from tokamax._src.ops.causal_conv1d_gated_delta_rule.reference import run_jax_gdn_attention_local_ref

    def plain(qkv: Any, b: Any, a: Any, pool: States, *rest: Any, **sizes: int) -> Any:
        """It reads a state where it writes it."""
        *weights, bounds, targets, distribution, lengths, sources = rest
        pool = (each.at[targets].set(each[sources]) for each in pool)
        return run_jax_gdn_attention_local_ref(
            qkv, b, a, *pool, *weights, bounds, targets, distribution, lengths, **sizes
        )

    return plain if reference else wrapper.fused_conv1d_gdn
