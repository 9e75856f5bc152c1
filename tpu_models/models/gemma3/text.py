"""Gemma 3: windows with their own RoPE, a norm on both sides of each layer, and SigLIP's tower."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
from einops import reduce
from flax import nnx

from tpu_models.fields import Count, Positive, Size, read, section
from tpu_models.layers import (
    Attention,
    Block,
    CausalLM,
    DecoderConfig,
    Full,
    GatedMLP,
    Init,
    Linear,
    OffsetRMSNorm,
    Pass,
    Reach,
    Rope,
    Sliding,
    read_rope,
)
from tpu_models.layers.norm import Norm
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.tower import VisionLM, as_array, place
from tpu_models.models.architecture import (
    ATTENTION,
    DECODER,
    GATED_MLP,
    NESTED,
    QK_NORM,
    Architecture,
    Rules,
    text_values,
)
from tpu_models.models.siglip import SiglipConfig, SiglipTower, siglip_rules
from weight_mapping import Ignore, Rule
from weight_mapping.errors import InputError


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(DecoderConfig):
    """What Gemma 3 and 4 share. `rope` is that of the full layers."""

    default_theta = 1_000_000.0

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    final_logit_softcapping: Positive | None = None
    sliding_rope: Any = None

    @classmethod
    def read_with_ropes(
        cls, text: Mapping[str, Any], full: Mapping[str, Any], sliding: Mapping[str, Any]
    ) -> Self:
        activation = text.get("hidden_activation") or "gelu_pytorch_tanh"
        config = super().read(
            {**text, "hidden_act": activation, "rope_scaling": full, "rope_parameters": None}
        )
        rope = read_rope({"rope_scaling": sliding}, 10_000.0, config.max_position_embeddings)
        rope.check(config.head_size)
        config.require_each_layer("layer_types")
        return replace(config, sliding_rope=rope)

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return (layer + 1) % self.sliding_window_pattern != 0

    def reach(self, layer: int) -> Reach:
        return Sliding(self.sliding_window) if self.slides(layer) else Full()

    def rope_of(self, layer: int) -> Rope:
        return self.sliding_rope if self.slides(layer) else self.rope


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    mm_tokens_per_image: Size = 256
    image_token_index: Count = 262144
    boi_token_index: Count = 255999
    eoi_token_index: Count = 256000


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(GemmaConfig):
    """`attn_logit_softcapping` has no effect, as in transformers."""

    vocab_size: Size = 262208
    num_hidden_layers: Annotated[int, 1, 1024] = 26
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: Literal[False] = False
    vision: Any = None
    images: Any = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = {**text_values(values, tied=True), "vision": None, "images": None}
        ropes = section(text, "rope_parameters") or {}
        cls.require(
            ropes.keys() <= {"full_attention", "sliding_attention"}, "`rope_parameters` goes by layer type"
        )
        full = {**(section(ropes, "full_attention") or {}), **(section(text, "rope_scaling") or {})}
        sliding = {
            "rope_theta": text.get("rope_local_base_freq"),
            **(section(ropes, "sliding_attention") or {}),
        }
        config = cls.read_with_ropes(text, full, sliding)
        if "text_config" in values:  # transformers caps the logits of the model without a tower alone.
            config = replace(config, final_logit_softcapping=None)
        if (tower := section(values, "vision_config")) is None:
            return config
        vision = read(SiglipConfig, tower)
        images = read(ImageTokens, values)
        side = math.isqrt(images.mm_tokens_per_image)
        fits = side**2 == images.mm_tokens_per_image and vision.side % side == 0
        cls.require(fits, "`mm_tokens_per_image` must be a square whose side divides a tile's patches")
        return replace(config, vision=vision, images=images)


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


class Projector(nnx.Module):
    def __init__(self, config: Gemma3Config, init: Init) -> None:
        width = config.vision.hidden_size
        self.mm_soft_emb_norm = OffsetRMSNorm(init, width, config.vision.layer_norm_eps)
        self.mm_input_projection = Linear(init, (None, width), ("embed", config.hidden_size))
        self.mm_input_projection.adaptable = False  # transformers holds a bare matrix.
        self.side = math.isqrt(config.images.mm_tokens_per_image)

    def __call__(self, x_BPD: jax.Array) -> jax.Array:
        step = math.isqrt(x_BPD.shape[1]) // self.side
        pattern = "b (y i x j) d -> (b y x) d"
        pooled = reduce(x_BPD.astype(jnp.float32), pattern, "mean", y=self.side, i=step, j=step)
        return self.mm_input_projection(self.mm_soft_emb_norm(pooled.astype(x_BPD.dtype)))


class Gemma3(VisionLM):
    config: Gemma3Config
    towers = ("vision_tower", "multi_modal_projector")

    def __init__(self, config: Gemma3Config, init: Init, layers: Sequence[Block], **options: Any) -> None:
        super().__init__(config, init, layers, **options)
        self.vision_tower = SiglipTower(config.vision, init)
        self.multi_modal_projector = Projector(config, init)

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        token_type_ids: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        x, pass_ = super().prepare(input_ids, attention_mask, **others)
        if pixel_values is None:
            return x, pass_
        size = self.config.vision.image_size
        rows = self.encode(self._pixels("pixel_values", pixel_values, 3, size, size), remat=pass_.remat)
        chosen = as_array(input_ids) == self.config.images.image_token_index
        join_images(pass_, chosen, token_type_ids)
        return place(x, chosen, rows, "image"), pass_

    def encode(self, *inputs: jax.Array, remat: bool = False) -> jax.Array:
        return self.multi_modal_projector(self.vision_tower(inputs[0].astype(self.embed_tokens.dtype), remat))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.gemma3.processor import SquareProcessor  # Brings in Pillow.

        return SquareProcessor(self.config.vision.image_size, self.config.images, folder)


def join_images(pass_: DensePass, chosen: jax.Array, types: Any) -> None:
    """The tokens of type 1 see each other both ways, or with no `types` the chosen ones."""
    if types is not None and (shape := as_array(types).shape) != chosen.shape:
        raise InputError(f"The token types are {list(shape)}, and the tokens {list(chosen.shape)}.")
    pass_.join(chosen if types is None else as_array(types) == 1)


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
