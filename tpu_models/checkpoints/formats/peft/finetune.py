"""What a fine-tune holds, by our paths, and which layers can take it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from tpu_models import models
from tpu_models.checkpoints.checkpoint import Origin
from tpu_models.checkpoints.variables import modules
from tpu_models.layers.linear import Embedding, Linear
from weight_mapping.planning import prefixed
from weight_mapping.rules import Relation
from weight_mapping.tensor import Tensor


class Adapter(NamedTuple):
    """One layer's: `a` is `[rank, in]` and `b` is `[out, rank]`. An embedding's inputs are its tokens."""

    a: Any
    b: Any
    scale: float


@dataclass
class Finetune:
    adapters: dict[str, Adapter] = field(default_factory=dict)
    magnitudes: dict[str, Any] = field(default_factory=dict)
    """DoRA's, for each adapter."""
    biases: dict[str, Any] = field(default_factory=dict)
    """Those of each adapter's `b`."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Whole parameters that take the place of the base model's."""
    copies: set[str] = field(default_factory=set)
    """The modules that PEFT trains as copies, its `modules_to_save`. A copy is tied to nothing."""
    rows: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """By an embedding's or a head's weight: token ids, and their new rows."""
    deltas: dict[str, Tensor] = field(default_factory=dict)
    """What to add to the weights of routers and routed experts."""


def linears(model: nnx.Module) -> dict[str, Linear]:
    """The layers that can take an adapter, by path."""
    return {path: m for path, m in modules(model).items() if isinstance(m, Linear) and m.adaptable}


def adaptable(model: nnx.Module) -> dict[str, Linear | Embedding]:
    """The linear layers and the embedding."""
    tables = {
        path: m for path, m in modules(model).items() if path == "embed_tokens" and isinstance(m, Embedding)
    }
    return {**tables, **linears(model)}


def linear_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {path: tuple(layer.weight.get_value().shape) for path, layer in linears(model).items()}


def peft_name(path: str, origin: Origin | None) -> str:
    """What transformers calls that module in memory, whatever the checkpoint calls it."""
    if origin is None:
        return path if path == "lm_head" else f"model.{path}"
    architecture = models.find(origin.config)
    for relation in map(Relation, architecture.renames):
        if (fields := relation.target.match(f"{path}.weight")) is not None:
            path = relation.source.format(fields).removesuffix(".weight")
            break
    options = architecture.prefixes
    nested = max(options, key=lambda option: len(option.get("", "")))
    return prefixed(f"{path}.", nested if origin.config.get("vision_config") else options[0])[:-1]
