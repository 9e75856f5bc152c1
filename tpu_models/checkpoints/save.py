"""Saving a live model."""

import dataclasses
import logging
from typing import Any

from quantization.tensor import QuantizedTensor, Weight
from tpu_models.checkpoints import from_device, writer
from tpu_models.checkpoints.checkpoint import Config, Opened, Origin, declaring, main_dtype
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.faithful import config_of
from tpu_models.checkpoints.formats import huggingface
from tpu_models.checkpoints.formats.peft import adaptable
from tpu_models.checkpoints.load import open_folder
from tpu_models.checkpoints.variables import variables
from weight_mapping import arrays, hub
from weight_mapping.errors import CheckpointError, ConfigError

_log = logging.getLogger("tpu_models")


def save(model: Any, folder: hub.Source, format: str = "orbax", *, overwrite: bool = False) -> None:
    """Write a model that `load` returned, with its source's config and tokenizer, piece by piece.

    If the model spans hosts, every host calls this, and the first one writes.

    Args:
        model: Its present values are saved, quantized ones as they are.
        folder: A local path or a bucket's URL.
        format: `orbax`, or `safetensors` for a folder that transformers loads.
        overwrite: Replace a checkpoint that is already there, unless it is the model's own source.
    """
    writer.check_format(format)
    origin = getattr(model, "origin", None)
    if not isinstance(origin, Origin):
        raise ConfigError(f"`save` takes a model that `load` returned, not a {type(model).__name__}.")
    if any(layer.lora is not None for layer in adaptable(model).values()):
        raise ConfigError(
            "The model has adapters. Merge adapters into the weights with `merge_lora`, or save them by "
            "themselves with `save_lora`."
        )
    config = config_of(model)
    values = {path: variable.get_value() for path, (_, variable) in variables(model).items()}
    target = Destination.at(folder, overwrite)
    from_device.with_weights(values, lambda weights: _write(model, config, weights, target, format))


def _write(model: Any, config: Config, weights: dict[str, Weight], target: Destination, format: str) -> None:
    origin = model.origin
    target.check(origin.folder)
    specs = {path: getattr(variable, "spec", None) for path, (_, variable) in variables(model).items()}
    exact = {path for path, spec in specs.items() if spec and spec.exact}
    dtype = main_dtype((weight for path, weight in weights.items() if path not in exact), origin.dtype)
    if source := _reopen(origin):
        opened = dataclasses.replace(source, config=config, model=model, weights=weights, dtype=dtype)
        if model.lm_head is not None:  # Adapters may have untied it.
            opened.dialect = dataclasses.replace(source.dialect, tied={}, head_only=False)
    else:
        opened = Opened(config, model, weights, dtype, huggingface.usual_dialect(config))
    if source and source.dtype == dtype:
        opened.weights |= {path: _narrowed(weights[path], source.weights[path]) for path in exact}
    else:
        opened.config = declaring(opened.config, dtype)
    writer.write(opened, target, format, origin.folder if source else None, writer.Budget())


def _reopen(origin: Origin) -> Opened | None:
    """The source, for its dialect and for the tensors that the model does not hold."""
    try:
        source = open_folder(origin.folder, "auto", origin.weights, origin.overrides)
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
