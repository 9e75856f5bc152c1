"""The next-token loss and log-probabilities, computed a few positions at a time."""

import copy
import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.tower import concrete
from tpu_models.training import chunked
from weight_mapping.errors import ConfigError, InputError

IGNORED = -100
"""The label of a token that does not count, as in transformers."""


# No argument is keyword-only, since `nnx.grad` could not call the function then.
def loss(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    labels: Any = None,
    segment_ids: Any = None,
    remat: bool = False,
    **inputs: Any,
) -> jax.Array:
    """The mean cross-entropy of the next token. Neither it nor its gradient holds all the logits at once.

    Args:
        model: A model that `load` returned.
        input_ids: Integers `[B, T]`.
        attention_mask: Zero at padding, which does not count. Nor does the first token of any sequence.
        labels: As in transformers: `[B, T]`, not shifted, and -100 where a token does not count. By default
            the tokens themselves.
        segment_ids: Tell apart the sequences that are packed in a row.
        remat: Compute each layer again in the backward pass, which saves memory.
        inputs: What else the model takes, such as `pixel_values`.
    """
    inputs |= {"attention_mask": attention_mask, "segment_ids": segment_ids, "remat": remat}
    scores, counted = _score(model, input_ids, labels, 1.0, inputs)
    return -scores.sum() / jnp.maximum(counted.sum(), 1)


def log_probs(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    labels: Any = None,
    temperature: float = 1.0,
    **inputs: Any,
) -> jax.Array:
    """Float32 `[B, T]`: each token's log-probability after those before it, and 0 where `loss` skips it."""
    if isinstance(temperature, Real) and not 0 < temperature < math.inf:
        raise ConfigError(f"`temperature` must be a positive number, not {temperature!r}.")
    return _score(model, input_ids, labels, temperature, inputs | {"attention_mask": attention_mask})[0]


def _score(
    model: Any, input_ids: Any, labels: Any, temperature: float, inputs: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    if not isinstance(model, CausalLM):
        raise ConfigError(f"This takes a model that `load` returned, not a {type(model).__name__}.")
    passes: list[DensePass] = []

    def decode(x: jax.Array, pass_: DensePass) -> jax.Array:
        passes.append(pass_)
        return model.decode(x, pass_)

    def score(hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        targets = (
            jnp.asarray(input_ids) if labels is None else _checked(labels, hidden, model.config.vocab_size)
        )
        counted, live = (passes[0].offsets > 0) & (targets != IGNORED), passes[0].live
        if live is not None:
            counted &= live & jnp.roll(live, 1, axis=1)
        scores = chunked.scores(model, hidden, jnp.roll(targets, -1, axis=1), temperature)
        return jnp.where(counted, jnp.roll(scores, 1, axis=1), 0), counted

    # The scores take the place of the logits within the model's own call. That call knows the architecture's
    # inputs, and is the only one that Qwix intercepts.
    twin = copy.copy(model)
    vars(twin).update(decode=decode, logits=score)
    given = {name: value for name, value in inputs.items() if value is not None and value is not False}
    return twin(input_ids, **given)  # type: ignore[return-value]


def _checked(labels: Any, hidden: jax.Array, vocabulary: int) -> jax.Array:
    """Traced labels cannot be checked: those out of range give NaN."""
    labels = np.asarray(labels) if concrete(labels) else labels
    if labels.shape != hidden.shape[:2] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(
            f"`labels` must be integers {list(hidden.shape[:2])} like the tokens, not "
            f"{labels.dtype}{list(labels.shape)}."
        )
    if (
        concrete(labels)
        and (wrong := labels[(labels != IGNORED) & ((labels < 0) | (labels >= vocabulary))]).size
    ):
        raise InputError(f"Label {wrong[0]} is neither {IGNORED} nor a token id, 0 to {vocabulary - 1}.")
    return jnp.asarray(labels)
