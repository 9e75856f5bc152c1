"""Gemma 4: dense, with per-layer embeddings and shared keys, or with experts beside each MLP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    Embedding,
    Experts,
    Frozen,
    GatedMLP,
    Init,
    Linear,
    Pass,
    RMSNorm,
    Router,
    Spec,
)
from tpu_models.layers.arrays import as_array
from tpu_models.layers.linear import project
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.norm import unit_rms
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.blocks import Holder
from tpu_models.layers.vision.tower import VisionLM, place
from tpu_models.models.architecture import NESTED, Architecture, Rules, expert_rules
from tpu_models.models.gemma3.text import TEXT, SandwichBlock
from tpu_models.models.gemma3.vision import join_images
from tpu_models.models.gemma4 import vision
from tpu_models.models.gemma4.config import Gemma4Config
from weight_mapping import Ignore, Rule
from weight_mapping.errors import InputError

_INPUT = "per-layer input"


class Gemma4Attention(Attention):
    """Values are normalized too. With no `v_proj` they start as the keys do, and differ by norm and RoPE."""

    def __init__(self, config: Gemma4Config, init: Init, index: int) -> None:
        slides = config.slides(index)
        super().__init__(
            config,
            init,
            reach=config.reach(index),
            rope=config.rope_of(index),
            scale=1.0,
            qk_norm=True,
            heads=config.heads[index],
            two_way=bool(slides and config.vision and config.use_bidirectional_attention),
            source=config.source(index),
        )
        if config.attention_k_eq_v and not slides:
            self.v_proj = None
        self.eps = config.rms_norm_eps

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, *others = project(x, self.q_proj, self.k_proj, *([] if self.v_proj is None else [self.v_proj]))
        values = unit_rms(self.by_head(others[-1]), self.eps).astype(x.dtype)
        return self.by_head(q, self.q_norm), self.by_head(others[0], self.k_norm), values


class ScaledRouter(nnx.Module):
    def __init__(self, config: Gemma4Config, init: Init, experts: int) -> None:
        self.proj = Router(config, init, experts)
        self.scale = init((config.hidden_size,), Spec((None,), "ones", exact=True))
        self.per_expert_scale = init((experts,), Spec((None,), "ones", exact=True))
        self.top_k = config.num_experts_per_tok
        self.eps = config.rms_norm_eps

    def choose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, and their weights."""
        logits = self.proj(unit_rms(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5)
        logits, chosen = jax.lax.top_k(logits, self.top_k)
        return chosen, jax.nn.softmax(logits) * self.per_expert_scale[...][chosen]


class Gemma4Block(SandwichBlock):
    def __init__(self, config: Gemma4Config, init: Init, index: int) -> None:
        doubled = config.use_double_wide_mlp and config.source(index) is not None
        mlp = GatedMLP(config, init, config.intermediate_size * (2 if doubled else 1))
        super().__init__(config, init, Gemma4Attention(config, init, index), mlp, RMSNorm)
        norm = (init, config.hidden_size, config.rms_norm_eps)
        self.layer_scalar = init((1,), Spec((None,), "ones"), Frozen)
        self.activation = config.hidden_act
        self.has_experts = config.enable_moe_block
        self.has_input = bool(config.hidden_size_per_layer_input)
        if self.has_experts:
            assert config.num_experts and config.moe_intermediate_size
            self.router = ScaledRouter(config, init, config.num_experts)
            self.experts = Experts(config, init, config.num_experts, config.moe_intermediate_size)
            self.post_feedforward_layernorm_1 = RMSNorm(*norm)
            self.pre_feedforward_layernorm_2 = RMSNorm(*norm)
            self.post_feedforward_layernorm_2 = RMSNorm(*norm)
        if self.has_input:
            outer = ("embed", config.hidden_size)
            inner = (None, config.hidden_size_per_layer_input)
            self.per_layer_input_gate = Linear(init, outer, inner)
            self.per_layer_projection = Linear(init, inner, outer)
            self.post_per_layer_input_norm = RMSNorm(*norm)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        x = super().__call__(x, pass_)
        if self.has_input:
            gated = ACTIVATIONS[self.activation](self.per_layer_input_gate(x)) * pass_.shared[_INPUT]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return (x * self.layer_scalar[...]).astype(x.dtype)

    def feed_forward(self, x: jax.Array, live: jax.Array | None) -> jax.Array:
        dense = super().feed_forward(x, live)
        if not self.has_experts:
            return dense
        routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router.choose(x), live)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


