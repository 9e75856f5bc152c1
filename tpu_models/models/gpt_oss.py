"""GPT-OSS."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.fields import Positive, Size
from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    DecoderConfig,
    Experts,
    Full,
    Init,
    Reach,
    Router,
    Sliding,
)
from tpu_models.models.architecture import ATTENTION, DECODER, Architecture
from weight_mapping import Rule

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(DecoderConfig):
    default_theta = 150_000.0

    head_dim: Size = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Size = 128
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        return super().read({**values, "rope_parameters": values.get("rope_parameters") or _YARN})

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")
        self.require(
            self.num_experts_per_tok <= self.num_local_experts, "`num_experts_per_tok` exceeds the experts"
        )

    def reach(self, layer: int) -> Reach:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        return Sliding(self.sliding_window) if slides else Full()


class ClampedExperts(Experts):
    is_transposed = True
    """As transformers marks them, which decides how PEFT lays out their adapters."""

    def __init__(self, config: GptOssConfig, init: Init) -> None:
        super().__init__(config, init, config.num_local_experts, config.intermediate_size, bias=True)
        self.limit = config.swiglu_limit
        self.alpha = config.swiglu_alpha

    def activate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


class GptOssMoe(nnx.Module):
    def __init__(self, config: GptOssConfig, init: Init) -> None:
        self.router = Router(config, init, config.num_local_experts, bias=True)
        self.experts = ClampedExperts(config, init)
        self.top_k = config.num_experts_per_tok

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        logits, chosen = jax.lax.top_k(self.router(x), self.top_k)
        return self.experts(x, chosen, jax.nn.softmax(logits), live)


def build(config: GptOssConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), sinks=True)
        return Block(config, init, attention, GptOssMoe(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


RULES = (
    *DECODER,
    *ATTENTION,
    Rule("{L}.self_attn.sinks"),
    Rule("{L}.mlp.router.{kind:weight|bias}"),
    Rule(
        "{L}.mlp.experts.gate_up_proj",
        to="{L}.mlp.experts.{part:gate|up}_proj.weight",
        layout="expert in (out part) -> expert in out",
    ),
    Rule(
        "{L}.mlp.experts.gate_up_proj_bias",
        to="{L}.mlp.experts.{part:gate|up}_proj.bias",
        layout="expert (out part) -> expert out",
    ),
    Rule("{L}.mlp.experts.down_proj", to="{L}.mlp.experts.down_proj.weight"),
    Rule("{L}.mlp.experts.down_proj_bias", to="{L}.mlp.experts.down_proj.bias"),
)
GPT_OSS = Architecture(("GptOssForCausalLM", "gpt_oss"), GptOssConfig, build, RULES)
