"""What the zoo knows about one kind of model, and the weight rules that most kinds share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.fields import section
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.params import Init
from tpu_models.models.mtp import Prediction
from weight_mapping import Ignore, Keep, Rule

Rules = Sequence[Rule | Ignore | Keep]

# A rule applies only where the model has its parameter, so these may name more than one model needs.
DECODER: Rules = (
    Rule("{module:embed_tokens|norm|lm_head}.weight"),
    Rule("{L}.{module:input|post_attention}_layernorm.weight"),
    Ignore(r".*rotary_emb\.inv_freq", why="recomputed from the config"),
)
ATTENTION: Rules = (Rule("{L}.self_attn.{p:q|k|v|o}_proj.{kind:weight|bias}"),)
QK_NORM: Rules = (Rule("{L}.self_attn.{p:q|k}_norm.weight"),)
GATED_MLP: Rules = (Rule("{L}.mlp.{p:gate|up|down}_proj.{kind:weight|bias}"),)


def expert_rules(path: str) -> Rules:
    """For the `Experts` at this path."""
    return (
        Rule(
            path + ".{expert}.{p:gate|up|down}_proj.weight",
            to=path + ".{p}_proj.weight",
            layout="out in -> expert in out",
        ),
        # transformers 5 holds the experts fused, and writes them so when asked for its own format.
        Rule(
            path + ".gate_up_proj",
            to=path + ".{part:gate|up}_proj.weight",
            layout="expert (part out) in -> expert in out",
        ),
        Rule(path + ".down_proj", to=path + ".down_proj.weight", layout="expert out in -> expert in out"),
    )


EXPERTS = expert_rules("{L}.mlp.experts")

NESTED = (
    {"": "model.language_model.", "lm_head.": ""},
    {"": "language_model.model.", "lm_head.": "language_model."},
)
"""The prefixes of a decoder within a larger model: as transformers holds it, and as first published."""


def text_values(values: Mapping[str, Any], *, tied: bool) -> Mapping[str, Any]:
    """The decoder's part of a config. The outer part decides whether the head is tied, by default `tied`."""
    if (text := section(values, "text_config")) is None:
        return values
    key = "tie_word_embeddings"
    return {**text, key: values.get(key, text.get(key, tied))}


@dataclass(frozen=True, eq=False)
class Architecture:
    """A config class, a builder and weight rules, found by a config's `architectures` or `model_type`."""

    names: tuple[str, ...]
    """The class names and model types that select it."""
    config: type[DecoderConfig]
    build: Callable[[Any, Init], CausalLM]
    rules: Rules | Callable[[Any], Rules]
    """Names in rules have no prefix. A function of the config may stand in for the rules."""
    prefixes: tuple[Mapping[str, str], ...] = ({"": "model.", "lm_head.": ""}, {"": ""})
    """For each dialect: what it puts before a name, by the longest start of the name that it lists."""
    renames: Sequence[Rule] = ()
    """The rules by which transformers' modules differ from ours in memory too. Adapters follow them."""
    prediction: Prediction | None = None
    """Its multi-token prediction layer, if checkpoints may hold one."""

    def create(self, config: Mapping[str, Any], dtype: jax.typing.DTypeLike) -> CausalLM:
        """The abstract model that a config.json describes."""
        return self.build(self.config.read(config), Init(jnp.dtype(dtype)))

    def rules_for(self, config: DecoderConfig) -> Rules:
        return self.rules(config) if callable(self.rules) else self.rules
