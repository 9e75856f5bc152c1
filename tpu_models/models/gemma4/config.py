"""Gemma 4's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from tpu_models.fields import Count, Positive, Size, read, section
from tpu_models.layers import KV, DecoderConfig, Rope
from tpu_models.layers.config import Activation
from tpu_models.layers.rope import read_axial_rope
from tpu_models.models.architecture import text_values
from tpu_models.models.gemma3.config import GemmaConfig

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, 1, 1024] = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope: Rope

    def __post_init__(self) -> None:
        divides = self.num_attention_heads % self.num_key_value_heads == 0
        DecoderConfig.require(divides, "the tower's `num_key_value_heads` must divide its heads")
        DecoderConfig.require(self.head_dim % 4 == 0, "the tower's `head_dim` must be a multiple of 4")


@dataclass(frozen=True, kw_only=True)
class MediaTokens:
    image_token_id: Count = 258880
    video_token_id: Count = 258884
    audio_token_id: Count = 258881
    boi_token_id: Count = 255999
    eoi_token_id: Count = 258882


@dataclass(frozen=True, kw_only=True)
class _LayerOverrides:
    head_dim: Size
    num_key_value_heads: Size


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    vocab_size: Size = 262144
    num_hidden_layers: Annotated[int, 1, 1024] = 30
    sliding_window: Size = 512
    pad_token_id: Count = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    heads: Any = None
    """A `KV` for each layer."""
    vision: Any = None
    media: Any = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = {**text_values(values, tied=True), "vision": None, "media": None, "sliding_window_pattern": 6}
        ropes = section(text, "rope_parameters") or {"full_attention": _FULL_ROPE}
        cls.require(
            ropes.keys() <= {"full_attention", "sliding_attention"}, "`rope_parameters` goes by layer type"
        )
        full, sliding = (section(ropes, f"{kind}_attention") or {} for kind in ("full", "sliding"))
        config = cls.read_with_ropes(text, full, sliding)
        config = replace(config, heads=config.read_heads(section(text, "per_layer_config")))
        if "text_config" in values:
            config = replace(config, media=read(MediaTokens, values))
        if (tower := section(values, "vision_config")) is None:
            return config
        vision = read(TowerConfig, tower, rope=read_axial_rope({"rope_theta": 100.0, **tower}))
        return replace(config, vision=vision, media=read(MediaTokens, values))

    def read_heads(self, listed: Mapping[str, Any] | None) -> tuple[KV, ...]:
        """Published configs describe the full layers, and transformers writes each layer's differences."""
        usual = {"head_dim": self.head_dim, "num_key_value_heads": self.kv_heads}
        layers = range(self.num_hidden_layers)
        if listed is None:
            count = self.attention_k_eq_v and self.num_global_key_value_heads
            full = {"head_dim": self.global_head_dim, "num_key_value_heads": count or self.kv_heads}
            listed = {str(layer): full for layer in layers if not self.slides(layer)}
        self.require(all(str(key).isdecimal() for key in listed), "`per_layer_config` goes by layer number")
        changes = {int(key): section(listed, key) or {} for key in listed}
        heads = []
        for layer in layers:
            given = {**usual, **changes.get(layer, {})}
            self.require(
                given.keys() == usual.keys(), f"`per_layer_config` can only set {' and '.join(usual)}"
            )
            own = read(_LayerOverrides, given)
            divides = self.num_attention_heads % own.num_key_value_heads == 0
            self.require(divides, "each layer's key heads must divide `num_attention_heads`")
            self.rope_of(layer).check(own.head_dim)
            heads.append(KV(own.num_key_value_heads, own.head_dim))
        return tuple(heads)

    def check(self) -> None:
        super().check()
        self.require(
            not self.hidden_size_per_layer_input or self.vocab_size_per_layer_input >= self.vocab_size,
            "`vocab_size_per_layer_input` must cover `vocab_size`",
        )
        self.require(self.pad_token_id < self.vocab_size, "`pad_token_id` must be in the vocabulary")
        self.require(
            not self.enable_moe_block
            or (self.moe_intermediate_size and 0 < self.num_experts_per_tok <= (self.num_experts or 0)),
            "`enable_moe_block` needs `moe_intermediate_size`, and a `top_k_experts` up to `num_experts`",
        )

    @property
    def num_experts_per_tok(self) -> int:
        return self.top_k_experts or 0

    def slides(self, layer: int) -> bool:
        """The last layer never does, whatever `layer_types` says."""
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def source(self, layer: int) -> int | None:
        """For each of the last `num_kv_shared_layers`, the last layer of its type before them."""
        own = self.num_hidden_layers - self.num_kv_shared_layers
        if layer < own:
            return None
        alike = [earlier for earlier in range(own) if self.slides(earlier) == self.slides(layer)]
        self.require(alike, "`num_kv_shared_layers` must leave a layer of each type with its own keys")
        return alike[-1]
