"""Saving a live model."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
import qwix

from quantization.tensor import QuantizedTensor, Stored, Weight
from tpu_models.checkpoints import huggingface, writing
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.loading import open_folder
from tpu_models.checkpoints.opened import Opened, Origin, create, declaring, main_dtype
from tpu_models.checkpoints.variables import mapped_shapes, variables
from weight_mapping import arrays, hub
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.files import as_path
from weight_mapping.planning import fold
from weight_mapping.tensor import Index

_log = logging.getLogger("tpu_models")


def save(model: Any, folder: hub.Source, format: str = "orbax", *, overwrite: bool = False) -> None:
    """Write a model that `load` returned, with its source's config and tokenizer, piece by piece.

    Args:
        model: Its present values are saved, quantized ones as they are.
        folder: A local path or a bucket's URL.
        format: `orbax`, or `safetensors` for a folder that transformers loads.
        overwrite: Replace a checkpoint that is already there, unless it is the model's own source.
    """
    writing.check_format(format)
    origin = getattr(model, "origin", None)
    if not isinstance(origin, Origin):
        raise ConfigError(f"`save` takes a model that `load` returned, not a {type(model).__name__}.")
    owners = variables(model)
    _require_canonical(model, origin)
    weights = {path: _live(path, variable.get_value()) for path, (_, variable) in owners.items()}
    target = Destination(as_path(folder), overwrite)
    target.check(origin.folder)

    source = _reopen(origin)
    exact = {
        path
        for path, (_, variable) in owners.items()
        if getattr(variable, "spec", None) and variable.spec.exact
    }
    dtype = main_dtype((weight for path, weight in weights.items() if path not in exact), origin.dtype)
    if source is None:
        opened = Opened(origin.config, model, weights, dtype, huggingface.usual_dialect(origin.config))
    else:
        opened = dataclasses.replace(source, model=model, weights=weights, dtype=dtype)
        if source.dtype == dtype:
            weights |= {path: _narrowed(weights[path], source.weights[path]) for path in exact}
    if source is None or source.dtype != dtype:
        opened.config = declaring(opened.config, dtype)
    writing.write(opened, target, format, origin.folder if source else None, writing.Budget())


@dataclasses.dataclass(frozen=True, eq=False)
class _OnDevices:
    """A JAX array as a `Tensor`, which never gathers more than is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shards: list[tuple[Index, Any]]

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        result = arrays.empty(arrays.extent(index), self.dtype)
        for held, data in self.shards:
            part = arrays.overlap(held, index)
            if all(size > 0 for size in arrays.extent(part)):
                # On a CPU this is a view. Elsewhere JAX would keep the host's copy of the whole shard.
                view = np.asarray(data) if data.device.platform == "cpu" else data
                piece = np.asarray(view[arrays.relative(part, held)])
                arrays.copy(arrays.view(result, arrays.relative(part, index)), piece)
        return result


def _live(path: str, value: Any) -> Any:
    if isinstance(value, qwix.QArray):
        return Stored(*(_live(path, part) for part in jax.tree.leaves(value)))
    if isinstance(value, np.ndarray):
        value = jax.device_put(value)
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer) or value.is_deleted():
        raise ConfigError(
            f"{path} holds no values that can be saved: the model is abstract, packed for an engine, being "
            "traced, or was donated to a jitted function."
        )
    if not value.is_fully_addressable:
        raise ConfigError(f"{path} is spread over several hosts, and `save` runs on one. Gather it first.")
    shards = [
        (arrays.bounded(s.index, value.shape), s.data) for s in value.addressable_shards if not s.replica_id
    ]
    return _OnDevices(value.shape, value.dtype, shards)


def _require_canonical(model: Any, origin: Origin) -> None:
    expected = mapped_shapes(create(origin.config, "auto", origin.dtype))
    found = mapped_shapes(model)
    if changed := sorted({fold(path) for path, _ in expected.items() ^ found.items()}):
        raise ConfigError(
            f"The model no longer has the parameters that its config describes ({', '.join(changed[:4])}), "
            "so it could not be loaded again. Merge adapters into the weights, or save them by themselves."
        )


def _reopen(origin: Origin) -> Opened | None:
    """The source, for its dialect and for the tensors that the model does not hold."""
    try:
        source = open_folder(origin.folder, "auto", origin.weights)
        if source.config == origin.config:
            return source
        fault = "Its config has changed."
    except CheckpointError as error:
        fault = str(error)
    _log.warning(
        f"Saving without the tokenizer or any ignored tensors of the model's source, {origin.folder}. {fault}"
    )
    return None


def _narrowed(weight: Any, original: Weight) -> Weight:
    """A weight that is held in float32, in its source's dtype if that loses nothing."""
    if isinstance(weight, QuantizedTensor) or isinstance(original, QuantizedTensor):
        return weight
    narrow = arrays.cast(weight, original.dtype)
    return narrow if arrays.equal(narrow, weight) else weight
