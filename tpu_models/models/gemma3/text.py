"""Gemma 3: windows with their own RoPE, a norm on both sides of each layer, and SigLIP's tower."""

from dataclasses import replace
from typing import Any

import jax

from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    DecoderConfig,
    GatedMLP,
    Init,
    OffsetRMSNorm,
    Pass,
)
from tpu_models.layers.norm import Norm
from tpu_models.models.architecture import (
    ATTENTION,
    DECODER,
    GATED_MLP,
    NESTED,
    QK_NORM,
    Architecture,
    Rules,
)
from tpu_models.models.gemma3.config import Gemma3Config
from tpu_models.models.gemma3.vision import Gemma3
from tpu_models.models.siglip import siglip_rules
from weight_mapping import Ignore, Rule


class SandwichBlock(Block):
    """Each of its two layers has a norm after it as well as before."""

    def __init__(self, config: DecoderConfig, init: Init, attention: Any, mlp: Any, norm: Norm) -> None:
        super().__init__(config, init, attention, mlp, norm=norm)
        self.pre_feedforward_layernorm = norm(init, config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = norm(init, config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        with jax.named_scope("self_attn"):
            x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), pass_))
        with jax.named_scope("mlp"):
            return x + self.post_feedforward_layernorm(self.feed_forward(x, pass_.live))

    def feed_forward(self, x: jax.Array, live: jax.Array | None) -> jax.Array:
        return self.mlp(self.pre_feedforward_layernorm(x), live)


def build(config: Gemma3Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(
            config,
            init,
            reach=config.reach(index),
            rope=config.rope_of(index),
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm=True,
            norm=OffsetRMSNorm,
            two_way=config.vision is not None,
        )
        return SandwichBlock(config, init, attention, GatedMLP(config, init), OffsetRMSNorm)

    return (CausalLM if config.vision is None else Gemma3)(
        config,
        init,
        [block(index) for index in range(config.num_hidden_layers)],
        norm=OffsetRMSNorm,
        embed_scale=config.hidden_size**0.5,
        softcap=config.final_logit_softcapping,
    )


TEXT: Rules = (
    *DECODER,
    *ATTENTION,
    *QK_NORM,
    *GATED_MLP,
    Rule("{L}.{p:pre|post}_feedforward_layernorm.weight"),
)


def rules(config: Gemma3Config) -> Rules:
    if config.vision is None:
        return (
            *TEXT,
            Ignore(r".*\b(vision_tower|multi_modal_projector)\..*", why="the config has no `vision_config`"),
        )
    tower = siglip_rules(config.vision, "vision_tower")
    deeper = siglip_rules(config.vision, "vision_tower.vision_model")  # As published.
    return (
        *TEXT,
        *(replace(theirs, to=ours.name) for theirs, ours in zip(deeper, tower, strict=True)),
        *tower,
        Rule("multi_modal_projector.mm_soft_emb_norm.weight"),
        Rule(
            "multi_modal_projector.mm_input_projection_weight",
            to="multi_modal_projector.mm_input_projection.weight",
            layout="in out -> out in",
        ),
    )


GEMMA3_TEXT = Architecture(("Gemma3ForCausalLM", "gemma3_text"), Gemma3Config, build, rules)
GEMMA3 = Architecture(
    ("Gemma3ForConditionalGeneration", "gemma3"),
    Gemma3Config,
    build,
    rules,
    tuple(
        {**text, **dict.fromkeys(("vision_tower.", "multi_modal_projector."), tower)}
        for text, tower in zip(NESTED, ("model.", ""), strict=True)
    ),
)
