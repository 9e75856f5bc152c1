"""Mistral, Ministral and Ministral 3, alone or as the language model of a Mistral 3 checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp

from tpu_models.fields import Positive, Size, read
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, Full, GatedMLP, Init, Reach, Sliding
from tpu_models.layers.rope import LongRope, rope_settings
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, NESTED, Architecture, text_values
from weight_mapping import Ignore

_MINISTRAL3 = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL3 |= {"pad_token_id": 11}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_YARN |= {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}


@dataclass(frozen=True, kw_only=True)
class Growth:
    """Of Ministral 3's queries with their position. These are among its RoPE settings."""

    llama_4_scaling_beta: float
    original_max_position_embeddings: Positive


@dataclass(frozen=True, kw_only=True)
class MistralConfig(DecoderConfig):
    model_type: Literal["mistral", "ministral", "ministral3"] = "mistral"
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    growth: Growth | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        values = {**text_values(values, tied=True), "growth": None}
        if values.get("model_type") != "ministral3":
            return super().read(values)
        rope = rope_settings(values) or _YARN
        config = super().read({**_MINISTRAL3, **values, "rope_scaling": rope, "layer_types": None})
        cls.require(not isinstance(config.rope, LongRope), "Ministral 3 takes no `longrope`")
        return replace(config, growth=read(Growth, rope))

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")

    def reach(self, layer: int) -> Reach:
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return Sliding(self.sliding_window) if slides and self.sliding_window else Full()


class MistralAttention(Attention):
    def __init__(self, config: MistralConfig, init: Init, index: int) -> None:
        super().__init__(config, init, reach=config.reach(index), qkv_bias=False, out_bias=False)
        self.growth = config.growth

    def position(self, q: jax.Array, k: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, k = super().position(q, k, positions)
        if self.growth is None:
            return q, k
        spans = positions // self.growth.original_max_position_embeddings
        gain = 1 + self.growth.llama_4_scaling_beta * jnp.log1p(spans)
        return (q * gain[..., None, None]).astype(q.dtype), k


def build(config: MistralConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        return Block(config, init, MistralAttention(config, init, index), GatedMLP(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


RULES = (*DECODER, *ATTENTION, *GATED_MLP)
NAMES = ("MistralForCausalLM", "MinistralForCausalLM", "Ministral3ForCausalLM")
MISTRAL = Architecture((*NAMES, "mistral", "ministral", "ministral3"), MistralConfig, build, RULES)
TOWER = Ignore(r"(model\.)?(vision_tower|multi_modal_projector)\..*", why="only the language model runs")
MISTRAL3 = Architecture(
    ("Mistral3ForConditionalGeneration", "mistral3"), MistralConfig, build, (*RULES, TOWER), NESTED
)
