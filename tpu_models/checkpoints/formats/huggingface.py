"""Between the tensors of a Hugging Face checkpoint and a model's weights, in both directions."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from quantization import formats
from quantization.lazy import decoded
from quantization.tensor import QuantizedTensor, Stored, Weight
from tpu_models import models
from tpu_models.checkpoints.checkpoint import (
    Config,
    Dialect,
    Opened,
    create,
    declared_dtype,
    main_dtype,
    unquantized,
    with_values,
)
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import mapped_shapes
from tpu_models.models import heads
from tpu_models.models.architecture import Architecture
from weight_mapping import Ignore, Rule, arrays
from weight_mapping.errors import CheckpointError
from weight_mapping.planning import Link, Plan, plan, plan_export, prefixed
from weight_mapping.rules import Relation
from weight_mapping.tensor import Tensor

_HEAD = "lm_head.weight"
_EMBEDDING = "embed_tokens.weight"
SPARE_BIAS = Ignore(r".*\.bias", why="quantizers write a bias of zeros where the layer has none")
_log = logging.getLogger("tpu_models")


def read(config: Config, stored: Mapping[str, Tensor], dtype: str, *, compare: bool = True) -> Opened:
    """Map every tensor. No values are read, except to `compare` a tied head and spare biases."""
    architecture = models.find(config)
    form = formats.find(config)
    tensors, extras = form.decode(stored) if form else (dict(stored), {})
    stored_dtype = main_dtype(tensors.values(), declared_dtype(config))
    model = create(config, dtype, stored_dtype)
    options = architecture.prefixes
    if getattr(model, "lm_head", None) is not None and _is_body_only(tensors):
        return read(heads.without_head(config), stored, dtype, compare=compare)

    tied = {}
    head_only = False
    if (
        getattr(model, "lm_head", False) is None
        and model.task == "generate"
        and (names := _head_names(tensors, architecture))
    ):
        head, embedding = names
        head_only = embedding not in tensors
        if head_only or _same(tensors[head], tensors[embedding], compare):
            tensors.setdefault(embedding, tensors.pop(head))
            tied = {head: embedding}
        else:
            _log.warning(
                f"The config ties the embeddings, but {head} differs from {embedding}: both are used."
            )
            config = with_values(config, tie_word_embeddings=False)
            model = create(config, dtype, stored_dtype)

    found = {name: tensor.shape for name, tensor in tensors.items()}
    rules = (*architecture.rules_for(model.config), *([SPARE_BIAS] if form else []))
    mapping = plan(rules, mapped_shapes(model), found, options)
    spare: dict[str, Any] = {
        name: tensors[name] for name, why in mapping.ignored.items() if why == SPARE_BIAS.why
    }
    if compare:
        _require_zero(spare)
    extras |= spare
    weights = mapped(mapping, tensors)
    ignored: dict[str, Any] = {name: tensors[name] for name in mapping.ignored if name not in spare}
    like = {link.sources[0]: link.shape for link in mapping.links}
    dialect = Dialect(mapping.prefixes, like, tied, head_only)
    return Opened(
        config,
        model,
        weights,
        stored_dtype,
        dialect,
        form.encode(ignored, extras) if form else ignored,
        extras,
    )


def export(opened: Opened) -> tuple[Config, dict[str, Tensor]]:
    """The config and the tensors that transformers loads. They are the source's, if nothing has changed."""
    config = opened.config
    dialect = opened.dialect
    form = formats.find(config)
    weights, keeps_format = quantize.exportable(opened.model, opened.weights, form is not None)
    tensors: dict[str, Any] = {}
    for link in plan_of(opened).links:
        tensors |= sources(link, weights)
    for head, embedding in dialect.tied.items():
        tensors[head] = tensors.pop(embedding) if dialect.head_only else tensors[embedding]
    if keeps_format:
        return config, (
            form.encode(tensors, opened.extras) if form else tensors
        ) | opened.ignored | opened.extras
    return unquantized(config), tensors | {
        name: decoded(each, jnp.dtype(opened.dtype)) for name, each in left_out(opened).items()
    }


