"""Finding the config.json that describes a live model, whose user may have edited it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from quantization import formats
from tpu_models.cache import Chunked, Full, Sliding
from tpu_models.checkpoints.checkpoint import Config, create, with_values
from tpu_models.checkpoints.quantized.quantize import matrices
from tpu_models.checkpoints.variables import mapped_shapes, modules
from weight_mapping.errors import ConfigError
from weight_mapping.planning import fold

_LAYER_TYPES = {Full: "full_attention", Sliding: "sliding_attention", Chunked: "chunked_attention"}
_NOT_FROM_THE_CONFIG = {"origin", "displaced", "activations", "input_order", "lora", "dtype", "init"}


def config_of(model: Any) -> Config:
    """The source's config, amended where it can express an edit. Refuses a model that none describes."""
    config = model.origin.config
    loaded = _build(config, model)
    if any(tower not in model.towers for tower in loaded.towers):
        raise ConfigError(
            "The model lacks its vision tower. To save it, load it without `language_model_only`."
        )
    # Adapters change these two.
    names = ("vocab_size", "tie_word_embeddings")
    sizes = {
        n: getattr(model.config, n) for n in names if getattr(model.config, n) != getattr(loaded.config, n)
    }
    config = with_values(config, **sizes)
    if hasattr(loaded.config, "layer_types") and (types := _layer_types(model)) != _layer_types(loaded):
        with contextlib.suppress(ConfigError):  # The difference from the config as it was is clearer to name.
            return _confirmed(model, with_values(config, layer_types=types), {*sizes, "layer_types"})
    return _confirmed(model, config, set(sizes))


def _build(config: Config, model: Any) -> Any:
    return create(config, "auto", model.origin.dtype)


def _layer_types(model: Any) -> list[str | None]:
    caches = (
        getattr(getattr(layer, getattr(layer, "mixer_name", "self_attn"), None), "cache", None)
        for layer in model.layers
    )
    return [_LAYER_TYPES.get(type(getattr(cache, "reach", None))) for cache in caches]


def _confirmed(model: Any, config: Config, amended: set[str]) -> Config:
    """The config, if it builds this model. The model's own configs may lag in the `amended` fields."""
    expected = _build(config, model)
    shapes = mapped_shapes(expected).items() ^ mapped_shapes(model).items()
    if changed := sorted({fold(path) for path, _ in shapes}):
        raise ConfigError(
            f"The model no longer has the parameters that its config describes ({', '.join(changed[:4])}), "
            "so it could not be loaded again. Merge adapters of your own into the weights first."
        )
    differences = [*_differences(model, expected, _build(config, model), amended), *_roundings(model, config)]
    if differences:
        raise ConfigError(
            f"The model no longer computes what its config describes, so it would load as another: "
            f"{differences[0]}{f' (and {len(differences) - 1} more)' if differences[1:] else ''}. Undo the "
            "change and save, then make it in the saved config.json or in an architecture that you register."
        )
    return config


def _differences(model: Any, expected: Any, twin: Any, amended: set[str]) -> Iterator[str]:
    """`twin` is a second build, which shows the attributes that never compare equal, such as closures."""
    found = modules(model)
    twins = modules(twin)
    for path, wanted in modules(expected).items():
        module = found.get(path)
        # Qwix gives the outermost module a subclass of its own.
        kind = type(module).__base__ if not path and hasattr(module, "qwix_path") else type(module)
        if not {kind, type(module)} & {type(wanted)} and type(twins[path]) is type(wanted):
            yield f"{path or 'the model'} is a {type(module).__name__}, not a {type(wanted).__name__}"
            continue
        shadowing = [name for name in vars(module) if hasattr(type(wanted), name)]
        for name in dict.fromkeys([*vars(wanted), *shadowing]):
            theirs = getattr(wanted, name)
            ours: Any = getattr(module, name, None)
            if name in _NOT_FROM_THE_CONFIG or name.startswith("_pytree"):
                continue
            if isinstance(theirs, nnx.Variable | nnx.Module):
                continue
            if name == "config" and type(ours) is type(theirs):
                fields = amended & vars(theirs).keys()
                ours = dataclasses.replace(ours, **{field: getattr(theirs, field) for field in fields})
            comparable = name not in vars(wanted) or _equal(theirs, getattr(twins[path], name))
            if not (_equal(ours, theirs) if comparable else _code(ours) == _code(theirs)):
                yield _describe(f"{path}.{name}".lstrip("."), ours, theirs)


def _roundings(model: Any, config: Config) -> Iterator[str]:
    """Only a recipe's record and a published format can say that a layer rounds its inputs."""
    if getattr(model, "quantization", None) is None:
        form = formats.find(config)
        for path, layer in matrices(model).items():
            if layer.activations not in (None, form and form.activations):
                yield f"{path}.activations is {layer.activations}"


def _equal(first: Any, second: Any) -> bool:
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return np.array_equal(first, second)
    return bool(first == second)


def _code(value: Any) -> Any:
    """What can be compared of a value that is made anew in each build."""
    if isinstance(value, functools.partial):
        return _code(value.func)
    return getattr(value, "__code__", type(value).__qualname__)


def _describe(path: str, ours: Any, theirs: Any) -> str:
    if dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        for name, value in vars(theirs).items():
            if not _equal(getattr(ours, name), value):
                return _describe(f"{path}.{name}", getattr(ours, name), value)
    return f"{path} is {ours!r:.80}, not {theirs!r:.80}"
