"""Fitting an abstract model to quantized weights: those of a published format, or those of a recipe.

Weights are keyed by their dotted paths. Nothing here reads one.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from quantization import recipes, views
from quantization.formats import Format
from quantization.lazy import Quantizing, decoded, packed_bytes
from quantization.noise import random_weight
from quantization.report import Match, Report, summarize
from quantization.rounding import Scheme
from quantization.rules import DENSE_OPS, GROUPED_OPS, Rule
from quantization.tensor import INT8, Activations, QuantizedTensor, Stored, Weight
from tpu_models.checkpoints import variables
from tpu_models.layers.linear import Embedding, GroupedLinear, Matrix
from tpu_models.layers.params import Frozen, Quantized, Spec
from weight_mapping.arrays import extent, materialize
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.tensor import Index, Tensor

logger = logging.getLogger("tpu_models")
Weights = Mapping[str, Weight]


def matrices(model: nnx.Module) -> dict[str, Matrix]:
    """The layers that can be quantized, by dotted path."""
    return {path: module for path, module in variables.modules(model).items() if isinstance(module, Matrix)}


def imitate(
    model: nnx.Module,
    weights: Weights,
    format: Format,
    source_name: Callable[[str], str],
    deviation: Callable[[str], float] = lambda _: 0.02,
    seed: int = 0,
) -> dict[str, Weight]:
    """Put random weights in `format` wherever its config would quantize, for a model with no checkpoint."""
    result = dict(weights)
    for path, layer in matrices(model).items():
        name = f"{path}.weight"
        if not isinstance(layer, Embedding) and (layout := format.layout(source_name(name))):
            result[name] = random_weight(
                name, weights[name].shape, layer.input_axis, layout, deviation(name), seed
            )
    return result


def adopt(
    model: Any,
    weights: Weights,
    format: Format | None,
    record: Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
) -> dict[str, Weight]:
    """Make the model ready for weights that are quantized already. `exact` drops the format's activations."""
    result = dict(weights)
    layers = matrices(model)
    for name, weight in weights.items():
        if not isinstance(weight, QuantizedTensor):
            continue
        path = name.removesuffix(".weight")
        if isinstance(weight, Stored) and weight.order is not None:
            result[f"{path}.input_order"] = _drop_output_axis(weight.order)
            result[name] = weight = dataclasses.replace(weight, order=None)
        order: Any = result.get(f"{path}.input_order")
        if path not in layers:  # Routers stay float, even if the publisher thought otherwise.
            result[name] = _floats(weight, result.pop(f"{path}.input_order", None), np.float32)
            continue
        layer = layers[path]
        rounds = format is not None and not exact and weight.abstract.qvalue.dtype == INT8
        _hold(layer, weight, format.activations if format and rounds else None)
        if order is not None:
            spec = Spec((*layer.weight.spec.axes[: len(order.shape) - 1], None))
            layer.input_order = Frozen(jax.ShapeDtypeStruct(order.shape, order.dtype), spec=spec)
    if record is not None:
        try:
            model.quantization = Report.from_dict(record["report"])
            for path, how in record["activations"].items():
                layers[path].activations = Activations(**how) if how else None
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"The checkpoint's record of its recipe is damaged ({error!r}).") from None
    return result


def apply(model: Any, weights: Weights, recipe: recipes.Source) -> dict[str, Weight]:
    """Quantize by a recipe, lazily, and leave a report in `model.quantization`."""
    recipe = recipes.resolve(recipe)
    layers = matrices(model)
    result = dict(weights)
    matches = []
    regrouped: dict[tuple[int, int, int], list[str]] = {}
    for rule, paths in zip(recipe.rules, _assign(model, recipe), strict=True):
        for path in paths if rule.weight_qtype else ():
            layer = layers[path]
            name = f"{path}.weight"
            inputs = weights[name].shape[layer.input_axis]
            scheme = rule.scheme(inputs, recipe.scale_dtype)
            if scheme.group != rule.group(inputs):
                regrouped.setdefault((rule.group(inputs), inputs, scheme.group), []).append(path)
            weight = weights[name]
            if not (isinstance(weight, QuantizedTensor) and _conforms(weight, layer.input_axis, scheme)):
                result[name] = weight = Quantizing(decoded(weight), layer.input_axis, scheme, name)
            _hold(layer, weight, rule.activations(inputs))
        names = [f"{path}.weight" for path in paths if path in layers]
        before, after = (sum(packed_bytes(state[name]) for name in names) for state in (weights, result))
        matches.append(Match(tuple(paths), before, after))
    notes = tuple(
        f"Groups of {asked} do not divide {inputs} inputs, so these use "
        f"{'one scale per channel' if used == inputs else f'groups of {used}'}: {summarize(paths)}"
        for (asked, inputs, used), paths in regrouped.items()
    )
    before, after = (sum(map(packed_bytes, state.values())) for state in (weights, result))
    model.quantization = Report(recipe, tuple(matches), before, after, notes)
    logger.log(logging.WARNING if notes else logging.INFO, "%s", model.quantization)
    return result


