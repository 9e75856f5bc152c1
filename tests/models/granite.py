"""Granite, dense or with experts, as a user writes it: from the manual, with exported names alone."""

from dataclasses import dataclass

import jax
from flax import nnx

import tpu_models as tm
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, Experts, GatedMLP, Router
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(DecoderConfig):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    num_local_experts: int = 0
    num_experts_per_tok: int = 2


class Mixture(nnx.Module):
    def __init__(self, config, init):
        self.router = Router(config, init, config.num_local_experts)
        self.experts = Experts(config, init, config.num_local_experts, config.intermediate_size)
        self.top_k = config.num_experts_per_tok

    def __call__(self, x, live=None):
        logits, chosen = jax.lax.top_k(self.router(x), self.top_k)
        return self.experts(x, chosen, jax.nn.softmax(logits), live)


class GraniteBlock(Block):
    def __init__(self, config, init):
        mlp = Mixture(config, init) if config.num_local_experts else GatedMLP(config, init)
        super().__init__(config, init, Attention(config, init, scale=config.attention_multiplier), mlp)
        self.gain = config.residual_multiplier

    def __call__(self, x, pass_):
        x = x + self.gain * self.self_attn(self.input_layernorm(x), pass_)
        return x + self.gain * self.mlp(self.post_attention_layernorm(x), pass_.live)


class Granite(CausalLM):
    def logits(self, x):
        return super().logits(x) / self.config.logits_scaling


def build(config, init):
    blocks = [GraniteBlock(config, init) for _ in range(config.num_hidden_layers)]
    return Granite(config, init, blocks, embed_scale=config.embedding_multiplier)


RULES = [
    Rule("{name:embed_tokens|norm|lm_head}.weight"),
    Rule("{L}.{name:input|post_attention}_layernorm.weight"),
    Rule("{L}.self_attn.{p:q|k|v|o}_proj.weight"),
    Rule("{L}.mlp.{p:gate|up|down}_proj.weight"),
    Rule("{L}.block_sparse_moe.router.layer.weight", to="{L}.mlp.router.weight"),
    Rule(
        "{L}.block_sparse_moe.input_linear.weight",
        to="{L}.mlp.experts.{part:gate|up}_proj.weight",
        layout="expert (part out) in -> expert in out",
    ),
    Rule(
        "{L}.block_sparse_moe.output_linear.weight",
        to="{L}.mlp.experts.down_proj.weight",
        layout="expert out in -> expert in out",
    ),
]
GRANITE = tm.Architecture(("GraniteForCausalLM", "GraniteMoeForCausalLM"), GraniteConfig, build, RULES)
