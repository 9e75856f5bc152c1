"""Qwen3 with a mixture of experts."""

from dataclasses import dataclass

import jax
from flax import nnx

from tpu_models.fields import Count, Size
from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    Experts,
    Full,
    GatedMLP,
    Init,
    Reach,
    Router,
    Sliding,
)
from tpu_models.models.architecture import ATTENTION, DECODER, EXPERTS, GATED_MLP, QK_NORM, Architecture
from tpu_models.models.qwen2 import Qwen2Config
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(Qwen2Config):
    num_experts: Count = 128
    num_local_experts: Count | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def check(self) -> None:
        super().check()
        self.require(
            not 0 < self.experts < self.num_experts_per_tok, "`num_experts_per_tok` exceeds the experts"
        )

    @property
    def experts(self) -> int:
        """transformers 5 writes the count under another name than Qwen does."""
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    def is_sparse(self, layer: int) -> bool:
        return (
            self.experts > 0
            and layer not in self.mlp_only_layers
            and (layer + 1) % self.decoder_sparse_step == 0
        )

    def reach(self, layer: int) -> Reach:
        return Sliding(self.window) if self.window else Full()


class Qwen3Moe(nnx.Module):
    def __init__(self, config: Qwen3MoeConfig, init: Init) -> None:
        self.gate = Router(config, init, config.experts)
        self.experts = Experts(config, init, config.experts, config.moe_intermediate_size)
        self.top_k = config.num_experts_per_tok
        self.normalize = config.norm_topk_prob

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        weights, chosen = jax.lax.top_k(jax.nn.softmax(self.gate(x)), self.top_k)
        if self.normalize:
            weights /= weights.sum(-1, keepdims=True)
        return self.experts(x, chosen, weights, live)


def build(config: Qwen3MoeConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), qk_norm=True)
        mlp = Qwen3Moe(config, init) if config.is_sparse(index) else GatedMLP(config, init)
        return Block(config, init, attention, mlp)

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


RULES = (*DECODER, *ATTENTION, *QK_NORM, *GATED_MLP, *EXPERTS, Rule("{L}.mlp.gate.weight"))
QWEN3_MOE = Architecture(("Qwen3MoeForCausalLM", "qwen3_moe"), Qwen3MoeConfig, build, RULES)
