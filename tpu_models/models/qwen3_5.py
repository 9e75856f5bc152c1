"""Qwen3.5 and 3.6: Qwen3-Next's layers, dense or with experts, with the tower and rotary axes of Qwen3-VL."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tpu_models.fields import Count, Size, section
from tpu_models.layers import CausalLM, Init, OffsetRMSNorm
from tpu_models.layers.delta import GatedDeltaNet
from tpu_models.layers.rope import rope_settings
from tpu_models.models.architecture import Architecture, Rules
from tpu_models.models.qwen2_5_vl.text import NO_TOWER, PREFIXES, ThreeAxisAttention
from tpu_models.models.qwen3_next import RULES, GatedAttention, Qwen3NextConfig, blocks, prediction
from tpu_models.models.qwen3_vl.text import Qwen3VL, interleaved_axes
from tpu_models.models.qwen3_vl.vision import Tower, TowerConfig, tower_rules


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(Qwen3NextConfig):
    num_key_value_heads: Size | None = 4
    num_experts: Count = 0
    mrope_section: tuple[Count, ...] = (11, 11, 10)
    """How many of a head's pairs each axis turns."""
    image_token_id: Count = 248056
    video_token_id: Count = 248057
    vision: TowerConfig | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = section(values, "text_config") or values
        outer = {key: values.get(key) for key in ("image_token_id", "video_token_id", "tie_word_embeddings")}
        # transformers reads none of these for this family.
        fixed = {"norm_topk_prob": True, "mlp_only_layers": (), "decoder_sparse_step": 1, "vision": None}
        config = super().read(
            {**text, **outer, **fixed, "mrope_section": rope_settings(text).get("mrope_section")}
        )
        cls.require(len(config.mrope_section) == 3, "`mrope_section` must have three numbers")
        if (tower := section(values, "vision_config")) is None:
            return config
        return replace(
            config, vision=TowerConfig.read({**tower, "deepstack_visual_indexes": ()}).feeding(config)
        )


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config):
    intermediate_size: Size = 1
    """No layer is dense."""
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8


class Qwen35Attention(GatedAttention, ThreeAxisAttention):
    def __init__(self, config: Qwen35Config, init: Init) -> None:
        pairs = config.rope.rotary_size(config.head_size) // 2
        super().__init__(config, init, axes=interleaved_axes(pairs, config.mrope_section))


def build(config: Qwen35Config, init: Init) -> CausalLM:
    layers = blocks(config, init, Qwen35Attention, GatedDeltaNet)
    if config.vision is None:
        return CausalLM(config, init, layers, norm=OffsetRMSNorm)
    return Qwen3VL(config, init, layers, Tower(config.vision, init), norm=OffsetRMSNorm)


def rules(config: Qwen35Config) -> Rules:
    return (*RULES, *(tower_rules(config.vision) if config.vision else NO_TOWER))


_NAMES = ("Qwen3_5{}ForConditionalGeneration", "Qwen3_5{}ForCausalLM")
QWEN3_5 = Architecture(
    (*(name.format("") for name in _NAMES), "qwen3_5", "qwen3_5_text"),
    Qwen35Config,
    build,
    rules,
    PREFIXES,
    prediction=prediction(Qwen35Attention),
)
QWEN3_5_MOE = Architecture(
    (*(name.format("Moe") for name in _NAMES), "qwen3_5_moe", "qwen3_5_moe_text"),
    Qwen35MoeConfig,
    build,
    rules,
    PREFIXES,
    prediction=prediction(Qwen35Attention),
)