def record(model: nnx.Module) -> dict[str, Any] | None:
    """What a checkpoint must store, beside the weights, for `adopt` to restore a recipe's effect."""
    report: Report | None = getattr(model, "quantization", None)
    if report is None:
        return None
    decided = {
        path
        for rule, match in zip(report.recipe.rules, report.matches, strict=True)
        for path in match.layers
        if rule.weight_qtype
    }
    activations = {
        path: layer.activations and dataclasses.asdict(layer.activations)
        for path, layer in matrices(model).items()
        if path in decided or layer.activations
    }
    return {"report": report.to_dict(), "activations": activations}


def exportable(model: nnx.Module, weights: Weights, published: bool = True) -> tuple[dict[str, Weight], bool]:
    """Weights for a safetensors folder, and whether they are still in the source's format.

    transformers has no format for a recipe's weights, so it gets the values that they stand for.
    """
    result = dict(weights)
    quantized = any(isinstance(weight, QuantizedTensor) for weight in weights.values())
    keeps_format = getattr(model, "quantization", None) is None and (published or not quantized)
    dtype = next(
        (layer.dtype for layer in matrices(model).values() if isinstance(layer, Embedding)), np.float32
    )
    for name, weight in weights.items():
        if isinstance(weight, QuantizedTensor):
            order: Any = result.pop(name.removesuffix("weight") + "input_order", None)
            if not keeps_format:
                result[name] = _floats(weight, order, dtype)
            elif order is not None and isinstance(weight, Stored):
                shape = (1, *order.shape) if len(order.shape) == 1 else (*order.shape, 1)
                result[name] = dataclasses.replace(weight, order=views.reshaped(order, shape))
    if not keeps_format:
        logger.warning(
            "transformers cannot load a recipe's weights, so they are written decoded, as %s.", dtype
        )
    return result, keeps_format


def _assign(model: nnx.Module, recipe: recipes.Recipe) -> list[list[str]]:
    """The layers that each rule decides."""
    modules = variables.modules(model)
    ops = {
        path: GROUPED_OPS if isinstance(module, GroupedLinear) else DENSE_OPS
        for path, module in modules.items()
        if isinstance(module, Matrix)
    }
    left = dict(ops)
    result = []
    for number, rule in enumerate(recipe.rules, 1):
        paths = _sparing_towers(model, rule, ops, [path for path in left if rule.matches(path, left[path])])
        for path in paths:
            del left[path]
        if not paths:
            others = [
                p for p, m in modules.items() if p not in ops and hasattr(m, "weight") and rule.matches(p, ())
            ]
            if not others or rule.weight_qtype:
                label = f"Rule {number} of the recipe {recipe.name or ''}".rstrip()
                raise ConfigError(
                    f"{label} ({rule.module_path!r}) matches nothing: {_why(rule, ops, others)}."
                )
            paths = others  # It asks that they stay float, as they do.
        result.append(paths)
    return result


def _sparing_towers(
    model: nnx.Module, rule: Rule, ops: Mapping[str, tuple[str, ...]], paths: list[str]
) -> list[str]:
    """A vision tower stays float unless the rule spells its name, or matches nothing but towers."""
    towers = getattr(model, "towers", ())
    if not any(path.partition(".")[0] not in towers and rule.matches(path, ops[path]) for path in ops):
        return paths
    spared = [name for name in towers if name not in rule.module_path]
    return [path for path in paths if path.partition(".")[0] not in spared]


def _why(rule: Rule, ops: Mapping[str, tuple[str, ...]], others: list[str]) -> str:
    if any(rule.matches(path, ops[path]) for path in ops):
        return "earlier rules take all its layers, since the first match wins"
    if others:
        return f"routers and norms always stay float ({summarize(others)})"
    if rule.op_names and set(rule.op_names) <= set(GROUPED_OPS) and GROUPED_OPS not in ops.values():
        return "it is for routed experts, and this model has none"
    return (
        f"module_path must match a layer's whole path, and op_names its op. The layers are {summarize(ops)}"
    )


def _conforms(weight: QuantizedTensor, axis: int, scheme: Scheme) -> bool:
    """Whether quantizing again could only lose precision."""
    held = weight.abstract
    alike = held.qvalue.dtype == scheme.codes and held.scale_tile_shape[axis] == scheme.group
    return alike and scheme.method == "absmax"


def _hold(layer: Matrix, weight: QuantizedTensor, activations: Activations | None) -> None:
    layer.weight = Quantized(weight.abstract, spec=layer.weight.spec)
    layer.activations = activations


def _drop_output_axis(order: Tensor) -> Tensor:
    """`[1, in]` becomes `[in]`, and `[E, in, 1]` becomes `[E, in]`."""
    return views.reshaped(order, order.shape[1:] if len(order.shape) == 2 else order.shape[:2])


def _floats(weight: QuantizedTensor, order: Any, dtype: np.typing.DTypeLike) -> Tensor:
    """Decode a weight, with its inputs (axis 1) back in the layer's own order."""
    values = decoded(weight, dtype)
    if order is None:
        return values

    def compute(index: Index) -> np.ndarray:
        part = values.read((index[0], slice(0, weight.shape[1]), *index[2:]))
        if len(index) == 2:
            return part[:, np.argsort(materialize(order))[index[1]]]
        positions = np.argsort(materialize(order, (index[0], slice(None))))[:, index[1]]
        return part[np.arange(extent(index)[0])[:, None], positions]

    return views.View(values.shape, values.dtype, compute)