def mapped(mapping: Plan, tensors: Mapping[str, Any]) -> dict[str, Weight]:
    """The weights that a plan makes of a checkpoint's tensors."""
    weights: dict[str, Weight] = {}
    for link in mapping.links:
        weights.update(zip(link.targets, _through(link.load, link.sources, tensors), strict=True))
    return weights


def left_out(opened: Opened) -> Mapping[str, Any]:
    """The tensors that the model has no use for, each quantized one joined with its scales."""
    modules = {name.rpartition(".")[0] for name in opened.ignored}
    extras = {name: each for name, each in opened.extras.items() if name.rpartition(".")[0] in modules}
    form = formats.find(opened.config)
    return form.decode(opened.ignored | extras)[0] if form else opened.ignored


def plan_of(opened: Opened) -> Plan:
    """How the model's parameters relate to the tensors of its dialect."""
    config = opened.config
    model = opened.model
    dialect = opened.dialect
    rules = models.find(config).rules_for(model.config)
    if formats.find(config):  # With no checkpoint to follow: quantized ones store each expert apart.
        rules = sorted(rules, key=lambda rule: not (isinstance(rule, Rule) and Relation(rule).stacked))
    return plan_export(rules, mapped_shapes(model), dialect.like, [dialect.prefixes])


def sources(link: Link, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """What one use of a rule exports."""
    return dict(zip(link.sources, _through(link.export, link.targets, weights), strict=True))


def usual_dialect(config: Config) -> Dialect:
    """For a model with no checkpoint to follow. A config that nests its text model has the longest prefix."""
    options = models.find(config).prefixes
    return Dialect(
        max(options, key=lambda option: len(option[""])) if "text_config" in config else options[0]
    )


def _is_body_only(tensors: Mapping[str, Weight]) -> bool:
    """As embedding models are published: no head, and no prefix. A lost shard would leave the prefix."""
    return _EMBEDDING in tensors and _HEAD not in tensors


def _require_zero(biases: Mapping[str, Any]) -> None:
    for name, bias in biases.items():
        if arrays.materialize(bias).any():
            raise CheckpointError(
                f"{name} is not zero, but the config gives that layer no bias. Check that config.json and "
                "the weights come from the same model."
            )


def _head_names(tensors: Mapping[str, Weight], architecture: Architecture) -> tuple[str, str] | None:
    """The stored head's name, if there is one, and the embedding's."""
    table = next((rule.name for rule in architecture.renames if rule.to == _EMBEDDING), _EMBEDDING)
    pairs = [(prefixed(_HEAD, option), prefixed(table, option)) for option in architecture.prefixes]
    return max(
        (pair for pair in pairs if pair[0] in tensors), key=lambda pair: pair[1] in tensors, default=None
    )


def _same(head: Weight, embedding: Weight, compare: bool) -> bool:
    if isinstance(head, QuantizedTensor) or isinstance(embedding, QuantizedTensor):
        return False
    return arrays.equal(head, embedding) if compare else head.shape == embedding.shape


def _through(
    rearrange: Callable[[Sequence[Tensor]], list[Tensor]], names: Sequence[str], among: Mapping[str, Any]
) -> Sequence[Weight]:
    """Rearrange weights. The codes, scales and zero points of quantized ones each go the same way."""
    weights = [among[name] for name in names]
    parts = [weight.parts if isinstance(weight, Stored) else {} for weight in weights]
    for name, own in zip(names, parts, strict=True):
        if own.keys() != parts[0].keys():
            raise CheckpointError(f"{names[0]} and {name} form one tensor, but are not quantized alike.")
    if not parts[0]:
        return rearrange(weights)
    columns = [rearrange([own[key] for own in parts]) for key in parts[0]]
    return [Stored(**dict(zip(parts[0], row, strict=True))) for row in zip(*columns, strict=True)]
