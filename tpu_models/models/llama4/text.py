"""Llama 4: Scout, Maverick, and the dense form that Llama Guard 4 has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.fields import Count, Positive, Size, section
from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    Chunked,
    DecoderConfig,
    Experts,
    Full,
    GatedMLP,
    Init,
    Reach,
    Router,
)
from tpu_models.layers.norm import unit_rms
from tpu_models.models.architecture import ATTENTION, DECODER, Architecture, Rules
from tpu_models.models.llama4.config import TowerConfig
from tpu_models.models.llama4.vision import TOWER_RULES, Llama4WithVision, Tower
from weight_mapping import Ignore, Rule


@dataclass(frozen=True, kw_only=True)
class Llama4Config(DecoderConfig):
    default_theta = 500_000.0

    head_dim: Size = 128
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    intermediate_size_mlp: Size = 16384
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: Count = 1
    no_rope_layers: tuple[bool, ...] = ()
    """Despite the name, true where a layer does use RoPE."""
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] = ()
    use_qk_norm: bool = True
    attn_temperature_tuning: bool = True
    floor_scale: Positive = 8192
    attn_scale: float = 0.1
    vision: TowerConfig | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        config = super().read(section(values, "text_config") or values)
        tower = section(values, "vision_config")
        if tower is None or values.get("architectures") == ["Llama4ForCausalLM"]:
            return config
        return replace(config, vision=TowerConfig.read(tower, values))

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types", "no_rope_layers")
        if any(map(self.is_sparse, range(self.num_hidden_layers))):
            self.require(
                0 < self.num_experts_per_tok <= self.num_local_experts,
                "`num_experts_per_tok` must be from 1 to `num_local_experts`",
            )

    def is_sparse(self, layer: int) -> bool:
        if self.moe_layers is not None:
            return layer in self.moe_layers
        return self.interleave_moe_layer_step > 0 and (layer + 1) % self.interleave_moe_layer_step == 0

    def uses_rope(self, layer: int) -> bool:
        return (
            self.no_rope_layers[layer]
            if self.no_rope_layers
            else (layer + 1) % self.no_rope_layer_interval > 0
        )

    def reach(self, layer: int) -> Reach:
        chunked = (
            self.layer_types[layer] == "chunked_attention" if self.layer_types else self.uses_rope(layer)
        )
        return Chunked(self.attention_chunk_size) if chunked and self.attention_chunk_size else Full()


class Llama4Attention(Attention):
    """Most layers rotate adjacent pairs. The others have no positions, and sharpen far into the context."""

    def __init__(self, config: Llama4Config, init: Init, index: int) -> None:
        super().__init__(config, init, reach=config.reach(index))
        self.config = config
        self.uses_rope = config.uses_rope(index)

    def position(self, q: jax.Array, k: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config
        if self.uses_rope:
            q, k = (self.rope(x, positions, adjacent=True) for x in (q, k))
            if config.use_qk_norm:
                q, k = (unit_rms(x, config.rms_norm_eps).astype(x.dtype) for x in (q, k))
        elif config.attn_temperature_tuning:
            gain = 1 + config.attn_scale * jnp.log1p((positions + 1.0) // config.floor_scale)
            q = (q * gain[..., None, None]).astype(q.dtype)
        return q, k


class InputScaledExperts(Experts):
    def weighted(self, rows: jax.Array, sizes: jax.Array, weights: jax.Array) -> jax.Array:
        return self.compute((rows * weights).astype(rows.dtype), sizes)


class Llama4Moe(nnx.Module):
    def __init__(self, config: Llama4Config, init: Init) -> None:
        self.router = Router(config, init, config.num_local_experts)
        self.experts = InputScaledExperts(config, init, config.num_local_experts, config.intermediate_size)
        self.shared_expert = GatedMLP(config, init)
        self.top_k = config.num_experts_per_tok

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        logits, chosen = jax.lax.top_k(self.router(x), self.top_k)
        return self.shared_expert(x) + self.experts(x, chosen, jax.nn.sigmoid(logits), live)


def build(config: Llama4Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        sparse = config.is_sparse(index)
        mlp = Llama4Moe(config, init) if sparse else GatedMLP(config, init, config.intermediate_size_mlp)
        return Block(config, init, Llama4Attention(config, init, index), mlp, mlp_name="feed_forward")

    layers = [block(index) for index in range(config.num_hidden_layers)]
    if config.vision is None:
        return CausalLM(config, init, layers)
    return Llama4WithVision(config, init, layers, Tower(config.vision, init))


RULES: Rules = (
    *DECODER,
    *ATTENTION,
    Rule("{L}.feed_forward.{p:gate|up|down}_proj.weight"),
    Rule("{L}.feed_forward.shared_expert.{p:gate|up|down}_proj.weight"),
    Rule("{L}.feed_forward.router.weight"),
    Rule(
        "{L}.feed_forward.experts.gate_up_proj",
        to="{L}.feed_forward.experts.{part:gate|up}_proj.weight",
        layout="expert in (part out) -> expert in out",
    ),
    Rule("{L}.feed_forward.experts.down_proj", to="{L}.feed_forward.experts.down_proj.weight"),
    # The FP8 checkpoints store each expert apart.
    Rule(
        "{L}.feed_forward.experts.{expert}.{p:gate|up|down}_proj.weight",
        to="{L}.feed_forward.experts.{p}_proj.weight",
        layout="out in -> expert in out",
    ),
)
_UNSEEN = (Ignore(r"(vision_model|multi_modal_projector)\..*", why="the config describes no vision tower"),)
LLAMA4 = Architecture(
    ("Llama4ForConditionalGeneration", "Llama4ForCausalLM", "llama4", "llama4_text"),
    Llama4Config,
    build,
    lambda config: (*RULES, *(TOWER_RULES if config.vision else _UNSEEN)),
    prefixes=tuple(
        {"": f"{outer}model.", "lm_head.": outer, "vision_model.": "", "multi_modal_projector.": ""}
        for outer in ("", "language_model.")
    ),
)
