"""A small case for the gated delta rule, with what NumPy computes for it token by token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.kernels.base import Backend, Kernel, Resumed
from tpu_models.kernels.checks.cases import Comparison, exact_normal
from tpu_models.kernels.recurrent.delta import DeltaInputs, DeltaWeights, GatedDelta

_ROWS = 96
_LENGTH = 80
# A step's pieces: the sequence, its first and last position, its source, and the states kept by position.
_STEPS: Any = (
    ((0, 0, 1, 0, {1: 1}), (1, 0, 75, 0, {66: 4, 75: 2}), (2, 0, 7, 5, {7: 3})),
    ((0, 1, 2, 1, {2: 1}), (2, 7, 10, 3, {8: 3, 9: 5, 10: 6}), (1, 66, 80, 4, {80: 7})),
    ((2, 9, 10, 5, {10: 5}), (1, 75, 76, 2, {76: 2}), (0, 0, 2, 1, {2: 1})),
)


@dataclass(frozen=True)
class DeltaCase:
    """Sequences that prefill, decode, resume from a snapshot, lose a draft, and start in a used state."""

    spec: GatedDelta
    dtype: str
    kernel = Kernel.RECURRENCE

    def __str__(self) -> str:
        return f"{self.dtype} on {self.spec}"

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.dtype == "float32" else 0.03

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        if not backend.why_no_recurrence(self.spec):
            yield from self.steps(backend)

    def steps(self, backend: Backend) -> Iterator[Comparison]:
        spec = self.spec
        rng = np.random.default_rng(0)
        gates = (spec.heads, spec.group)
        weights = DeltaWeights(
            exact_normal(rng, spec.heads, spec.taps, spec.channels) / 2,
            rng.uniform(-6, 1, gates).astype(np.float32),
            exact_normal(rng, *gates),
        )
        shapes = ((spec.heads, spec.channels), gates, gates)
        sequences = [DeltaInputs(*(exact_normal(rng, _LENGTH, *each) for each in shapes)) for _ in range(3)]
        expected = [plain_delta(spec, weights, each) for each in sequences]
        states = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), backend.states(spec, 8))
        recur = jax.jit(partial(backend.recur, spec=spec))
        for pieces in _STEPS:
            _, firsts, ends, sources, kept = zip(*pieces, strict=True)
            starts = np.cumsum([0, *np.subtract(ends, firsts), 0])
            keeps = np.zeros(_ROWS, np.int32)
            for row, first, own in zip(starts, firsts, kept, strict=False):
                keeps[row + np.array(list(own)) - 1 - first] = list(own.values())
            batch: Any = (np.array(x, np.int32) for x in (starts, (*ends, 0), (*sources, 0), keeps))
            parts = (
                _joined(each, pieces).astype(jnp.dtype(self.dtype)) for each in zip(*sequences, strict=True)
            )
            found, states = recur(DeltaInputs(*parts), weights, states, Resumed(*batch))
            yield found, _joined(expected, pieces)


def plain_delta(spec: GatedDelta, weights: DeltaWeights, inputs: DeltaInputs) -> np.ndarray:
    """Of one whole sequence, as `[T, heads, width]`."""
    padded = np.pad(inputs.channels, ((spec.taps - 1, 0), (0, 0), (0, 0)))
    decays = np.exp(-np.exp(weights.log_rate) * np.logaddexp(0, inputs.step + weights.step_bias))
    shares = 1 / (1 + np.exp(-inputs.strength))
    memory = np.zeros((spec.heads, *spec.shapes[1]), np.float32)
    results = []
    for t in range(len(decays)):
        mixed = np.einsum("tkw,ktw->kw", padded[t : t + spec.taps], weights.taps)
        q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [spec.key_dim, 2 * spec.key_dim], axis=-1)
        q, k = ((x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))[:, None, None] for x in (q, k))
        memory *= decays[t][..., None, None]
        error = v.reshape(spec.heads, spec.group, 1, -1) - k @ memory
        memory += k.swapaxes(2, 3) * (shares[t][..., None, None] * error)
        results.append((q @ memory).reshape(spec.heads, -1) * spec.key_dim**-0.5)
    return np.stack(results)


def _joined(wholes: Any, pieces: Any) -> np.ndarray:
    x = np.concatenate([wholes[sequence][first:end] for sequence, first, end, _, _ in pieces])
    return np.pad(x, ((0, _ROWS - len(x)), (0, 0), (0, 0)))
