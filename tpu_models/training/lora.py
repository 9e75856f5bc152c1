"""Adding, saving, loading and merging LoRA adapters. All change the model in place, or not at all."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from quantization.recipes import Recipe
from quantization.report import Match, Report, summarize
from quantization.rules import Rule
from tpu_models.checkpoints import from_device
from tpu_models.checkpoints.formats.peft import (
    Adapter,
    linear_shapes,
    linears,
    peft_name,
    read_adapter,
    write_adapter,
)
from tpu_models.checkpoints.meshes import bytes_per_device
from tpu_models.checkpoints.variables import modules
from tpu_models.interpret.paths import near
from tpu_models.layers.linear import Linear, Matrix
from tpu_models.layers.lora import LoRA
from tpu_models.layers.moe import Router
from tpu_models.layers.params import Quantized
from weight_mapping import hub
from weight_mapping.errors import ConfigError
from weight_mapping.planning import fold

_MAX_RANK = 4096
_log = logging.getLogger("tpu_models")


def add_lora(
    model: Any,
    rank: int = 8,
    targets: str | Iterable[str] = "all-linear",
    alpha: float | None = None,
    seed: int = 0,
) -> None:
    """Give linear layers float32 adapters, of the type `nnx.LoRAParam`. They start with no effect.

    Args:
        model: Its weights may be quantized or sharded.
        rank: The width of each adapter.
        targets: As in PEFT: a list of the ends of paths, one regex for the whole path, or `all-linear`,
            which is every linear layer but the head.
        alpha: An adapter's term is scaled by `alpha / rank`. By default that is 1.
        seed: For the random half of each adapter.
    """
    alpha = rank if alpha is None else alpha
    if not isinstance(rank, Integral) or not 1 <= rank <= _MAX_RANK:
        raise ConfigError(f"`rank` must be a whole number from 1 to {_MAX_RANK}, not {rank!r}.")
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise ConfigError(f"`alpha` must be a positive number, not {alpha!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise ConfigError(f"`seed` must be a whole number from 0, not {seed!r}.")
    random, adapters = np.random.default_rng(seed), {}
    for path, layer in _targeted(model, targets).items():
        if layer.lora is not None:
            raise ConfigError(f"{path} already has an adapter. Choose other targets, or `merge_lora` first.")
        outputs, inputs = layer.weight.get_value().shape
        a = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)  # PEFT's distribution.
        adapters[path] = Adapter(a.astype("f"), np.zeros((outputs, rank), "f"), float(alpha / rank))
    _attach(linears(model), adapters)


def save_lora(model: Any, folder: hub.Source) -> None:
    """Write the adapters in PEFT's format, in place of any there. With several hosts, each calls this."""
    found = {path: layer.lora for path, layer in _adapted(model).items()}
    values = {f"{path}.{x}": getattr(lora, x).get_value() for path, lora in found.items() for x in "ab"}

    def write(lazy: Mapping[str, Any]) -> None:
        adapters = {p: Adapter(lazy[f"{p}.a"], lazy[f"{p}.b"], lora.scale) for p, lora in found.items()}
        write_adapter(folder, adapters, model.origin)

    from_device.with_weights(values, write)


def load_lora(model: Any, folder: hub.Source) -> None:
    """Replace the model's adapters, if it has any, with those in a PEFT folder or hub repository."""
    layers = linears(model)
    adapters = read_adapter(folder, linear_shapes(model))
    _attach(layers, adapters)
    for path in layers.keys() - adapters.keys():
        layers[path].lora = None


