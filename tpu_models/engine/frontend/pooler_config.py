"""How a model makes one vector of a text, by its sentence-transformers files or by the user's word."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpu_models.fields import read, section
from weight_mapping import folder as files
from weight_mapping.errors import ConfigError
from weight_mapping.files import read_json

_TYPES = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS"}
_OLD_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
_OPTIONS = ("pooling_type", "normalize")


@dataclass(frozen=True)
class PoolerConfig:
    pooling_type: str = "LAST"
    normalize: bool = True
    include_prompt: bool = True
    prompts: Mapping[str, Any] = field(default_factory=dict)
    """Texts to put before an input, by name."""
    default_prompt_name: str | None = None
    do_lower_case: bool = False
    as_message: bool = False
    """Whether a text goes through the chat template."""
    add_generation_prompt: bool = False
    truncate_dim: int | None = None

    @classmethod
    def read(cls, folder: Path | None, given: Mapping[str, Any]) -> "PoolerConfig":
        has_files = folder is not None and (folder / files.MODULES).is_file()
        values = {**(_stored(folder) if folder and has_files else {}), **given}
        prompts = section(values, "prompts") or {}
        config = read(cls, values, prompts=prompts)
        if config.pooling_type not in _TYPES.values():
            raise ConfigError(
                f"The pooling {config.pooling_type!r} is not supported. `pooler_config` may choose a "
                f"`pooling_type` among {', '.join(_TYPES.values())}."
            )
        return config


def checked_options(given: Any) -> Mapping[str, Any]:
    """Of `pooler_config`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not given.keys() <= {*_OPTIONS}:
        raise ConfigError(f"`pooler_config` is a dict with {' and '.join(_OPTIONS)}, not {given!r:.80}.")
    PoolerConfig.read(None, given)
    return given


def _stored(folder: Path) -> dict[str, Any]:
    modules = read_json(folder / files.MODULES, list)
    if not all(isinstance(module, dict) for module in modules):
        raise ConfigError(f"{folder / files.MODULES} must be a list of objects.")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(
            f"{folder / files.MODULES} lists {', '.join(kinds)}. Only Transformer, Pooling and Normalize are "
            "supported, in that order."
        )
    pooling = read_json(folder / files.POOLING / files.CONFIG)
    switches = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    old = [_OLD_NAMES.get(name, name) for name in switches if name != "include_prompt"]
    modes = pooling.get("pooling_mode") or old or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    model, encoder = (_optional(folder / name) for name in files.SENTENCES)
    processing = section(encoder, "processing_kwargs") or {}
    templating = section(processing, "chat_template") or {}
    if others := (processing.keys() - {"chat_template"}) | (templating.keys() - {"add_generation_prompt"}):
        raise ConfigError(
            f"{files.SENTENCES[1]} has `processing_kwargs` for {min(others)}, which is not supported."
        )
    return {
        **{key: model[key] for key in ("prompts", "default_prompt_name", "truncate_dim") if key in model},
        **templating,
        "do_lower_case": encoder.get("do_lower_case", False),
        "as_message": "message" in (section(encoder, "modality_config") or {}),
        "pooling_type": _TYPES.get(mode, mode),
        "include_prompt": pooling.get("include_prompt", True),
        "normalize": "Normalize" in kinds,
    }


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
