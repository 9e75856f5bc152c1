"""The zoo: one file per architecture."""

from collections.abc import Mapping
from typing import Any

from tpu_models.models.architecture import Architecture
from tpu_models.models.deepseek_v3 import DEEPSEEK_V3
from tpu_models.models.deepseek_v32 import DEEPSEEK_V32, GLM5
from tpu_models.models.gemma3.text import GEMMA3, GEMMA3_TEXT
from tpu_models.models.gemma4.text import GEMMA4, GEMMA4_TEXT
from tpu_models.models.glm4_moe import GLM4_MOE
from tpu_models.models.gpt2 import GPT2
from tpu_models.models.gpt_oss import GPT_OSS
from tpu_models.models.heads import with_head
from tpu_models.models.kimi_k25 import KIMI_K25
from tpu_models.models.llama import LLAMA
from tpu_models.models.llama4.text import LLAMA4
from tpu_models.models.mistral import MISTRAL, MISTRAL3
from tpu_models.models.mixtral import MIXTRAL
from tpu_models.models.phi3 import PHI3
from tpu_models.models.qwen2 import QWEN2
from tpu_models.models.qwen2_5_vl.text import QWEN2_5_VL
from tpu_models.models.qwen3 import QWEN3
from tpu_models.models.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from tpu_models.models.qwen3_moe import QWEN3_MOE
from tpu_models.models.qwen3_next import QWEN3_NEXT
from tpu_models.models.qwen3_vl.text import QWEN3_VL, QWEN3_VL_MOE
from tpu_models.models.smollm3 import SMOLLM3
from tpu_models.models.smolvlm.text import SMOLVLM
from weight_mapping import Rule
from weight_mapping.errors import ConfigError

_KNOWN = [LLAMA, LLAMA4, QWEN2, QWEN2_5_VL, QWEN3, QWEN3_MOE, DEEPSEEK_V3, GPT_OSS]
_KNOWN += [QWEN3_VL, QWEN3_VL_MOE, SMOLVLM, SMOLLM3, GPT2, GEMMA3, GEMMA3_TEXT, GEMMA4, GEMMA4_TEXT]
_KNOWN += [MISTRAL, MISTRAL3, MIXTRAL, PHI3, GLM4_MOE, KIMI_K25]
_KNOWN += [QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE, DEEPSEEK_V32, GLM5]


def register(architecture: Architecture) -> Architecture:
    """Let `load` and `LLM` build this architecture. It wins over any earlier one of the same name."""
    if not isinstance(architecture, Architecture) or isinstance(architecture.names, str):
        raise ConfigError("`register` takes an `Architecture`, whose `names` is a tuple of strings.")
    _KNOWN.insert(0, architecture)
    return architecture


def dialects() -> list[Mapping[str, str]]:
    """Every way in which a known architecture's checkpoints prefix their names."""
    return [option for architecture in _KNOWN for option in architecture.prefixes]


def renames() -> list[Rule]:
    """Every known architecture's."""
    return [rule for architecture in _KNOWN for rule in architecture.renames]


def find(config: Mapping[str, Any]) -> Architecture:
    """By the config's `architectures`, and then by its `model_type`."""
    if "draft_vocab_size" in config:
        raise ConfigError("This is an Eagle3 draft, which cannot run as a model of its own.")
    declared = config.get("architectures") or []
    names = [*(declared if isinstance(declared, list) else [declared]), config.get("model_type")]
    for name in names:
        for architecture in _KNOWN:
            if name in architecture.names:
                return with_head(architecture, config)
    raise ConfigError(
        f"Unknown architecture: the config has `architectures` {declared!r} and `model_type` {names[-1]!r}. "
        f"Supported: {', '.join(sorted({known.names[0] for known in _KNOWN}))}. "
        "Add your own with `tpu_models.register`."
    )
