"""The training-time test of EAGLE-3: several drafting steps from every position at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import CacheSpec
from tpu_models.kernels.dense import MASKED
from tpu_models.layers.passes import Pass
from tpu_models.models.eagle3 import Eagle3
from tpu_models.training.drafting.examples import Rows
from tpu_models.training.drafting.start import Basis

_DECAY = 0.8
"""The weight of each step's loss beside that of the one before."""
_TEMPERATURE = 0.7
"""Below one, since a draft is judged by its likeliest token."""


@dataclass
class UnrolledPass(Pass):
    """For a draft of one layer. In its step d, row r continues the chain that began at row r - d: it sees
    the first step's rows up to that one, and then its own chain."""

    positions: jax.Array
    offsets: jax.Array
    live: jax.Array | None = None
    steps: list[tuple[jax.Array, jax.Array]] = field(default_factory=list)

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKV: jax.Array | None,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None = None,
    ) -> jax.Array:
        assert v_TKV is not None
        q = q_TNH.swapaxes(1, 2) * scale
        depth = len(self.steps)
        index = jnp.arange(q_TNH.shape[1])
        k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[1] // x.shape[2], axis=1) for x in (k_TKH, v_TKV))
        self.steps.append((k, v))
        (keys, values), *later = self.steps
        chain = [[jnp.roll(x, depth - n, axis=2) for x in pair] for n, pair in enumerate(later, 1)]
        back = index[:, None] - index
        seen = (back >= depth) & (back <= self.offsets[:, None, :, None])
        scores = jnp.where(seen, q @ keys.mT, MASKED)
        own = [(q * key).sum(-1, keepdims=True) for key, _ in chain]
        # One softmax over both, without the copy that joining them would take.
        top = jax.lax.stop_gradient(jnp.stack([scores.max(-1, keepdims=True), *own]).max(0))
        weights = jnp.exp(scores - top)
        own = [jnp.exp(score - top) for score in own]
        total = weights @ values + sum(weight * value for weight, (_, value) in zip(own, chain, strict=True))
        return (total / (weights.sum(-1, keepdims=True) + sum(own))).swapaxes(1, 2)


def unroll(draft: Eagle3, rows: Rows, depth: int) -> Iterator[jax.Array]:
    """Each step's logits `[B, T, draft vocabulary]`, given the right tokens. A row predicts its label."""
    pass_ = UnrolledPass(rows.position, rows.offset)
    hidden = draft.fuse(rows.taps.astype(jnp.float32))
    for _ in range(depth):
        state, hidden = draft.step(rows.embedded.astype(jnp.float32), hidden, pass_)
        yield draft.logits(state)
        hidden = jnp.roll(hidden, 1, axis=1)


def loss(draft: Eagle3, basis: Basis, rows: Rows, depth: int) -> jax.Array:
    """Cross-entropy against the target's distribution, where the draft's vocabulary has the label."""
    wanted = jax.nn.softmax(rows.final.astype(jnp.float32) / _TEMPERATURE @ basis.teacher.T)
    counted = rows.answer & (basis.ids[jnp.searchsorted(basis.ids, rows.label)] == rows.label)
    total = weight = jnp.zeros(())
    for step, logits in enumerate(unroll(draft, rows, depth)):
        weights = (counted & (rows.offset >= step)) * _DECAY**step
        total += (weights * (jax.nn.logsumexp(logits, axis=-1) - (wanted * logits).sum(-1))).sum()
        weight += weights.sum()
    return total / jnp.maximum(weight, 1)


def hits(draft: Eagle3, rows: Rows, depth: int) -> jax.Array:
    """`[depth, B, T]`: whether each step's likeliest token is the label."""
    return jnp.stack([draft.target_ids(each.argmax(-1)) == rows.label for each in unroll(draft, rows, depth)])


def tokens_per_verification(answers: Sequence[np.ndarray], depth: int) -> float:
    """Replay greedy speculation with so many drafts a step. Each answer is its `hits`, as `[steps, rows]`."""
    verifications = 0
    for right in answers:
        row = 0
        while row < right.shape[1]:
            chain = right[:depth, row : row + depth].diagonal()
            row += 1 + int(chain.cumprod().sum())
            verifications += 1
    return sum(right.shape[1] for right in answers) / verifications
