"""An adapter's two files: finding them, checking the settings, and sorting the tensors by kind."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_models.checkpoints.formats.peft.finetune import Adapter
from weight_mapping import arrays, hub, pickled, safetensors
from weight_mapping.errors import CheckpointError
from weight_mapping.files import as_path, read_json
from weight_mapping.hub import downloads
from weight_mapping.tensor import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
ROOT = "base_model.model."
VERSION_KEY = "tpu_models_format"
VERSIONS = (1, 2)
"""The first holds plain adapters of linear layers, and the second anything more."""

A = "lora_A.weight"
B = "lora_B.weight"
BIAS = "lora_B.bias"
MAGNITUDE = "lora_magnitude_vector"
EMBEDDING_A = "lora_embedding_A"
EMBEDDING_B = "lora_embedding_B"
_PART = re.compile(rf"(.+)\.({'|'.join(map(re.escape, (A, B, BIAS, MAGNITUDE, EMBEDDING_A, EMBEDDING_B)))})")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_RENAMED = {
    r"vision_tower\.vision_model\.": "vision_tower.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"(\.experts\.\d+\.)w1$": r"\1gate_proj",
    r"(\.experts\.\d+\.)w2$": r"\1down_proj",
    r"(\.experts\.\d+\.)w3$": r"\1up_proj",
}
"""From transformers 4 to 5."""

# Any other setting must be empty or false, so that a variant that PEFT adds later is refused too.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    *("modules_to_save", "trainable_token_indices", "target_parameters", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # The tensors show them.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "runtime_config"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none", "all", "lora_only"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others change the base weights.
}


class Files:
    """Everything goes by transformers' names here. Only headers are read until values are asked for."""

    def __init__(self, source: hub.Source) -> None:
        self.folder = _locate(source)
        self.config = read_json(self.folder / CONFIG)
        _check_config(self.config, self.folder)
        self.layers: dict[str, dict[str, Tensor]] = {}
        """The parts of each module's adapter."""
        self.tokens: dict[str, Tensor] = {}
        """The trained rows of each module that has `trainable_token_indices`."""
        self.weights: dict[str, Tensor] = {}
        """Whole parameters."""
        self.aliases: dict[str, str] = {}
        """What the config calls a module that goes by another name here."""
        tensors = _tensors(self.folder)
        # Beside a trained copy PEFT may store the original, which then gives way.
        for key in sorted(tensors, key=lambda key: ".original_module." not in key):
            name = key.removeprefix(ROOT).replace(f"{MAGNITUDE}.weight", MAGNITUDE)
            if match := _PART.fullmatch(name):
                self.aliases[_current(match[1])] = match[1]
                self.layers.setdefault(_current(match[1]), {})[match[2]] = tensors[key]
            elif name.endswith(_TOKENS):
                self.tokens[name.removesuffix(_TOKENS)] = tensors[key]
            else:
                self.weights[_current(_WRAPPER.sub("", name))] = tensors[key]
        if not tensors:
            raise CheckpointError(f"The adapter in {self.folder} is empty.")

    def names(self, key: str) -> list[str]:
        """A setting that lists names."""
        names = self.config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"In {CONFIG}, `{key}` must be a list of names, not {names!r:.60}.")
        return names

    def rank_and_scale(self, name: str) -> tuple[Any, float]:
        name = self.aliases.get(name, name)
        rank = _setting(self.config, "r", "rank_pattern", name)
        if rank <= 0:
            raise CheckpointError(f"The adapter does not fit this model: {name} has the rank {rank}.")
        divisor = math.sqrt(rank) if self.config.get("use_rslora") else rank
        return rank, _setting(self.config, "lora_alpha", "alpha_pattern", name) / divisor

    def adapter(
        self, name: str, shape: tuple[int, ...], keys: tuple[str, str] = (A, B)
    ) -> tuple[Adapter, dict[str, np.ndarray]]:
        """That of a layer `[out, in]`, and its other parts."""
        rank, scale = self.rank_and_scale(name)
        outputs, inputs = shape
        wanted: dict[str, tuple[Any, ...]] = {keys[0]: (rank, inputs), keys[1]: (outputs, rank)}
        if self.config.get("use_dora"):
            wanted[MAGNITUDE] = (outputs,)
        if self.config.get("lora_bias"):
            wanted[BIAS] = (outputs,)
        require_shapes(name, self.layers[name], wanted)
        values = {key: floats(name, tensor) for key, tensor in self.layers[name].items()}
        return Adapter(values.pop(keys[0]), values.pop(keys[1]), scale), values


