"""Finding a model's variables by the dotted paths that weights go by."""

import math
from collections.abc import Iterator

from flax import nnx

from tpu_models.layers.params import Frozen
from weight_mapping.errors import ConfigError

INPUT_ORDER = ".input_order"


def modules(model: nnx.Module) -> dict[str, nnx.Module]:
    if not isinstance(model, nnx.Module):
        raise ConfigError(f"This takes a model that `load` returned, not a {type(model).__name__}.")
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def variables(model: nnx.Module) -> dict[str, tuple[nnx.Module, nnx.Variable]]:
    """Each variable, and the module that owns it."""
    return {path: (owner, variable) for path, owner, variable in _walk(model)}


def mapped_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """The shape of each variable that rules map. The order of a layer's inputs is part of its weight."""
    found = {path: _shape(variable) for path, _, variable in _walk(model)}
    return {path: shape for path, shape in found.items() if not path.endswith(INPUT_ORDER)}


def count_parameters(model: nnx.Module) -> int:
    """As transformers counts: tied parameters once, quantized ones as if dense, and adapters too."""
    counted = {id(variable): variable for *_, variable in _walk(model) if not isinstance(variable, Frozen)}
    return sum(math.prod(_shape(variable)) for variable in counted.values())


def _shape(variable: nnx.Variable) -> tuple[int, ...]:
    """What `sow` or Qwix adds to a model need not be an array."""
    return tuple(getattr(variable.get_value(), "shape", (0,)))


def _walk(model: nnx.Module) -> Iterator[tuple[str, nnx.Module, nnx.Variable]]:
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if isinstance(value, nnx.Variable):
                yield ".".join(map(str, (*path, name))), module, value
