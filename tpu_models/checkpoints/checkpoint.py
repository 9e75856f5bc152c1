"""A checkpoint that is accounted for and not yet read, whatever its format."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from quantization.tensor import QuantizedTensor, Weight
from tpu_models import models
from weight_mapping import arrays
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.files import stamp
from weight_mapping.layout import Shape
from weight_mapping.tensor import Tensor

Config = dict[str, Any]

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Origin:
    """Where a model came from. It is `model.origin`."""

    folder: Path
    """Holds the tokenizer and generation_config.json, where there are any."""
    config: Config = field(hash=False, repr=False)
    weights: str
    """`checkpoint`, `random` or `abstract`."""
    dtype: str
    overrides: Config = field(default_factory=dict, hash=False, repr=False)
    """What `config` has in place of the folder's own values."""
    seed: int = 0


@dataclass(frozen=True)
class Dialect:
    """Which of the spellings that the rules allow a Hugging Face checkpoint uses."""

    prefixes: Mapping[str, str]
    like: Mapping[str, Shape] = field(default_factory=dict)
    """One stored tensor for each use of a rule."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """A tied model's stored head, and the embedding that it repeats."""
    head_only: bool = False
    """The head is stored in place of the embedding, not beside it."""


@dataclass
class Opened:
    """An abstract model, and a lazy weight for each of its variables."""

    config: Config
    model: Any
    weights: dict[str, Weight]
    dtype: str
    """Of most of the stored floating-point values."""
    dialect: Dialect
    ignored: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that the model has no use for, as the source stores them."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """What the source's quantized format stores beside its codes and scales."""
    record: dict[str, Any] | None = None
    """How a recipe quantized the stored weights."""
    stamps: Mapping[Path, tuple[Any, ...]] = field(default_factory=dict)
    """Of the source's files, from before their headers were read."""

    def require_unchanged(self) -> None:
        """Call this after the last read. Values from before and after a change would mix two models."""
        for file, before in self.stamps.items():
            if stamp(file) != before:
                raise CheckpointError(
                    f"{file} changed while it was being read. Try again once nothing writes to the source."
                )


def check_dtype(dtype: Any) -> str:
    """The name of a dtype that a model can run in, or `auto`."""
    try:
        name = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ("auto", *DTYPES):
        raise ConfigError(f"The dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}.")
    return str(name)


def create(config: Config, dtype: str, stored: str) -> Any:
    """The abstract model, in the dtype asked for or else the one that suits the stored values."""
    if dtype == "auto":
        dtype = "float32" if stored == "float32" else "bfloat16"
    return models.find(config).create(config, jnp.dtype(dtype))


def main_dtype(weights: Iterable[Weight], default: str) -> str:
    sizes = Counter[np.dtype]()
    for weight in weights:
        if not isinstance(weight, QuantizedTensor):
            sizes[weight.dtype] += arrays.nbytes(weight) // weight.dtype.itemsize
    return next((dtype.name for dtype, _ in sizes.most_common() if dtype.name in DTYPES), default)


def declared_dtype(config: Config) -> str:
    named = (section.get(key) for section in _sections(config) for key in ("dtype", "torch_dtype"))
    return next((name for name in named if name in DTYPES), "bfloat16")


def declaring(config: Config, dtype: str) -> Config:
    """A copy of a config that names this dtype, under the keys that it already uses."""
    keys = {key for section in _sections(config) for key in ("dtype", "torch_dtype") if key in section}
    return with_values(config, **dict.fromkeys(sorted(keys) or ["dtype"], dtype))


def unquantized(config: Config) -> Config:
    return {
        key: unquantized(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def with_values(config: Config, **values: Any) -> Config:
    """A copy of a config with these values, in the nested text config too."""
    nested = config.get("text_config")
    return config | values | ({"text_config": nested | values} if isinstance(nested, dict) else {})


def _sections(config: Config) -> list[Config]:
    return [section for section in (config, config.get("text_config")) if isinstance(section, dict)]