def _current(name: str) -> str:
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name


def require_shapes(name: str, parts: Mapping[str, Tensor], wanted: Mapping[str, tuple[Any, ...]]) -> None:
    found = {key: tuple(tensor.shape) for key, tensor in sorted(parts.items())}
    if found != wanted:
        raise CheckpointError(f"The adapter does not fit this model: {name} needs {wanted}, and has {found}.")


def require_finite(name: str, tensor: Tensor) -> None:
    pieces = (arrays.materialize(tensor, piece) for piece in arrays.pieces(tensor))
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or not all(np.isfinite(x).all() for x in pieces):
        raise CheckpointError(f"The adapter of {name} holds values that are not finite floats.")


def floats(name: str, tensor: Tensor) -> np.ndarray:
    require_finite(name, tensor)
    return arrays.materialize(tensor).astype(np.float32)


def _locate(source: hub.Source) -> Path:
    if hub.is_hub_id(source):
        source = _fetch(str(source))
    if not ((folder := as_path(source)) / CONFIG).exists():
        raise CheckpointError(f"There is no {CONFIG} in {folder}. Give the folder or hub id of an adapter.")
    return folder


def _fetch(repo: str) -> Path:
    def choose(files: downloads.Listing) -> list[str]:
        if CONFIG not in files.sizes:
            raise CheckpointError(f"{repo} has no {CONFIG}. Give the folder or hub id of an adapter.")
        return [name for name in (WEIGHTS, PICKLED) if name in files.sizes][:1]

    def has_weights(folder: Path) -> bool:
        return any((folder / name).exists() for name in (WEIGHTS, PICKLED))

    return downloads.snapshot(repo, None, CONFIG, choose, has_weights)


def _tensors(folder: Path) -> dict[str, Tensor]:
    for name, reader in ((WEIGHTS, safetensors), (PICKLED, pickled)):
        if (folder / name).exists():
            return reader.read_file(folder / name)
    raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {PICKLED}.")


def _check_config(config: Mapping[str, Any], folder: Path) -> None:
    stamp = config.get("auto_mapping")
    if isinstance(stamp, dict) and (version := stamp.get(VERSION_KEY, 1)) not in VERSIONS:
        raise CheckpointError(
            f"{folder} has format {version!r:.20}, and this release reads up to {VERSIONS[-1]}."
        )
    if refused := [
        f"`{key:.40}`: {value!r:.60}"
        for key, value in config.items()
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ())
    ]:
        raise CheckpointError(
            f"{folder / CONFIG} has {', '.join(refused[:8])}, which is not supported. "
            "Merge it with PEFT's `merge_and_unload`, and load the result as a model."
        )


@functools.lru_cache(maxsize=8192)  # There may be one for each layer, which is more than `re` keeps.
def _ends(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


def _setting(config: Mapping[str, Any], key: str, overrides: str, name: str) -> float:
    """A layer's rank or alpha: that of the first pattern that ends its name, or the common one."""
    try:
        found = (
            value
            for pattern, value in (config.get(overrides) or {}).items()
            if _ends(pattern).fullmatch(name)
        )
        value = next(found, config.get(key, 8))
        if type(value) in (int, float) and math.isfinite(value):
            return value
    except (AttributeError, OverflowError, RecursionError, re.error):
        pass
    raise CheckpointError(f"In {CONFIG}, `{key}` must be a number, and `{overrides}` map regexes to numbers.")