class Gemma4Text(CausalLM):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, init: Init, layers: Sequence[Block]) -> None:
        width = config.hidden_size
        super().__init__(config, init, layers, embed_scale=width**0.5, softcap=config.final_logit_softcapping)
        if size := config.hidden_size_per_layer_input:
            joined = len(layers) * size
            self.embed_tokens_per_layer = Embedding(
                init, config.vocab_size_per_layer_input, joined, size**0.5, config.pad_token_id
            )
            self.per_layer_model_projection = Linear(init, ("embed", width), (None, joined))
            self.per_layer_projection_norm = RMSNorm(init, size, config.rms_norm_eps)

    def prepare(self, *arguments: Any, **named: Any) -> tuple[jax.Array, DensePass]:
        if named.get("input_features") is not None:
            raise InputError("This model takes no `input_features`: audio is not supported.")
        return super().prepare(*arguments, **named)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return super().embed(self._as_text(tokens))

    def layer_inputs(self, x: jax.Array, pass_: Pass) -> dict[str, jax.Array]:
        if not self.config.hidden_size_per_layer_input:
            return {}
        if pass_.tokens is None:
            raise InputError("Per-layer embeddings need the token ids. Give them beside `inputs_embeds`.")
        shape = (*x.shape[:-1], len(self.layers), -1)
        looked_up = self.embed_tokens_per_layer(self._as_text(pass_.tokens)).reshape(shape)
        projected = self.per_layer_model_projection(x).reshape(shape) * x.shape[-1] ** -0.5
        return {_INPUT: ((self.per_layer_projection_norm(projected) + looked_up) * 2**-0.5).astype(x.dtype)}

    def _as_text(self, tokens: jax.Array) -> jax.Array:
        """The tables are read at the padding token where a tower's rows belong."""
        if (media := self.config.media) is None:
            return tokens
        filled = jnp.array([media.image_token_id, media.video_token_id, media.audio_token_id])
        return jnp.where(jnp.isin(tokens, filled), self.config.pad_token_id, tokens)


class Gemma4(Gemma4Text, VisionLM):
    towers = ("vision_tower", "embed_vision")

    def __init__(self, config: Gemma4Config, init: Init, layers: Sequence[Block]) -> None:
        super().__init__(config, init, layers)
        self.vision_tower = vision.Gemma4Tower(config.vision, init)
        axes = (None, config.vision.hidden_size), ("embed", config.hidden_size)
        self.embed_vision: Any = Holder(embedding_projection=Linear(init, *axes))

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        image_position_ids: Any = None,
        mm_token_type_ids: Any = None,
        num_soft_tokens_per_image: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        """Takes what transformers' processor gives: patches `[images, P, 3 * patch**2]` and their places."""
        x, pass_ = super().prepare(input_ids, attention_mask, **others)
        if pixel_values is None:
            return x, pass_
        patches, places = vision.checked(self.config.vision, pixel_values, image_position_ids)
        rows, real = self.vision_tower(patches, places, self.embed_tokens.dtype, pass_.remat)
        chosen = as_array(input_ids) == self.config.media.image_token_id
        if self.config.use_bidirectional_attention:
            join_images(pass_, chosen, mm_token_type_ids)
        rows = self._project(rows)[jnp.argsort(~real, stable=True)]
        return place(x, chosen, rows, "image", real.sum()), pass_

    def encode(self, *inputs: jax.Array) -> jax.Array:
        return self._project(self.vision_tower(inputs[0], inputs[1], self.embed_tokens.dtype)[0])

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.gemma4.processor import BudgetProcessor  # Brings in Pillow.

        return BudgetProcessor(self.config, folder)

    def _project(self, rows: jax.Array) -> jax.Array:
        normed = unit_rms(rows, self.config.vision.rms_norm_eps)
        return self.embed_vision.embedding_projection(normed.astype(self.embed_tokens.dtype))


def build(config: Gemma4Config, init: Init) -> CausalLM:
    blocks = [Gemma4Block(config, init, index) for index in range(config.num_hidden_layers)]
    return (Gemma4Text if config.vision is None else Gemma4)(config, init, blocks)


def rules(config: Gemma4Config) -> Rules:
    readers = "|".join(str(n) for n in range(config.num_hidden_layers) if config.source(n) is not None)
    tower = Ignore(r"model\.(vision_tower|embed_vision)\..*", why="the config has no `vision_config`")
    return (
        *TEXT,
        *expert_rules("{L}.experts")[::-1],  # Published fused.
        Rule("{L}.router.{name:proj.weight|scale|per_expert_scale}"),
        Rule("{L}.{p:pre|post}_feedforward_layernorm_{n}.weight"),
        Rule("{L}.layer_scalar"),
        Rule("{L}.{name:per_layer_input_gate|per_layer_projection|post_per_layer_input_norm}.weight"),
        Rule("{name:embed_tokens_per_layer|per_layer_model_projection|per_layer_projection_norm}.weight"),
        Ignore(
            rf"(model\.)?(language_model\.)?layers\.({readers})\.self_attn\.[kv]_(proj|norm)\..*",
            why="the layer reads an earlier one's keys and values",
        ),
        Ignore(r"model\.(audio_tower|embed_audio)\..*", why="audio is not supported"),
        *(vision.RULES if config.vision else [tower]),
    )


GEMMA4_TEXT = Architecture(("Gemma4ForCausalLM", "gemma4_text"), Gemma4Config, build, rules)
GEMMA4 = Architecture(
    ("Gemma4ForConditionalGeneration", "gemma4"),
    Gemma4Config,
    build,
    rules,
    ({**NESTED[0], "vision_tower.": "model.", "embed_vision.": "model."},),
)
