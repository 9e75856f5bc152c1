"""Qwen3-Next: layers of the gated delta rule, with gated attention in every fourth."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from tpu_models.fields import Count, Size
from tpu_models.kernels.recurrent.delta import DeltaInputs
from tpu_models.layers import Attention, Block, CausalLM, GatedMLP, Init, Linear, OffsetRMSNorm, Pass
from tpu_models.layers.delta import DeltaConfig, GatedDeltaNet
from tpu_models.layers.linear import project
from tpu_models.models.architecture import ATTENTION, DECODER, EXPERTS, GATED_MLP, QK_NORM, Architecture
from tpu_models.models.mtp import Prediction
from tpu_models.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from weight_mapping import Ignore, Rule


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(DeltaConfig, Qwen3MoeConfig):
    default_partial_rotary_factor = 0.25

    head_dim: Size = 256
    num_key_value_heads: Size | None = 2
    max_position_embeddings: Size = 32768
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()  # type: ignore[assignment]
    full_attention_interval: Size = 4
    attn_output_gate: Literal[True] = True
    use_sliding_window: Literal[False] = False
    num_experts: Count = 512
    num_experts_per_tok: Size = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


class GatedAttention(Attention):
    """`q_proj` gives each head its query, and then a gate for its result."""

    def __init__(self, config: Qwen3NextConfig, init: Init, **options: Any) -> None:
        super().__init__(config, init, qk_norm=True, norm=OffsetRMSNorm, **options)
        both = ("heads", 2 * config.num_attention_heads * config.head_size)
        self.q_proj = Linear(init, ("embed", config.hidden_size), both, bias=config.attention_bias)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        both, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        both = self.by_head(both)
        q = self.by_head(both[..., ::2, :].reshape(*x.shape[:-1], -1), self.q_norm)
        q, k = self.position(q, self.by_head(k, self.k_norm), pass_.positions)
        heads = pass_.attend(q, k, self.by_head(v), spec=self.cache, scale=self.scale)
        return self.o_proj((heads * jax.nn.sigmoid(both[..., 1::2, :])).reshape(*x.shape[:-1], -1))


class PackedDeltaNet(GatedDeltaNet):
    """Two projections, whose outputs are ordered by key head."""

    def add_projections(self, init: Init, width: int) -> None:
        spec = self.cache
        self.in_proj_qkvz = Linear(
            init, ("embed", width), ("heads", spec.heads * (spec.channels + spec.width))
        )
        self.in_proj_ba = Linear(init, ("embed", width), ("heads", 2 * spec.heads * spec.group))

    def project(self, x: jax.Array) -> tuple[DeltaInputs, jax.Array]:
        by_head = (*x.shape[:-1], self.cache.heads, -1)
        wide, narrow = (y.reshape(by_head) for y in project(x, self.in_proj_qkvz, self.in_proj_ba))
        channels, gate = jnp.split(wide, [self.cache.channels], axis=-1)
        strength, step = jnp.split(narrow, 2, axis=-1)
        return DeltaInputs(channels, step, strength), gate


class SharedExpertMoe(Qwen3Moe):
    """Every token also goes through one more expert, which has a gate of its own."""

    def __init__(self, config: Qwen3NextConfig, init: Init) -> None:
        super().__init__(config, init)
        self.shared_expert = GatedMLP(config, init, config.shared_expert_intermediate_size)
        self.shared_expert_gate = Linear(init, ("embed", config.hidden_size), (None, 1))

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return super().__call__(x, live) + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


def block(config: Qwen3NextConfig, init: Init, index: int, mixer: Attention | GatedDeltaNet) -> Block:
    mlp = SharedExpertMoe(config, init) if config.is_sparse(index) else GatedMLP(config, init)
    name = "self_attn" if isinstance(mixer, Attention) else "linear_attn"
    return Block(config, init, mixer, mlp, norm=OffsetRMSNorm, mixer_name=name)


def blocks(config: Any, init: Init, attention: Callable[..., Any], delta: Callable[..., Any]) -> list[Block]:
    return [
        block(config, init, index, (attention if config.attends(index) else delta)(config, init))
        for index in range(config.num_hidden_layers)
    ]


def build(config: Qwen3NextConfig, init: Init) -> CausalLM:
    return CausalLM(config, init, blocks(config, init, GatedAttention, PackedDeltaNet), norm=OffsetRMSNorm)


_OUTER = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


def prediction(attention: Callable[..., Any]) -> Prediction:
    """The tensors under `mtp`, whose block always attends."""

    def rename(config: Qwen3NextConfig, name: str) -> str | None:
        found = re.fullmatch(r"(?:model\.)?mtp\.(?!layers\.[1-9])(\w+)(\..*)", name)
        return _OUTER.get(found[1], found[1]) + found[2] if found else None

    return Prediction(
        lambda config, init: block(config, init, 0, attention(config, init)), rename, OffsetRMSNorm
    )


RULES = (
    *(*DECODER, *ATTENTION, *QK_NORM, *GATED_MLP, *EXPERTS),
    Rule("{L}.linear_attn.in_proj_{p:qkvz|ba|qkv|z|b|a}.weight"),
    Rule("{L}.linear_attn.{module:conv1d|norm|out_proj}.weight"),
    Rule("{L}.linear_attn.{name:A_log|dt_bias}"),
    Rule("{L}.mlp.{module:gate|shared_expert_gate}.weight"),
    Rule("{L}.mlp.shared_expert.{p:gate|up|down}_proj.weight"),
    Ignore(r"(model\.)?mtp\..*", why="the multi-token prediction layer"),
)
QWEN3_NEXT = Architecture(
    ("Qwen3NextForCausalLM", "qwen3_next"),
    Qwen3NextConfig,
    build,
    RULES,
    prediction=prediction(GatedAttention),
)
