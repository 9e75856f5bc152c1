"""Transformer models in JAX: one model object that is exact, differentiable and fast.

The public interface is the names in `__all__`, and those that `tpu_models.layers` and `weight_mapping` export
for writing an architecture. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_models.checkpoints.load import load
    from tpu_models.checkpoints.save import save
    from tpu_models.checkpoints.variables import count_parameters
    from tpu_models.engine.llm import LLM
    from tpu_models.engine.requests.params import SamplingParams, StructuredOutputsParams
    from tpu_models.evaluation.harness_model import harness_model
    from tpu_models.interpret.capture import capture, intervene
    from tpu_models.interpret.surgery import init_cache, resize_token_embeddings
    from tpu_models.models import register
    from tpu_models.models.architecture import Architecture
    from tpu_models.training.lora import add_lora, load_lora, merge_lora, save_lora
    from tpu_models.training.loss import log_probs, loss
    from tpu_models.training.packing import pack
    from tpu_models.training.tuning.trainers import dpo, grpo, sft
    from weight_mapping.errors import Error

__all__ = [
    "LLM",
    "Architecture",
    "Error",
    "SamplingParams",
    "StructuredOutputsParams",
    "add_lora",
    "capture",
    "count_parameters",
    "dpo",
    "grpo",
    "harness_model",
    "init_cache",
    "intervene",
    "load",
    "load_lora",
    "log_probs",
    "loss",
    "merge_lora",
    "pack",
    "register",
    "resize_token_embeddings",
    "save",
    "save_lora",
    "sft",
]
__version__ = "0.1.0"

# Imported on first use, so that `tpu-models --help` does not wait for JAX.
_HOMES = {
    "Architecture": "tpu_models.models.architecture",
    "Error": "weight_mapping.errors",
    "LLM": "tpu_models.engine.llm",
    "SamplingParams": "tpu_models.engine.requests.params",
    "StructuredOutputsParams": "tpu_models.engine.requests.params",
    "add_lora": "tpu_models.training.lora",
    "capture": "tpu_models.interpret.capture",
    "count_parameters": "tpu_models.checkpoints.variables",
    "dpo": "tpu_models.training.tuning.trainers",
    "grpo": "tpu_models.training.tuning.trainers",
    "harness_model": "tpu_models.evaluation.harness_model",
    "init_cache": "tpu_models.interpret.surgery",
    "intervene": "tpu_models.interpret.capture",
    "load": "tpu_models.checkpoints.load",
    "load_lora": "tpu_models.training.lora",
    "log_probs": "tpu_models.training.loss",
    "loss": "tpu_models.training.loss",
    "merge_lora": "tpu_models.training.lora",
    "pack": "tpu_models.training.packing",
    "register": "tpu_models.models",
    "resize_token_embeddings": "tpu_models.interpret.surgery",
    "save": "tpu_models.checkpoints.save",
    "save_lora": "tpu_models.training.lora",
    "sft": "tpu_models.training.tuning.trainers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_models' has no attribute {name!r}")
    from tpu_models.dependencies import explaining_broken_imports

    with explaining_broken_imports():
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


def _refuse_shadows() -> None:
    """Our other two packages have names that a user's own script may have too."""
    from importlib.util import find_spec
    from pathlib import Path

    for name in ("quantization", "weight_mapping"):
        spec = find_spec(name)
        if spec and spec.origin and not Path(spec.origin).with_name("tensor.py").is_file():
            raise ImportError(f"{spec.origin} hides the `{name}` package that tpu_models needs. Rename it.")


_refuse_shadows()
