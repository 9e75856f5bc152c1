"""The formats of thinking and tool calls, by the names that `reply_format` takes."""

from tpu_models.engine.frontend.replies.dsml import Dsml
from tpu_models.engine.frontend.replies.formats import DeepSeek, Format, Qwen
from tpu_models.engine.frontend.replies.harmony import Harmony
from tpu_models.engine.frontend.replies.key_values import Gemma4, Glm, QwenXml
from tpu_models.engine.frontend.replies.lists import Kimi, Mistral, MistralList, Phi4Mini
from tpu_models.engine.frontend.replies.llama import Llama3, Llama4
from weight_mapping.errors import ConfigError

FORMATS: dict[str, Format] = {
    "harmony": Harmony(),
    "dsml": Dsml(),
    "deepseek": DeepSeek(),
    "kimi": Kimi(),
    "glm": Glm(),
    "qwen-xml": QwenXml(),
    "gemma4": Gemma4(),
    "mistral": Mistral(),
    "mistral-list": MistralList(),
    "phi4-mini": Phi4Mini(),
    "qwen": Qwen(),
    "llama4": Llama4(),
    "llama3": Llama3(),
}
"""A template is matched against them in this order."""


def check_format_name(name: str) -> None:
    if name not in ["auto", *FORMATS]:
        raise ConfigError(f"`reply_format` is one of auto, {', '.join(FORMATS)}; not {name!r:.80}.")


def format_of(template: str) -> str | None:
    return next((name for name, each in FORMATS.items() if any(x in template for x in each.signs)), None)
