"""Qwen3-VL: Qwen3, dense or with experts, with a vision tower and three interleaved rotary axes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tpu_models.fields import Count, Size, section
from tpu_models.layers import Block, CausalLM, GatedMLP, Init
from tpu_models.layers.rope import rope_settings
from tpu_models.models.architecture import (
    ATTENTION,
    DECODER,
    EXPERTS,
    GATED_MLP,
    QK_NORM,
    Architecture,
    Rules,
)
from tpu_models.models.qwen2_5_vl.text import NO_TOWER, PREFIXES, Qwen2VL, ThreeAxisAttention
from tpu_models.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from tpu_models.models.qwen3_vl.vision import Tower, TowerConfig, tower_rules
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class Qwen3VLConfig(Qwen3MoeConfig):
    default_theta = 500_000.0

    max_position_embeddings: Size = 128_000
    head_dim: Size | None = 128
    num_experts: Count = 0
    mrope_section: tuple[Count, ...] = (24, 20, 20)
    """How many of a head's pairs each axis turns."""
    image_token_id: Count = 151655
    video_token_id: Count = 151656
    vision: TowerConfig | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = section(values, "text_config") or values
        outer = {key: values.get(key) for key in ("image_token_id", "video_token_id", "tie_word_embeddings")}
        # transformers reads neither a window nor `norm_topk_prob` for this family.
        fixed = {"use_sliding_window": False, "norm_topk_prob": True}
        config = super().read(
            {**text, **outer, **fixed, "mrope_section": rope_settings(text).get("mrope_section")}
        )
        cls.require(len(config.mrope_section) == 3, "`mrope_section` must have three numbers")
        if (tower := section(values, "vision_config")) is None:
            return config
        return replace(config, vision=TowerConfig.read(tower).feeding(config))

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        return interleaved_axes(self.head_size // 2, self.mrope_section)


def interleaved_axes(pairs: int, sections: tuple[int, ...]) -> tuple[int, ...]:
    """Time, height and width take turns, and time has the pairs that are left."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


@dataclass(frozen=True, kw_only=True)
class Qwen3VLMoeConfig(Qwen3VLConfig):
    head_dim: Size | None = None
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408


class Qwen3VL(Qwen2VL):
    @property
    def feature_width(self) -> int:
        return self.config.hidden_size * (1 + len(self.visual.deepstack_merger_list))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.qwen3_vl.processor import TimedProcessor  # Brings in Pillow.

        return TimedProcessor(self.visual.config, self.media_tokens, folder)

    def _intervals(self, seconds: Any, count: int) -> Any:
        """Each step of a video is a grid of its own, after a text that gives its time."""
        self._refuse({"second_per_grid_ts": seconds})


def build(config: Qwen3VLConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = ThreeAxisAttention(config, init, config.rotary_axes, qk_norm=True)
        mlp = Qwen3Moe(config, init) if config.is_sparse(index) else GatedMLP(config, init)
        return Block(config, init, attention, mlp)

    layers = [block(index) for index in range(config.num_hidden_layers)]
    if config.vision is None:
        return CausalLM(config, init, layers)
    return Qwen3VL(config, init, layers, Tower(config.vision, init))


# Qwen publishes fused experts with their inputs first. Their shapes tell them from transformers' own.
_PUBLISHED_EXPERTS = (
    Rule(
        "{L}.mlp.experts.gate_up_proj",
        to="{L}.mlp.experts.{part:gate|up}_proj.weight",
        layout="expert in (part out) -> expert in out",
    ),
    Rule("{L}.mlp.experts.down_proj", to="{L}.mlp.experts.down_proj.weight"),
)


def rules(config: Qwen3VLConfig) -> Rules:
    experts = (*EXPERTS[1:], *_PUBLISHED_EXPERTS, EXPERTS[0], Rule("{L}.mlp.gate.weight"))
    tower = tower_rules(config.vision) if config.vision else NO_TOWER
    return (*DECODER, *ATTENTION, *QK_NORM, *GATED_MLP, *experts, *tower)


_PREFIXES = (*PREFIXES[1:], PREFIXES[0])
QWEN3_VL = Architecture(
    ("Qwen3VLForConditionalGeneration", "qwen3_vl"), Qwen3VLConfig, build, rules, _PREFIXES
)
QWEN3_VL_MOE = Architecture(
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"), Qwen3VLMoeConfig, build, rules, _PREFIXES
)
