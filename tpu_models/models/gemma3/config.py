"""Gemma 3's settings, and those that Gemma 4 shares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from tpu_models.fields import Count, Positive, Size, read, section
from tpu_models.layers import (
    DecoderConfig,
    Full,
    Reach,
    Rope,
    Sliding,
    read_rope,
)
from tpu_models.models.architecture import (
    text_values,
)
from tpu_models.models.siglip import SiglipConfig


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
