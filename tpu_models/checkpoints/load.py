"""From a hub id or a folder to a model."""

import contextlib
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from quantization import formats, recipes
from quantization.tensor import QuantizedTensor, Stored
from tpu_models import models, sharding
from tpu_models.checkpoints import overrides
from tpu_models.checkpoints.checkpoint import Config, Opened, Origin, check_dtype
from tpu_models.checkpoints.formats import huggingface, orbax, synthetic
from tpu_models.checkpoints.meshes import default_mesh, scattered
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.to_device import abstract_on, fill, to_device
from tpu_models.checkpoints.towers import without_towers
from tpu_models.checkpoints.variables import variables
from weight_mapping import arrays, folder, hub
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.files import stamp

_WEIGHTS = ("checkpoint", "random", "abstract")


def load(
    source: hub.Source | Mapping[str, Any],
    dtype: Any = "auto",
    quantization: Any = None,
    mesh: Any = None,
    weights: str = "checkpoint",
    revision: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    language_model_only: bool = False,
    fsdp: bool = False,
    hf_overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Any:
    """Load a model, as a plain `nnx.Module`.

    Args:
        source: A hub id, a Hugging Face folder, or a folder that `save` or `tpu-models convert` wrote. For
            random or abstract weights, also the contents of a config.json as a dict.
        dtype: `float32`, `bfloat16` or `float16`. `auto` keeps float32 and runs all else in bfloat16.
        quantization: A recipe's name, a recipe file or a list of Qwix rules, applied while loading.
        mesh: A JAX mesh, or its sizes, such as `{"expert": 2, "model": 4}`. By default all devices.
        weights: `checkpoint`, or `random` or `abstract`, which need config.json alone.
        revision: A branch, tag or commit on the hub.
        calibration: A text file, on which GPTQ tunes the recipe's rounding.
        language_model_only: Leave the vision tower out, unread.
        fsdp: For training: also split the parameters over the mesh axes that split the batch.
        hf_overrides: Values in place of those in config.json. Fewer layers drop the later ones.
        seed: For random weights.
    """
    mesh = sharding.make_mesh(mesh)
    opened = open_model(
        source,
        dtype=dtype,
        quantization=quantization,
        weights=weights,
        revision=revision,
        calibration=calibration,
        language_model_only=language_model_only,
        hf_overrides=hf_overrides,
        seed=seed,
    )
    mesh = mesh or default_mesh(opened.model, fsdp)

    def spec(variable: Any) -> Any:
        return scattered(variable.spec) if fsdp else variable.spec

    if weights != "abstract":
        return fill(opened, lambda _, variable, weight: to_device(weight, spec(variable), mesh))
    for _, variable in variables(opened.model).values():
        variable.set_value(abstract_on(variable.get_value(), spec(variable), mesh))
    return opened.model


def open_model(
    source: hub.Source | Mapping[str, Any],
    *,
    dtype: Any = "auto",
    quantization: Any = None,
    weights: str = "checkpoint",
    revision: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    language_model_only: bool = False,
    hf_overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    cast: bool = True,
    admit_calibration: Callable[[int], None] | None = None,
) -> Opened:
    """Account for every tensor from the headers, and read none. Without `cast` each keeps its own dtype.

    `admit_calibration` hears how many bytes calibration will take, and may raise.
    """
    dtype = check_dtype(dtype)
    if weights not in _WEIGHTS:
        raise ConfigError(f"`weights` must be {', '.join(_WEIGHTS[:2])} or abstract, not {weights!r}.")
    if calibration is not None and (quantization is None or weights == "abstract"):
        raise ConfigError("Calibration tunes a recipe on real values: give a quantization, and weights.")
    recipe = None if quantization is None else recipes.resolve(quantization)
    changes = {} if hf_overrides is None else overrides.as_json(hf_overrides, "`hf_overrides`")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ConfigError(f"`seed` must be a whole number from 0 to {2**32 - 1}, not {seed!r:.80}.")
    if isinstance(source, Mapping):
        if weights == "checkpoint":
            raise ConfigError('A config has no weights. Give `weights="random"` with it.')
        source = overrides.folder_of(overrides.as_json(source, "The config"))
    path = hub.locate(source, revision, weights=False)
    if weights == "checkpoint" and hub.is_hub_id(source) and not hub.has_weights(path):
        # A config that cannot be used is refused before the download.
        open_folder(path, dtype, "abstract", changes)
        path = hub.locate(source, revision)
    opened = open_folder(path, dtype, weights, changes, int(seed))
    if language_model_only:
        opened = without_towers(opened, dtype)
    model = opened.model
    form = formats.find(opened.config)
    stored = opened.weights
    opened.weights = quantize.adopt(model, opened.weights, form, opened.record, exact=dtype == "float32")
    if recipe is not None and calibration is not None:
        from tpu_models.checkpoints.quantized import calibrate

        opened.weights = calibrate.apply(model, opened.weights, recipe, calibration, path, admit_calibration)
    elif recipe is not None:
        opened.weights = quantize.apply(model, opened.weights, recipe)
    if cast:
        _cast(opened)
    else:  # A model decodes a quantized router, and a copy of the checkpoint must not.
        for name, weight in stored.items():
            if isinstance(weight, Stored) and not isinstance(opened.weights[name], QuantizedTensor):
                opened.weights[name] = weight if weight.order is None else opened.weights[name]
    model.origin = Origin(
        path, opened.config, weights, opened.dtype if dtype == "auto" else dtype, changes, int(seed)
    )
    return opened


def open_folder(path: Path, dtype: str, weights: str, changes: Config, seed: int = 0) -> Opened:
    stamps = _stamps(path) if weights == "checkpoint" else {}
    config = folder.read_config(path)
    if weights != "random" and orbax.holds(path):
        opened = orbax.read(path, config, dtype)
    elif weights != "checkpoint":
        opened = synthetic.make(overrides.overridden(config, changes), dtype, seed)
    else:
        readable = overrides.overridden(config, overrides.as_stored(changes))
        models.find(readable)  # An unknown architecture matters more than any fault in its weights.
        opened = huggingface.read(readable, folder.read_tensors(path), dtype)
    if changes:
        opened = overrides.refitted(opened, overrides.overridden(opened.config, changes), dtype)
        overrides.require_known(changes, config, opened.model)
    opened.stamps = stamps
    return opened


def _stamps(path: Path) -> dict[Path, tuple[Any, ...]]:
    files = [path / name for name in folder.companion_names(path)]
    if orbax.holds(path):
        files += orbax.files(path)
    else:
        with contextlib.suppress(CheckpointError):  # Reading reports it, after any fault of the config.
            files += [path / name for name in folder.weight_files(path)]
    return {file: stamp(file) for file in files}


def _cast(opened: Opened) -> None:
    kept = huggingface.plan_of(opened).kept
    for path, (_, variable) in variables(opened.model).items():
        weight = opened.weights[path]
        value = variable.get_value()
        if isinstance(weight, QuantizedTensor) or weight.dtype == value.dtype:
            continue
        if path in kept:
            variable.set_value(jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(weight.dtype)))
        elif jnp.issubdtype(weight.dtype, jnp.floating) and weight.dtype.itemsize > 1:
            opened.weights[path] = arrays.cast(weight, value.dtype)
        else:
            raise CheckpointError(
                f"{path} is stored as {weight.dtype} with no scales. If the checkpoint is quantized, its "
                "config.json needs its quantization_config."
            )
