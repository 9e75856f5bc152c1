"""The language model of Kimi K2.5, which is DeepSeek V3's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tpu_models.models import deepseek_v3
from tpu_models.models.architecture import NESTED, Architecture, Rules, text_values
from weight_mapping import Ignore


@dataclass(frozen=True, kw_only=True)
class KimiK25Config(deepseek_v3.DeepseekV3Config):
    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = text_values(values, tied=True)
        known = text.get("model_type") in (None, "kimi_k2", "deepseek_v3")
        cls.require(known, "the `text_config` must be a DeepSeek V3's or a Kimi K2's")
        return super().read(text)


def rules(config: KimiK25Config) -> Rules:
    tower = Ignore(r"(model\.)?(vision_tower|mm_projector)\..*", why="only the language model runs")
    return (*deepseek_v3.rules(config), tower)


NAMES = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration", "kimi_k25")
KIMI_K25 = Architecture(NAMES, KimiK25Config, deepseek_v3.build, rules, NESTED)
