"""LoRA adapters in PEFT's format: adapter_config.json beside adapter_model.safetensors."""

import functools
import logging
import math
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpu_models import models
from tpu_models.checkpoints.checkpoint import Origin
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.variables import modules
from tpu_models.layers.linear import Linear
from weight_mapping import arrays, downloads, hub, pickled, safetensors
from weight_mapping.errors import CheckpointError
from weight_mapping.files import as_path, json_bytes, read_json
from weight_mapping.planning import fold, prefixed
from weight_mapping.tensor import Tensor

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
VERSION, _VERSION_KEY = 1, "tpu_models_format"
_ROOT = "base_model.model."
_TENSOR = re.compile(r"(.+)\.(lora_A|lora_B|base_layer)\.weight")
# Any other setting must be empty or false, so that a variant that PEFT adds later is refused too.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # The tensors show them.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "runtime_config"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others change the base weights.
}
_log = logging.getLogger("tpu_models")


class Adapter(NamedTuple):
    """One layer's: `a` is `[rank, in]` and `b` is `[out, rank]`."""

    a: Any
    b: Any
    scale: float


def linears(model: nnx.Module) -> dict[str, Linear]:
    """The layers that can take an adapter, by path."""
    return {path: m for path, m in modules(model).items() if isinstance(m, Linear) and m.adaptable}


def linear_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {path: tuple(layer.weight.get_value().shape) for path, layer in linears(model).items()}


def peft_name(path: str, origin: Origin | None) -> str:
    """What transformers calls that module in memory, whatever the checkpoint calls it."""
    if origin is None:
        return path if path == "lm_head" else f"model.{path}"
    options = models.find(origin.config).prefixes
    nested = max(options, key=lambda option: len(option.get("", "")))
    return prefixed(f"{path}.", nested if origin.config.get("vision_config") else options[0])[:-1]


def read_adapter(source: hub.Source, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Adapter]:
    """Float32 NumPy adapters by module path, for a model whose linear layers have these `[out, in]`."""
    folder = _locate(source)
    config = read_json(folder / CONFIG)
    _check_config(config, folder)
    paths = {prefixed(f"{path}.", option)[:-1]: path for option in models.dialects() for path in shapes}
    layers: dict[str, dict[str, Tensor]] = {}
    strays = set()
    for key, tensor in _tensors(folder).items():
        match = _TENSOR.fullmatch(key.removeprefix(_ROOT))
        if match and match[1] in paths:
            layers.setdefault(match[1], {})[match[2]] = tensor
        else:
            strays.add(fold(key.removeprefix(_ROOT)))
    if strays or not layers:
        raise CheckpointError(
            f"{folder} has tensors that are no LoRA matrices of this model's linear layers: "
            f"{', '.join(sorted(strays)[:4]) or 'it is empty'}. It may be for another model. Adapters on "
            "embeddings, a tied head, routers and routed experts are not supported."
        )
    return {paths[name]: _adapter(name, parts, shapes[paths[name]], config) for name, parts in layers.items()}


def largest_rank(source: hub.Source) -> int:
    shapes = [tensor.shape for name, tensor in _tensors(_locate(source)).items() if ".lora_A." in name]
    return max((shape[0] for shape in shapes if shape), default=1)


def write_adapter(folder: hub.Source, adapters: Mapping[str, Adapter], origin: Origin | None) -> None:
    """`adapters` holds lazy tensors by module path. An earlier adapter there is replaced."""
    named = {peft_name(path, origin): adapter for path, adapter in adapters.items()}
    ranks = {re.escape(name): a.shape[0] for name, (a, _, _) in named.items()}
    alphas = {re.escape(name): _plain(scale * a.shape[0]) for name, (a, _, scale) in named.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin and _base_name(origin.folder),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: each for name, each in ranks.items() if each != rank},
        "alpha_pattern": {name: each for name, each in alphas.items() if each != alpha},
        "target_modules": list(named),
        "auto_mapping": {_VERSION_KEY: VERSION},  # The one place where PEFT takes a new key in silence.
    }
    tensors = {
        f"{_ROOT}{name}.lora_{letter}.weight": tensor
        for name, (a, b, _) in named.items()
        for letter, tensor in (("A", a), ("B", b))
    }
    target = Destination(as_path(folder), overwrite=True)
    with target.writing(None):
        target.write(target.stage / WEIGHTS, safetensors.encode(tensors))
        target.write(target.stage / CONFIG, [json_bytes(config)])
        target.publish([WEIGHTS, CONFIG], replaces=lambda entry: entry.name == PICKLED)


def _plain(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _base_name(folder: Path) -> str:
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$", str(folder))
    return "/".join(cached.groups()) if cached else str(folder)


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
    if isinstance(stamp, dict) and (version := stamp.get(_VERSION_KEY, VERSION)) != VERSION:
        raise CheckpointError(f"{folder} has format {version!r:.20}, and this release reads {VERSION}.")
    if refused := [
        f"`{key:.40}`: {value!r:.60}"
        for key, value in config.items()
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ())
    ]:
        raise CheckpointError(
            f"Only plain LoRA is supported, and {folder / CONFIG} has {', '.join(refused[:8])}. "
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


def _adapter(
    name: str, parts: Mapping[str, Tensor], shape: tuple[int, ...], config: Mapping[str, Any]
) -> Adapter:
    rank = _setting(config, "r", "rank_pattern", name)
    wanted: dict[str, tuple[float, ...]] = {"lora_A": (rank, shape[1]), "lora_B": (shape[0], rank)}
    if "base_layer" in parts:  # PEFT stores a targeted head's frozen weight too.
        wanted["base_layer"] = shape
        _log.warning(f"The adapter holds a copy of the base weight of {name}. The model keeps its own.")
    found = {part: tuple(tensor.shape) for part, tensor in sorted(parts.items())}
    if found != wanted or not rank:
        raise CheckpointError(f"The adapter does not fit this model: {name} needs {wanted}, and has {found}.")
    a, b = (arrays.materialize(parts[part]) for part in ("lora_A", "lora_B"))
    if not all(jnp.issubdtype(x.dtype, jnp.floating) and np.isfinite(x).all() for x in (a, b)):
        raise CheckpointError(f"The adapter of {name} holds values that are not finite floats.")
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
    return Adapter(a.astype(np.float32), b.astype(np.float32), alpha / divisor)
