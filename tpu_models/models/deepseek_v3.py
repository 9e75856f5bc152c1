"""DeepSeek V3 and R1."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.fields import Count, Size
from tpu_models.layers import Block, CausalLM, DecoderConfig, Experts, Frozen, GatedMLP, Init, Router, Spec
from tpu_models.layers.mla import LatentAttention, LatentConfig
from tpu_models.models.architecture import DECODER, EXPERTS, GATED_MLP, Architecture, Rules
from tpu_models.models.mtp import Prediction
from weight_mapping import Ignore, Rule


@dataclass(frozen=True, kw_only=True)
class RoutingConfig(DecoderConfig):
    n_routed_experts: Size = 256
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    first_k_dense_replace: Count = 3
    num_nextn_predict_layers: Count = 1
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def check(self) -> None:
        super().check()
        per_group, rest = divmod(self.n_routed_experts, self.n_group)
        self.require(not rest and per_group >= 2, "`n_group` must split the experts evenly, two or more each")
        self.require(self.topk_group <= self.n_group, "`topk_group` exceeds `n_group`")
        self.require(
            self.num_experts_per_tok <= self.topk_group * per_group,
            "`num_experts_per_tok` exceeds the experts in `topk_group` groups",
        )


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(RoutingConfig, LatentConfig):
    max_position_embeddings: Size = 4096


class BiasedRouter(Router):
    def __init__(self, config: RoutingConfig, init: Init) -> None:
        super().__init__(config, init, config.n_routed_experts)
        spec = Spec((None,), "zeros", exact=True)
        self.e_score_correction_bias = init((config.n_routed_experts,), spec, Frozen)


class DeepseekMoe(nnx.Module):
    """A bias steers which experts are chosen, from the best few groups, but not how much each counts."""

    def __init__(self, config: RoutingConfig, init: Init) -> None:
        width = config.moe_intermediate_size
        shared = config.n_shared_experts
        self.gate = BiasedRouter(config, init)
        self.experts = Experts(config, init, config.n_routed_experts, width)
        self.shared_experts = GatedMLP(config, init, width * shared) if shared else None
        self.config = config

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        config = self.config
        scores = jax.nn.sigmoid(self.gate(x))
        groups = (scores + self.gate.e_score_correction_bias[...]).reshape(*x.shape[:-1], config.n_group, -1)
        _, best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(-1), config.topk_group)
        allowed = (best[..., None] == jnp.arange(config.n_group)).any(-2)
        candidates = jnp.where(allowed[..., None], groups, -jnp.inf).reshape(scores.shape)
        _, chosen = jax.lax.top_k(candidates, config.num_experts_per_tok)
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.norm_topk_prob:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        routed = self.experts(x, chosen, weights * config.routed_scaling_factor, live)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


def build(config: DeepseekV3Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        mlp = GatedMLP(config, init) if index < config.first_k_dense_replace else DeepseekMoe(config, init)
        return Block(config, init, LatentAttention(config, init), mlp)

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


def routing_rules(config: RoutingConfig) -> Rules:
    extra = range(
        config.num_hidden_layers, config.num_hidden_layers + min(config.num_nextn_predict_layers, 64)
    )
    return (
        *GATED_MLP,
        *EXPERTS,
        Rule("{L}.mlp.gate.{kind:weight|e_score_correction_bias}"),
        Rule("{L}.mlp.shared_experts.{p:gate|up|down}_proj.weight"),
        *([] if config.n_shared_experts else [Ignore(r".*\.shared_experts\..*", why="the config has none")]),
        *(
            Ignore(rf"(model\.|language_model\.)*layers\.{n}\..*", why="the multi-token prediction layer")
            for n in extra
        ),
    )


def rules(config: DeepseekV3Config) -> Rules:
    return (
        *DECODER,
        Rule(
            "{L}.self_attn.{p:q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj}.{kind:weight|bias}"
        ),
        Rule("{L}.self_attn.{p:q|kv}_a_layernorm.weight"),
        *routing_rules(config),
    )


def prediction(attention: Callable[[Any, Init], Any]) -> Prediction:
    """The layer after the model's last. The embedding and the head that it stores repeat the model's."""

    def block(config: RoutingConfig, init: Init) -> Block:
        return Block(config, init, attention(config, init), DeepseekMoe(config, init))

    def rename(config: RoutingConfig, name: str) -> str | None:
        found = re.fullmatch(rf"(?:model\.|language_model\.)*layers\.{config.num_hidden_layers}\.(.*)", name)
        if not found or found[1].startswith(("embed_tokens.", "shared_head.head.")):
            return None
        outside = found[1].startswith(("enorm.", "hnorm.", "eh_proj.", "shared_head."))
        return found[1].removeprefix("shared_head.") if outside else f"layers.0.{found[1]}"

    return Prediction(block, rename)


DEEPSEEK_V3 = Architecture(
    ("DeepseekV3ForCausalLM", "deepseek_v3"),
    DeepseekV3Config,
    build,
    rules,
    prediction=prediction(LatentAttention),
)
