"""How well a model predicts a text, and how far it strays from another model there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from weight_mapping.errors import InputError

Scorer = Callable[[Sequence[int]], np.ndarray]
"""From T tokens to `[T, vocab]` log-probabilities of the token after each."""

_ROWS = 64


@dataclass(frozen=True)
class Quality:
    """Means over every token but the first of each window."""

    tokens: int
    perplexity: float
    against_perplexity: float | None = None
    kl: float | None = None
    """KL(against || model), in nats per token."""
    top1_agreement: float | None = None


def dense_scorer(model: Any) -> Scorer:
    """Scores with `model(tokens)`."""

    def score(tokens: Sequence[int]) -> np.ndarray:
        if max(tokens) >= model.config.vocab_size:  # Under jit the model cannot check this itself.
            raise InputError(f"The tokenizer gives token {max(tokens)}, which the model lacks.")
        return np.asarray(_dense(model, np.array([tokens])))

    return score


@jax.jit
def _dense(model: Any, tokens: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model(tokens)[0])


def measure(windows: Iterable[Sequence[int]], model: Scorer, against: Scorer | None = None) -> Quality:
    """Score each window on its own."""
    count = 0
    loss = 0.0
    other_loss = 0.0
    kl = 0.0
    agreed = 0
    for window in windows:
        targets = np.arange(len(window) - 1), np.asarray(window[1:])
        count += len(window) - 1
        ours = model(window)[:-1]
        loss -= ours[targets].sum(dtype=np.float64)
        if against is None:
            continue
        theirs = against(window)[:-1]
        if theirs.shape != ours.shape:
            sizes = f"{ours.shape[1]} and {theirs.shape[1]}"
            raise InputError(f"The models have vocabularies of {sizes} tokens, so they cannot be compared.")
        other_loss -= theirs[targets].sum(dtype=np.float64)
        agreed += int((ours.argmax(1) == theirs.argmax(1)).sum())
        for start in range(0, len(ours), _ROWS):
            p = theirs[start : start + _ROWS]
            q = ours[start : start + _ROWS]
            kl += (np.exp(p) * (p - q)).sum(dtype=np.float64)
    if not count:
        raise InputError("There is no token to predict.")
    perplexity, other = np.exp([loss / count, other_loss / count]).tolist()
    if against is None:
        return Quality(count, perplexity)
    return Quality(count, perplexity, other, float(kl / count), agreed / count)