def merge_lora(model: Any) -> None:
    """Add the adapters into the weights, and remove them.

    A quantized layer becomes a float one: rounding the sum again would erase most of a small adapter.
    """
    layers, before = _adapted(model), bytes_per_device(model, {})
    decoded = tuple(path for path, layer in layers.items() if isinstance(layer.weight, Quantized))
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(layers)):
        raise ConfigError("An abstract model has no values to merge.")
    for path, layer in layers.items():
        dtype = model.embed_tokens.dtype if path in decoded else layer.weight.dtype
        weight = _beside(layer, layer.merged().astype(dtype), _split_of(layer))
        layer.weight = nnx.Param(weight, spec=layer.weight.spec)
        layer.lora = layer.input_order = layer.activations = None
    if decoded:
        _log.warning(
            note := f"Merging adapters turned these quantized layers into floats: {summarize(decoded)}"
        )
        # A report also tells `save` that the model has left the format that its config may name.
        report = getattr(model, "quantization", None) or Report(
            Recipe((Rule(),), "as published"), (Match(decoded, 0, 0),), before, before
        )
        after = bytes_per_device(model, {})
        model.quantization = dataclasses.replace(report, bytes_after=after, notes=(*report.notes, note))


def _adapted(model: Any) -> dict[str, Linear]:
    if not (found := {path: layer for path, layer in linears(model).items() if layer.lora is not None}):
        raise ConfigError("The model has no adapters. Add some with `add_lora` or `load_lora`.")
    return found


def _targeted(model: Any, targets: Any) -> dict[str, Linear]:
    layers = linears(model)
    if targets == "all-linear":
        return {path: layer for path, layer in layers.items() if path != "lm_head"}
    weighted = [path for path, module in modules(model).items() if isinstance(module, Matrix | Router)]
    names = {path: (path, peft_name(path, model.origin)) for path in (*weighted, "lm_head")}
    chosen, faults = set(), []
    for target, regex in _regexes(targets).items():
        found = {path for path in names if any(map(regex.fullmatch, names[path]))}
        chosen |= found & layers.keys()
        if not found:
            faults.append(f"{target!r} matches no linear layer. {near(target, layers)}")
        elif others := sorted({fold(path) for path in found - layers.keys()}):
            faults.append(
                f"{target!r} names {', '.join(others)}, but embeddings, a tied head, convolutions, routers "
                "and routed experts take no adapters."
            )
    if not chosen:
        raise ConfigError(" ".join(faults) or "`targets` is empty.")
    for fault in faults:
        _log.warning(fault)
    return {path: layer for path, layer in layers.items() if path in chosen}


def _regexes(targets: Any) -> dict[str, re.Pattern[str]]:
    try:
        if isinstance(targets, str) and not targets.isidentifier():
            return {targets: re.compile(targets)}
        ends = [targets] if isinstance(targets, str) else targets
        return {end: re.compile(r"(.*\.)?" + re.escape(end)) for end in ends}
    except (TypeError, re.error) as error:
        raise ConfigError(f"`targets` must be a list of names or one regex, not {targets!r:.80}.") from error


def _attach(layers: Mapping[str, Linear], adapters: Mapping[str, Adapter]) -> None:
    def make(layer: Linear, a: Any, b: Any, scale: float) -> LoRA:
        outputs, inputs = _split_of(layer)
        a, b = _beside(layer, a, (None, inputs)), _beside(layer, b, (outputs, None))
        return LoRA(a, b, scale, layer.weight.spec.axes)

    for path, lora in {path: make(layers[path], *adapter) for path, adapter in adapters.items()}.items():
        layers[path].lora = lora


def _split_of(layer: Linear) -> tuple[Any, ...]:
    """The mesh axes that split a layer's outputs, and its inputs."""
    codes = jax.tree.leaves(layer.weight)[0]
    return (*getattr(getattr(codes, "sharding", None), "spec", ()), None, None)[:2]


def _beside(layer: Linear, array: Any, split: tuple[Any, ...]) -> Any:
    """The array on the devices that hold the layer's weight."""
    codes = jax.tree.leaves(layer.weight)[0]
    where = getattr(codes, "sharding", None)
    if isinstance(where, NamedSharding):
        where = NamedSharding(where.mesh, PartitionSpec(*split))
    if isinstance(codes, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)
    # Committed only if the weight is, or a training step would compile again for its own results.
    return jax.device_put(array, where if getattr(codes, "committed", False) else None)
