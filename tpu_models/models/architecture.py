"""What the zoo knows about one kind of model, and the weight rules that most kinds share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.params import Init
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
EXPERTS: Rules = (
    Rule(
        "{L}.mlp.experts.{expert}.{p:gate|up|down}_proj.weight",
        to="{L}.mlp.experts.{p}_proj.weight",
        layout="out in -> expert in out",
    ),
    # transformers 5 holds the experts fused, and writes them so when asked for its own format.
    Rule(
        "{L}.mlp.experts.gate_up_proj",
        to="{L}.mlp.experts.{part:gate|up}_proj.weight",
        layout="expert (part out) in -> expert in out",
    ),
    Rule(
        "{L}.mlp.experts.down_proj",
        to="{L}.mlp.experts.down_proj.weight",
        layout="expert out in -> expert in out",
    ),
)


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

    def create(self, config: Mapping[str, Any], dtype: jax.typing.DTypeLike) -> CausalLM:
        """The abstract model that a config.json describes."""
        return self.build(self.config.read(config), Init(jnp.dtype(dtype)))

    def rules_for(self, config: DecoderConfig) -> Rules:
        return self.rules(config) if callable(self.rules) else self.rules
