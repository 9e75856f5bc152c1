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

from tpu_models import models
from tpu_models.checkpoints import from_device
from tpu_models.checkpoints.formats.peft import (
    Adapter,
    Finetune,
    adaptable,
    linears,
    peft_name,
    read_finetune,
    to_theirs,
    write_finetune,
)
from tpu_models.checkpoints.meshes import bytes_per_device
from tpu_models.checkpoints.variables import mapped_shapes, modules, variables
from tpu_models.interpret.paths import near
from tpu_models.layers.linear import Embedding, GroupedLinear, LearnedPositions, Linear, Matrix
from tpu_models.layers.lora import LoRA
from tpu_models.layers.moe import Router
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Frozen, Quantized
from tpu_models.training import base_weights
from tpu_models.training.base_weights import EMBEDDING, HEAD, beside, split_of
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
    """Give layers float32 adapters, of the type `nnx.LoRAParam`. They start with no effect.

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
    random = np.random.default_rng(seed)
    finetune = Finetune()
    for path, layer in _targeted(model, targets).items():
        if layer.lora is not None:
            raise ConfigError(f"{path} already has an adapter. Choose other targets, or `merge_lora` first.")
        rows, columns = layer.weight.get_value().shape
        # PEFT's distributions.
        if isinstance(layer, Embedding):
            a = np.zeros((rank, rows))
            b = random.standard_normal((columns, rank))
        else:
            a = random.uniform(-1, 1, (rank, columns)) / math.sqrt(columns)
            b = np.zeros((rows, rank))
        finetune.adapters[path] = Adapter(a.astype("f"), b.astype("f"), float(alpha / rank))
    _attach(model, finetune)


def save_lora(model: Any, folder: hub.Source) -> None:
    """Write the adapters in PEFT's format, in place of any there. With several hosts, each calls this.

    Any other weight that differs from the model's source is written with them.
    """
    found = {path: layer.lora for path, layer in _adapted(model).items()}
    for part in ("magnitude", "bias"):
        if len({getattr(lora, part) is None for lora in found.values()}) > 1:
            raise ConfigError(f"Only some adapters have a {part}, which PEFT's format cannot hold.")
    values = {
        path: variable.get_value()
        for path, (_, variable) in variables(model).items()
        if isinstance(variable, nnx.Param | Frozen)
    }
    if isinstance(jax.tree.leaves(model.embed_tokens.weight)[0], jax.ShapeDtypeStruct):
        raise ConfigError("An abstract model has no values to save.")

    def write(lazy: Mapping[str, Any]) -> None:
        finetune = Finetune()
        for path, lora in found.items():
            finetune.adapters[path] = Adapter(lazy[f"{path}.lora.a"], lazy[f"{path}.lora.b"], lora.scale)
            if lora.magnitude is not None:
                finetune.magnitudes[path] = lazy[f"{path}.lora.magnitude"]
            if lora.bias is not None:
                finetune.biases[path] = lazy[f"{path}.lora.bias"]
        _add_trained(finetune, model, {path: each for path, each in lazy.items() if ".lora." not in path})
        if model.origin:
            shapes = mapped_shapes(model)
            to_theirs(finetune, models.find(model.origin.config).renames, shapes, lazy)
        write_finetune(folder, finetune, model.origin)

    from_device.with_weights(values, write)


def load_lora(model: Any, folder: hub.Source) -> None:
    """Replace the model's adapters, if it has any, with the fine-tune in a PEFT folder or hub repository.

    Base weights that the fine-tune replaces are kept aside, and the next call puts them back.
    """
    modules(model)  # Refuses what is no model.
    finetune = read_finetune(folder, model, base_weights.base_config(model).vocab_size)
    base_weights.check(model, finetune)
    base_weights.restore(model)
    base_weights.apply(model, finetune)
    for layer in adaptable(model).values():
        layer.lora = None
    _attach(model, finetune)


def merge_lora(model: Any) -> None:
    """Add the adapters into the weights, and remove them.

    A quantized layer becomes a float one: rounding the sum again would erase most of a small adapter.
    """
    layers = _adapted(model, required=getattr(model, "displaced", None) is None)
    before = bytes_per_device(model, {})
    decoded = [path for path, layer in layers.items() if isinstance(layer.weight, Quantized)]
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(layers)):
        raise ConfigError("An abstract model has no values to merge.")
    for path, layer in layers.items():
        if layer.lora.bias is not None and getattr(layer, "bias", None) is None:
            raise ConfigError(f"The adapter of {path} has a bias, and the layer has none to merge it into.")
    if model.embed_tokens.lora is not None and model.lm_head is None:  # The head must not change with it.
        model.lm_head = nnx.data(base_weights.separate_head(model))
        model.config = dataclasses.replace(model.config, tie_word_embeddings=False)
    for path, layer in layers.items():
        dtype = model.embed_tokens.dtype if path in decoded else layer.weight.dtype
        weight = layer.merged().T if isinstance(layer, Embedding) else layer.merged()
        layer.weight = nnx.Param(beside(layer.weight, weight.astype(dtype)), spec=layer.weight.spec)
        if isinstance(layer, Linear) and layer.bias is not None and layer.lora.bias is not None:
            bias = layer.bias[...] + layer.lora.scale * layer.lora.bias[...]
            layer.bias.set_value(beside(layer.bias, bias.astype(layer.bias.dtype)))
        layer.lora = layer.input_order = layer.activations = None
    if decoded:
        model.quantization = base_weights.report_of_decoding(model, decoded, before)
    if model.displaced is not None:
        del model.displaced


def _add_trained(finetune: Finetune, model: Any, weights: Mapping[str, Any]) -> None:
    """Add the base weights that have changed, in a form that PEFT loads."""
    owners = modules(model)
    for parameter in base_weights.changed(model, weights):
        path, _, name = parameter.rpartition(".")
        owner = owners[path]
        if isinstance(owner, GroupedLinear) or (isinstance(owner, Linear) and not owner.adaptable):
            raise ConfigError(
                f"{fold(parameter)} differs from the model's source, and `save_lora` cannot write routed "
                "experts or convolutions. Call `merge_lora`, and save the whole model with `save`."
            )
        finetune.weights[parameter] = weights[parameter]
        if (
            name == "weight"
            and isinstance(owner, Matrix | RMSNorm | LearnedPositions)
            and path not in finetune.adapters
        ):
            finetune.copies.add(path)
            if f"{path}.bias" in weights:  # PEFT needs all of a copy's parameters.
                finetune.weights[f"{path}.bias"] = weights[f"{path}.bias"]
    # PEFT writes into a tied table in place, which changes both ends, unless the end is a copy.
    if EMBEDDING in finetune.weights and model.lm_head is None:
        finetune.weights[HEAD] = weights[EMBEDDING]
        if "embed_tokens" in finetune.copies:
            finetune.copies.add("lm_head")
    elif EMBEDDING in finetune.weights and "embed_tokens" not in finetune.copies and HEAD in weights:
        finetune.weights[HEAD] = weights[HEAD]
        if "lm_head" not in finetune.adapters:
            finetune.copies.add("lm_head")


def _adapted(model: Any, required: bool = True) -> dict[str, Linear | Embedding]:
    found = {path: layer for path, layer in adaptable(model).items() if layer.lora is not None}
    if required and not found:
        if getattr(model, "displaced", None) is not None:
            raise ConfigError("The model's fine-tune lies wholly in its weights. Write them with `save`.")
        raise ConfigError("The model has no adapters. Add some with `add_lora` or `load_lora`.")
    return found


def _targeted(model: Any, targets: Any) -> dict[str, Linear | Embedding]:
    layers = adaptable(model)
    if targets == "all-linear":
        return {path: layer for path, layer in linears(model).items() if path != "lm_head"}
    weighted = [path for path, module in modules(model).items() if isinstance(module, Matrix | Router)]
    names = {path: (path, peft_name(path, model.origin)) for path in (*weighted, "lm_head")}
    chosen: set[str] = set()
    faults = []
    for target, regex in _regexes(targets).items():
        found = {path for path in names if any(map(regex.fullmatch, names[path]))}
        chosen |= found & layers.keys()
        if not found:
            faults.append(f"{target!r} matches no linear layer. {near(target, layers)}")
        elif others := sorted({fold(path) for path in found - layers.keys()}):
            faults.append(
                f"{target!r} names {', '.join(others)}, but a tied head, convolutions, routers and routed "
                "experts take no new adapters."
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


def _attach(model: Any, finetune: Finetune) -> None:
    layers = adaptable(model)
    for path, (a, b, scale) in finetune.adapters.items():
        layer = layers[path]
        order = -1 if isinstance(layer, Embedding) else 1  # Its table is `[in, out]`.
        outputs, inputs = split_of(layer.weight)[::order]
        vectors = {
            name: beside(layer.weight, found[path], (outputs,))
            for name, found in (("magnitude", finetune.magnitudes), ("bias", finetune.biases))
            if path in found
        }
        a = beside(layer.weight, a, (None, inputs))
        b = beside(layer.weight, b, (outputs, None))
        layer.lora = LoRA(a, b, scale, layer.weight.spec.axes[::order], **vectors)
