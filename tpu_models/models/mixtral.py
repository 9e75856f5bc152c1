"""Mixtral."""

from dataclasses import dataclass

import jax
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
from tpu_models.models.architecture import ATTENTION, DECODER, EXPERTS, Architecture
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(DecoderConfig):
    default_theta = 1_000_000.0

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def check(self) -> None:
        super().check()
        self.require(
            self.num_experts_per_tok <= self.num_local_experts, "`num_experts_per_tok` exceeds the experts"
        )

    def reach(self, layer: int) -> Reach:
        return Sliding(self.sliding_window) if self.sliding_window else Full()


class MixtralMoe(nnx.Module):
    def __init__(self, config: MixtralConfig, init: Init) -> None:
        self.gate = Router(config, init, config.num_local_experts)
        self.experts = Experts(config, init, config.num_local_experts, config.intermediate_size)
        self.top_k = config.num_experts_per_tok

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        logits, chosen = jax.lax.top_k(self.gate(x), self.top_k)
        return self.experts(x, chosen, jax.nn.softmax(logits), live)


def build(config: MixtralConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), qkv_bias=False, out_bias=False)
        return Block(config, init, attention, MixtralMoe(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


RULES = (
    *DECODER,
    *ATTENTION,
    Rule("{L}.block_sparse_moe.gate.weight", to="{L}.mlp.gate.weight"),
    *(
        Rule(
            "{L}.block_sparse_moe.experts.{expert}." + f"{theirs}.weight",
            to="{L}.mlp.experts." + f"{ours}_proj.weight",
            layout="out in -> expert in out",
        )
        for theirs, ours in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
    ),
    Rule("{L}.mlp.gate.weight"),
    *EXPERTS,
)
MIXTRAL = Architecture(("MixtralForCausalLM", "mixtral"), MixtralConfig, build, RULES)
