"""Any architecture without its language-model head: as an embedding model, or as a classifier."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.fields import Size, read, section
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.linear import Linear
from tpu_models.layers.params import Init
from tpu_models.models.architecture import Architecture, Rules
from weight_mapping import Ignore, Rule
from weight_mapping.errors import ConfigError

_HAS_HEAD = "has_lm_head"
_CLASSIFIER = "ForSequenceClassification"


def with_head(architecture: Architecture, config: Mapping[str, Any]) -> Architecture:
    """The variant that the config calls for."""
    if config.get("is_causal") is False:
        raise ConfigError("`is_causal` is false, and only causal attention is supported.")
    if _CLASSIFIER in str(config.get("architectures")):
        return _variant(Classifier, architecture)
    return _variant(Headless, architecture) if config.get(_HAS_HEAD) is False else architecture


def without_head(config: Mapping[str, Any]) -> dict[str, Any]:
    """Published configs do not say that a checkpoint has no head, and a converted one must."""
    return {**config, _HAS_HEAD: False}


class Headless(Architecture):
    def create(self, config: Mapping[str, Any], dtype: jax.typing.DTypeLike) -> CausalLM:
        model = super().create(config, dtype)
        model.lm_head = None
        model.task = "embed"
        return model

    def rules_for(self, config: DecoderConfig) -> Rules:
        unused = Ignore(r"(.*\.)?lm_head\.weight", why="the model has no such head")
        return (*super().rules_for(config), unused)


@dataclass(frozen=True)
class _Labels:
    num_labels: Size = 2
    pad_token_id: int | None = None


class Classifier(Headless):
    def create(self, config: Mapping[str, Any], dtype: jax.typing.DTypeLike) -> CausalLM:
        model = super().create(config, dtype)
        labels = read(_Labels, {**config, **(section(config, "text_config") or {})})
        count = len(section(config, "id2label") or ()) or labels.num_labels
        model.score = Linear(Init(jnp.dtype(dtype)), ("embed", model.config.hidden_size), (None, count))
        model.pad_token_id = labels.pad_token_id
        model.task = "classify"
        return model

    def rules_for(self, config: DecoderConfig) -> Rules:
        return (*super().rules_for(config), Rule("score.weight"))


@functools.cache
def _variant(kind: type[Architecture], architecture: Architecture) -> Architecture:
    prefixes = architecture.prefixes
    if kind is Classifier:
        prefixes = tuple({**option, "score.": ""} for option in prefixes)
    return replace(kind(**vars(architecture)), prefixes=prefixes)
