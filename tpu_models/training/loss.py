"""The next-token loss and log-probabilities, computed a few positions at a time."""

import functools
import inspect
import logging
import math
import weakref
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.interpret.capture import intervene
from tpu_models.layers.arrays import concrete
from tpu_models.layers.decoder import CausalLM, require_model
from tpu_models.layers.passes import DensePass
from tpu_models.training import chunked
from weight_mapping.errors import ConfigError, InputError

IGNORED = -100
"""The label of a token that does not count, as in transformers."""

_log = logging.getLogger("tpu_models")
_warned = weakref.WeakValueDictionary[int, Any]()


# No argument is keyword-only, since `nnx.grad` could not call the function then.
def loss(
    model: Any,
    input_ids: Any = None,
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
        inputs: What else the model takes, such as `pixel_values`, or `inputs_embeds` with `labels`. And
            `edits`, as `intervene` takes them.
    """
    inputs |= {"attention_mask": attention_mask, "segment_ids": segment_ids, "remat": remat}
    scores, counted = _score(model, input_ids, labels, 1.0, inputs)
    _warn_of_dropout(model)
    return -scores.sum() / jnp.maximum(counted.sum(), 1)


def log_probs(
    model: Any,
    input_ids: Any = None,
    attention_mask: Any = None,
    *,
    labels: Any = None,
    temperature: float = 1.0,
    **inputs: Any,
) -> jax.Array:
    """Float32 `[B, T]`: each token's log-probability after those before it, and 0 where `loss` skips it."""
    if isinstance(temperature, Real) and not 0 < temperature < math.inf:
        raise ConfigError(f"`temperature` must be a positive number, not {temperature!r}.")
    scores, _ = _score(model, input_ids, labels, temperature, inputs | {"attention_mask": attention_mask})
    if isinstance(scores, jax.core.Tracer):  # A plain call only evaluates, where dropout is off anyway.
        _warn_of_dropout(model)
    return scores


def _score(
    model: Any, input_ids: Any, labels: Any, temperature: float, inputs: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    require_model(model)
    if input_ids is None and labels is None:
        raise InputError("Give the tokens, or `labels` beside `inputs_embeds`.")
    if model.task != "generate" or inputs.get("cache") is not None:
        raise InputError("Scoring next tokens needs a language-model head, and takes no `cache`.")
    edits = inputs.pop("edits", None)
    call: Any = functools.partial(intervene, model, edits) if edits else model

    def score(
        outputs: jax.Array, pass_: DensePass, pick: Any = chunked.scores
    ) -> tuple[jax.Array, jax.Array]:
        vocabulary = model.config.vocab_size
        targets = jnp.asarray(input_ids) if labels is None else _checked(labels, outputs, vocabulary)
        counted = (pass_.offsets > 0) & (targets != IGNORED)
        if pass_.live is not None:
            counted &= pass_.live & jnp.roll(pass_.live, 1, axis=1)
        scores = pick(model, outputs, jnp.roll(targets, -1, axis=1), temperature)
        return jnp.where(counted, jnp.roll(scores, 1, axis=1), 0), counted

    given = {name: value for name, value in inputs.items() if value is not None and value is not False}
    if _takes_readout(model):
        # The head runs within the model's own call, which is the only one that Qwix intercepts.
        return call(input_ids, readout=score, **given)
    logits = call(input_ids, **given)
    layout = {
        name: given[name] for name in ("attention_mask", "position_ids", "segment_ids") if name in given
    }
    return score(logits, DensePass.of(logits.shape[:2], **layout), lambda _, *rest: chunked.picked(*rest))


def _takes_readout(model: CausalLM) -> bool:
    """A subclass may have a `__call__` of its own that only gives logits."""
    parameters = inspect.signature(model.__call__).parameters.values()
    return any(each.name == "readout" or each.kind is each.VAR_KEYWORD for each in parameters)


def _warn_of_dropout(model: CausalLM) -> None:
    """Once for each loaded model, whose copies share its config."""
    config = model.config
    if config.attention_dropout and id(config) not in _warned:
        _warned[id(config)] = config
        _log.warning(
            f"The config has an `attention_dropout` of {config.attention_dropout}, which is not applied: "
            "the model trains without dropout."
        )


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
