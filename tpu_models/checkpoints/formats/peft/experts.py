"""Adapters on routers and routed experts, as lazy differences of their weights."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantization import views
from tpu_models import models
from tpu_models.checkpoints.formats.peft import files
from tpu_models.checkpoints.formats.peft.files import Files
from tpu_models.checkpoints.variables import mapped_shapes, modules
from weight_mapping.errors import CheckpointError
from weight_mapping.planning import plan_export
from weight_mapping.tensor import Index, Tensor

_FUSED = ("gate_up_proj", "down_proj")
"""transformers' parameters, in the order in which PEFT wraps them."""
_SWAPS_SINCE = (0, 19)
"""Since then PEFT takes a fused parameter for `[expert, out, in]`, unless its module says otherwise."""


def router_delta(stored: Files, name: str, shape: tuple[int, ...]) -> Tensor:
    a, b = _factors(stored, name, shape)
    return views.View(shape, a.dtype, lambda index: b[index[0]] @ a[:, index[1]])


def deltas(stored: Files, name: str, path: str, model: Any) -> dict[str, Tensor]:
    """For the layer of experts that transformers calls `name`, by our parameters."""
    shapes = {
        f"{path}.{own}": shape
        for own, shape in mapped_shapes(modules(model)[path]).items()
        if own.endswith(".weight")
    }
    apart = [each for each in stored.layers if re.fullmatch(rf"{re.escape(name)}\.\d+\.\w+", each)]
    return _apart(stored, apart, path, shapes) if apart else _fused(stored, name, path, shapes, model)


def _factors(stored: Files, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    (a, b, scale), others = stored.adapter(name, shape)
    if others:
        raise CheckpointError(f"`use_dora` and `lora_bias` are not supported on {name}.")
    return a, b * np.float32(scale)


def _apart(
    stored: Files, names: list[str], path: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """transformers 4 has a linear layer for each expert."""
    found: dict[str, dict[int, tuple[np.ndarray, np.ndarray]]] = {}
    for name in names:
        _, expert, projection = name.rsplit(".", 2)
        target = f"{path}.{projection}.weight"
        if target not in shapes or int(expert) >= shapes[target][0]:
            raise CheckpointError(f"The adapter does not fit this model, which has no {name}.")
        a, b = _factors(stored, name, shapes[target][:0:-1])
        found.setdefault(target, {})[int(expert)] = a.T, b.T
    return {target: _products(factors, shapes[target]) for target, factors in found.items()}


def _fused(
    stored: Files, name: str, path: str, shapes: Mapping[str, tuple[int, ...]], model: Any
) -> dict[str, Tensor]:
    """One adapter holds those of all experts. Each further parameter wraps the one before as `base_layer`."""
    targets = stored.names("target_parameters")
    adapted = [each for each in _FUSED if any(f".{name}.{each}".endswith(f".{end}") for end in targets)]
    wrappers = [name + ".base_layer" * depth for depth in reversed(range(len(adapted)))]
    present = {each for each in stored.layers if each.replace(".base_layer", "") == name}
    rules = models.find(model.origin.config).rules_for(model.config)
    like = {f"{path}.{each}": () for each in _FUSED}
    links = {link.sources[0]: link for link in plan_export(rules, shapes, like).links}
    if present != set(wrappers) or not like.keys() <= links.keys():
        raise CheckpointError(f"The adapter's tensors for {name} are not those of its `target_parameters`.")
    swaps = _version(stored) >= _SWAPS_SINCE and not getattr(modules(model)[path], "is_transposed", False)
    found: dict[str, Tensor] = {}
    for parameter, wrapper in zip(adapted, wrappers, strict=True):
        link = links[f"{path}.{parameter}"]
        count, *sides = link.shape
        outputs, inputs = sides if swaps else sides[::-1]
        rank, scale = stored.rank_and_scale(f"{name}.{parameter}")
        parts = stored.layers[wrapper]
        wanted = {files.A: (count * rank, inputs), files.B: (outputs, rank * count)}
        files.require_shapes(f"{name}.{parameter}", parts, wanted)
        a_ERI = files.floats(name, parts[files.A]).reshape(count, -1, inputs)
        b_ORE = files.floats(name, parts[files.B]).reshape(outputs, -1, count) * np.float32(scale)
        factors = {
            e: (b_ORE[..., e], a_ERI[e]) if swaps else (a_ERI[e].T, b_ORE[..., e].T) for e in range(count)
        }
        found.update(zip(link.targets, link.load([_products(factors, link.shape)]), strict=True))
    return found


def _products(factors: Mapping[int, tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> Tensor:
    """A stack of the product of each expert's two factors, or of zeros where it has none."""

    def compute(index: Index) -> np.ndarray:
        experts, rows, columns = index
        result = np.zeros([span.stop - span.start for span in index], np.float32)
        for expert in factors.keys() & range(experts.start, experts.stop):
            left, right = factors[expert]
            result[expert - experts.start] = left[rows] @ right[:, columns]
        return result

    return views.View(shape, np.dtype(np.float32), compute)


def _version(stored: Files) -> tuple[int, ...]:
    """PEFT records it since 0.18."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(stored.config.get("peft_version")))[:2]))
