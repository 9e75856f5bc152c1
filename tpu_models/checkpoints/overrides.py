"""Loading a checkpoint under other values than its config.json has."""

import atexit
import dataclasses
import functools
import hashlib
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_models.checkpoints.checkpoint import Config, Opened, create
from tpu_models.checkpoints.variables import mapped_shapes
from weight_mapping import folder
from weight_mapping.errors import ConfigError
from weight_mapping.files import json_bytes, parse_json
from weight_mapping.planning import require_fit

_DEPTHS = ("num_hidden_layers", "n_layer")
_TIE = "tie_word_embeddings"
_LISTS_OF_LAYERS = ("moe_layers", "mlp_only_layers")
_READ_APART = {
    "architectures",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "id2label",
    "num_labels",
    _TIE,
}
"""Keys that have an effect though a config may lack them and its class has no such field."""


def as_json(values: Any, name: str) -> Config:
    """A copy."""
    try:
        return parse_json(json_bytes({**values}), name)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} must be a dict of JSON values: {error}.") from None


def folder_of(config: Config) -> Path:
    """A folder that holds only this config, until the process ends."""
    data = json_bytes(config)
    path = _scratch() / hashlib.sha256(data).hexdigest()[:16]
    if not path.exists():
        path.mkdir()
        (path / folder.CONFIG).write_bytes(data)
    return path


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A key of a nested text config may be given by itself. Lists by layer follow the number of layers."""
    result = dict(config)
    plain = {}
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            result[key] = overridden(config[key], value)
        else:
            plain[key] = value
    if isinstance(text := result.get("text_config"), dict):
        inner = {key: value for key, value in plain.items() if key in text or key not in config}
        outer = {key: value for key, value in plain.items() if key in config or key == _TIE}
        return result | outer | {"text_config": overridden(text, inner)}
    for key in _DEPTHS:
        if key in config and type(depth := plain.get(key, plain.get(_DEPTHS[0]))) is int:
            result |= _shortened(config, config[key], depth) | {key: depth}
    return result | _rope(config, plain) | plain


def as_stored(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without the values that make a model other than its tensors: fewer layers, or another tie."""
    return {
        key: as_stored(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in overrides.items()
        if key not in (*_DEPTHS, _TIE) and not _follows_layers(key) and key not in _LISTS_OF_LAYERS
    }


def refitted(opened: Opened, config: Config, dtype: str) -> Opened:
    """The checkpoint's weights in the model of this config. Only later layers and a tied head are dropped."""
    if config == opened.config:
        return opened
    model = create(config, dtype, opened.dtype)
    is_cut = len(model.layers) < len(opened.model.layers)

    def kept(by_name: Mapping[str, Any], layers: str = r"^layers") -> dict[str, Any]:
        numbers = {name: re.search(layers + r"\.(\d+)\.", name) for name in by_name}
        return {
            x: by_name[x] for x, n in numbers.items() if not (is_cut and n and int(n[1]) >= len(model.layers))
        }

    weights = kept(opened.weights)
    if model.lm_head is None:
        weights.pop("lm_head.weight", None)
    elif opened.model.lm_head is None:
        weights["lm_head.weight"] = weights["embed_tokens.weight"]
    shapes = {name: weight.shape for name, weight in weights.items() if not name.endswith(".input_order")}
    require_fit(mapped_shapes(model), shapes)
    record = opened.record
    if record and isinstance(record.get("activations"), Mapping):
        record = record | {"activations": kept(record["activations"])}
    stored_layers = r"^(?:(?:language_)?model\.)*layers"
    return dataclasses.replace(
        opened,
        config=config,
        model=model,
        weights=weights,
        record=record,
        ignored=kept(opened.ignored, stored_layers),
        extras=kept(opened.extras, stored_layers),
        dialect=opened.dialect
        if (model.lm_head is None) == (opened.model.lm_head is None)
        else dataclasses.replace(opened.dialect, tied={}, head_only=False),
    )


def require_known(overrides: Mapping[str, Any], stored: Config, model: Any) -> None:
    """A misspelled key would otherwise change nothing, in silence."""
    text = stored.get("text_config") or {}
    known = {*stored, *text, *vars(model.config), *_READ_APART}
    if unknown := sorted({*overrides, *(overrides.get("text_config") or ())} - known):
        raise ConfigError(f"`hf_overrides` has `{unknown[0]:.80}`, which is no key of this model's config.")


def _follows_layers(key: str) -> bool:
    return key.endswith("_types") or key in ("no_rope_layers", "per_layer_config", "num_kv_shared_layers")


def _shortened(config: Config, before: int, depth: int) -> Config:
    changes: Config = {}
    for key, value in config.items():
        if key in _LISTS_OF_LAYERS and isinstance(value, list):
            changes[key] = [index for index in value if index < depth]
        elif _follows_layers(key) and isinstance(value, list) and len(value) == before:
            changes[key] = (value * depth)[:depth]
        elif _follows_layers(key) and isinstance(value, dict):
            changes[key] = {index: each for index, each in value.items() if int(index) < depth}
        elif _follows_layers(key) and type(value) is int:
            changes[key] = max(value - (before - depth), 0)
    return changes


def _rope(config: Config, given: Mapping[str, Any]) -> Config:
    """Configs spell RoPE in two ways, and an override in one must win over the other."""
    stored = config.get("rope_parameters")
    if "rope_parameters" in given:
        return {"rope_scaling": None} if config.get("rope_scaling") else {}
    if not isinstance(stored, dict) or not given.keys() & {"rope_theta", "rope_scaling"}:
        return {}
    if "rope_theta" not in stored:
        raise ConfigError("This config has RoPE settings for each kind of layer. Override `rope_parameters`.")
    if "rope_scaling" in given:
        base = {key: stored[key] for key in ("rope_theta", "partial_rotary_factor") if key in stored}
        stored = base | (given["rope_scaling"] or {"rope_type": "default"})
    theta = given.get("rope_theta", stored["rope_theta"])
    return {"rope_theta": theta, "rope_parameters": stored | {"rope_theta": theta}}


@functools.cache
def _scratch() -> Path:
    path = Path(tempfile.mkdtemp(prefix="tpu-models-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
