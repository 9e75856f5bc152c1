"""The gated delta rule (arXiv 2412.06464), behind its short convolution."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import StateSpec
from tpu_models.kernels.dense import einsum

_EPS = 1e-6


class DeltaWeights(NamedTuple):
    """For each of K key heads, which has G value heads and W channels: its query, key and values."""

    taps: Any
    """`[K, taps, W]`. The last multiplies the token itself."""
    log_rate: Any
    """`[K, G]`."""
    step_bias: Any
    """`[K, G]`."""


class DeltaInputs(NamedTuple):
    channels: Any
    """`[..., K, W]`, before the convolution."""
    step: Any
    """`[..., K, G]`. The larger, the more is forgotten."""
    strength: Any
    """`[..., K, G]`: the logit of the share of a key's old value that is replaced."""


@dataclass(frozen=True)
class GatedDelta(StateSpec):
    """A head's state is the convolution's last inputs, and a matrix from keys to each group's values."""

    group: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.taps - 1, self.channels), (self.group, self.key_dim, self.value_dim)

    @property
    def width(self) -> int:
        return self.group * self.value_dim

    def by_head(self, x: jax.Array) -> jax.Array:
        """From all queries, then all keys and then all values in the last axis, to `[..., K, W]`."""
        parts = jnp.split(x, [self.heads * self.key_dim, 2 * self.heads * self.key_dim], axis=-1)
        return jnp.concatenate([part.reshape(*x.shape[:-1], self.heads, -1) for part in parts], axis=-1)

    def by_kind(self, x: jax.Array) -> jax.Array:
        """Undoes `by_head`."""
        parts = jnp.split(x, [self.key_dim, 2 * self.key_dim], axis=-1)
        return jnp.concatenate([part.reshape(*x.shape[:-2], -1) for part in parts], axis=-1)

    def gates(self, weights: DeltaWeights, inputs: DeltaInputs) -> tuple[jax.Array, jax.Array]:
        """The logarithm of the state's decay at each token, and the share that the token replaces."""
        step = jax.nn.softplus(inputs.step.astype(jnp.float32) + weights.step_bias)
        return -jnp.exp(weights.log_rate) * step, jax.nn.sigmoid(inputs.strength.astype(jnp.float32))

    def advance(self, weights: Any, state: Any, inputs: Any, offsets_C: Any, count: Any) -> tuple[Any, Any]:
        history, memory_GHV = state
        size = len(offsets_C)
        live_C = jnp.arange(size) < count
        window = jnp.concatenate([history, inputs.channels.astype(jnp.float32)])
        mixed: Any = sum(
            jnp.where(offsets_C[:, None] >= self.taps - 1 - tap, window[tap : tap + size], 0) * row
            for tap, row in enumerate(weights.taps.astype(jnp.float32))
        )
        q_CH, k_CH, v = jnp.split(jax.nn.silu(mixed), [self.key_dim, 2 * self.key_dim], axis=-1)
        q_CH = _unit(q_CH) * self.key_dim**-0.5
        k_CH = _unit(k_CH)
        v_GCV = v.reshape(size, self.group, self.value_dim).swapaxes(0, 1)
        decay_GC, share_GC = (jnp.where(live_C, gate.T, 0) for gate in self.gates(weights, inputs))

        # How much is left at token i of what token j wrote, and of the state before the chunk.
        sequence_C = jnp.cumsum((offsets_C == 0) & live_C)
        upto = np.tri(size, dtype=np.float32)
        before = np.tri(size, k=-1, dtype=np.float32)
        # Summed from j on: a difference of two running sums would lose the digits of a slow head.
        spans_GCC = einsum("im,gmj->gij", jnp.asarray(upto), decay_GC[..., None] * before)
        left_GCC = jnp.exp(spans_GCC) * upto * (sequence_C[:, None] == sequence_C)
        carried_GC1 = (jnp.exp(jnp.cumsum(decay_GC, axis=1)) * (sequence_C == 0))[..., None]

        overlaps_GCC = share_GC[..., None] * left_GCC * einsum("ih,jh->ij", k_CH, k_CH) * before
        errors_GCV = share_GC[..., None] * (v_GCV - carried_GC1 * einsum("ch,ghv->gcv", k_CH, memory_GHV))
        updates_GCV = einsum("gij,gjv->giv", _inverse(overlaps_GCC), errors_GCV)
        result_GCV = carried_GC1 * einsum("ch,ghv->gcv", q_CH, memory_GHV)
        result_GCV += einsum("gij,gjv->giv", left_GCC * einsum("ih,jh->ij", q_CH, k_CH), updates_GCV)
        written = einsum("gch,gcv->ghv", left_GCC[:, -1, :, None] * k_CH, updates_GCV)
        history = jax.lax.dynamic_slice_in_dim(window, count, self.taps - 1)
        return result_GCV.swapaxes(0, 1).reshape(size, -1), (
            history,
            carried_GC1[:, -1:] * memory_GHV + written,
        )


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + _EPS)


def _inverse(lower_GCC: jax.Array) -> jax.Array:
    """Of one plus a strictly lower triangle. Inverted diagonal blocks are joined in pairs, by matmuls."""
    index = np.arange(lower_GCC.shape[-1])
    differing = index[:, None] ^ index
    inverse = jnp.eye(len(index)) - lower_GCC * (differing == 1)
    for level in range(1, (len(index) - 1).bit_length()):
        corners = lower_GCC * (differing >> level == 1)
        inverse -= einsum("gij,gjk->gik", einsum("gij,gjk->gik", inverse, corners), inverse)
    return inverse
