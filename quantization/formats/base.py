"""What every published format provides, and the checks that they share."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from quantization import views
from quantization.tensor import BF16, F32, FP8, INT8, Activations, Stored, Weight
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.tensor import Tensor

FLOATS = (F32, BF16, np.dtype(np.float16))
WORDS = (np.dtype(np.int32),)


@dataclass(frozen=True)
class Layout:
    """How a format quantizes an `[out, in]` matrix."""

    codes: np.dtype
    rows: int | None = 1
    """Outputs that share a stored scale; None for all."""
    columns: int | None = None
    """Inputs that share a stored scale; None for all."""
    zero_point: bool = False
    ordered: bool = False
    """The groups of inputs are scattered (GPTQ's act-order)."""
    scale: np.dtype = BF16
    """The usual dtype of the scales. A file may have another."""
    exponents: bool = False
    """Every scale is a power of two."""

    def group(self, inputs: int) -> int:
        """Inputs per scale in memory, where groups are equal even if the last stored one is partial."""
        return math.gcd(self.columns or inputs, inputs)

    def blocks(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the stored scales."""
        *outer, rows, columns = shape
        return (*outer, -(-rows // (self.rows or rows)), -(-columns // (self.columns or columns)))

    def spread(self, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Stored scales or zero points, repeated so that every output has its own."""
        return views.repeated(scale, (*shape[:-1], shape[-1] // self.group(shape[-1])), self._steps(shape))

    def gather(self, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `spread`."""
        return views.strided(scale, self._steps(shape))

    def _steps(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *outer, rows, columns = shape
        return (*[1] * len(outer), self.rows or rows, (self.columns or columns) // self.group(columns))


class Source:
    """A checkpoint's tensors, which a format claims one by one."""

    def __init__(self, tensors: Mapping[str, Tensor], method: str) -> None:
        self.left = dict(tensors)
        self.extras: dict[str, Tensor] = {}
        self._method = method

    def take(self, name: str, dtypes: Sequence[np.dtype], shape: tuple[int | None, ...] | None) -> Tensor:
        """Claim a tensor, which must have one of the dtypes and this shape, where None is any size."""
        tensor = self.left.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"The config declares the {self._method} format, but {name} is missing.")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise CheckpointError(f"{name} is {tensor.dtype}, but the {self._method} format needs {wanted}.")
        if 0 in tensor.shape or (shape is not None and not _fits(tensor.shape, shape)):
            wanted = ", ".join("n" if size is None else str(size) for size in shape or (None,))
            raise CheckpointError(
                f"{name} has the shape {list(tensor.shape)}, but the {self._method} settings in "
                f"quantization_config call for [{wanted}]."
            )
        return tensor

    def carry(self, name: str, dtypes: Sequence[np.dtype], shape: tuple[int, ...] | None) -> Tensor:
        """Claim a small tensor that an export writes back as it is."""
        self.extras[name] = self.take(name, dtypes, shape)
        return self.extras[name]

    def blockwise(self, name: str, dtypes: Sequence[np.dtype], layout: Layout, of: tuple[int, ...]) -> Tensor:
        """Claim the scales or zero points of a matrix whose shape is `of`, and spread them."""
        if layout.rows is None and name in self.left and math.prod(self.left[name].shape) == 1:
            # One number is stored with any rank.
            return layout.spread(views.reshaped(self.carry(name, dtypes, None), (1,) * len(of)), of)
        return layout.spread(self.take(name, dtypes, layout.blocks(of)), of)


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return shape == wanted or (
        len(shape) == len(wanted) and all(w in (None, size) for size, w in zip(shape, wanted, strict=True))
    )


class Format(ABC):
    """A relation between the tensors in a quantized checkpoint and those of the float one."""

    method: ClassVar[str]
    activations: Activations | None = None
    """How the inputs of the layers with int8 codes are quantized."""
    _UNUSED = (
        *(".input_scale", ".input_zero_point", ".output_scale", ".activation_scale", "_activation_scale"),
        *(".input_global_scale", ".k_scale", ".v_scale", ".kv_scale"),
    )

    @abstractmethod
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Read a `quantization_config`, and refuse what cannot be honoured."""

    @abstractmethod
    def layout(self, name: str) -> Layout | None:
        """How the config quantizes the linear layer whose float weight has this name, if it does."""

    def decode(self, stored: Mapping[str, Tensor]) -> tuple[dict[str, Weight], dict[str, Tensor]]:
        """The float checkpoint's tensors, and small ones that an export must lay over `encode`'s.

        Nothing is read. Every output has scales of its own, whatever the stored blocks are.
        """
        source = Source(stored, self.method)
        decoded = dict(filter(None, (self._decode(name, source) for name in stored)))
        for name, tensor in list(source.left.items()):
            if name.endswith(self._UNUSED):  # Activations and the cache are scaled per token instead.
                source.extras[name] = source.left.pop(name)
            elif name in decoded:
                raise CheckpointError(f"{name} is stored twice: in floating point and as {self.method}.")
            elif tensor.dtype in (FP8, INT8) and name.endswith(".weight"):
                raise CheckpointError(f"{name} is {tensor.dtype}, but its {self.method} scales are missing.")
        return {**source.left, **decoded}, source.extras

    def encode(
        self, weights: Mapping[str, Weight], extras: Mapping[str, Tensor] = MappingProxyType({})
    ) -> dict[str, Tensor]:
        """The inverse of `decode`, bit for bit once the `extras` are laid over it. Nothing is read."""
        stored: dict[str, Any] = {}
        for name, weight in weights.items():
            stored |= self._encode(name, weight, extras) if isinstance(weight, Stored) else {name: weight}
        return stored

    @abstractmethod
    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        """If `name` is the tensor that marks a quantized weight: claim its parts, and name the result."""

    @abstractmethod
    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    def _choice(self, settings: Mapping[str, Any], key: str, default: Any, *others: Any) -> Any:
        """A setting that must have one of these values."""
        value = default if settings.get(key) is None else settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in (default, *others):
            supported = " or ".join(map(repr, (default, *others)))
            raise ConfigError(f"{self.method} with {key}={value!r} is not supported, only {supported}.")
        return value

    def _section(self, settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        section = settings.get(key) or {}
        if not isinstance(section, Mapping):
            raise ConfigError(f"{self.method} needs an object for {key}, not {section!r}.")
        return section

    def _size(self, value: Any, key: str) -> int | None:
        """A group or block size, where -1 means the whole axis."""
        if type(value) is not int or (value < 1 and value != -1):
            raise ConfigError(f"{self.method} needs a positive whole number for {key}, not {value!r}.")
        return None if value == -1 else value

    def _block(self, value: Any, key: str) -> tuple[int | None, int | None]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ConfigError(f"{self.method} needs two sizes for {key}, not {value!r}.")
        return self._size(value[0], key), self._size(value[1], key)

    def _names(self, settings: Mapping[str, Any], key: str) -> list[str]:
        names = settings.get(key) or []
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"{self.method} needs a list of module names for {key}, not {names!r}.")
        return list(names)

    def _exempt(self, settings: Mapping[str, Any], *always: str) -> re.Pattern[str]:
        """Finds the modules that stay float. Whole components match, so `gate` is not `gate_proj`."""
        names = [
            *always,
            *self._names(settings, "modules_to_not_convert"),
            *self._names(settings, "ignored_layers"),
        ]
        patterns = (re.sub(r"(\\\*)+", "[^.]*", re.escape(name)) for name in names)
        return re.compile(rf"(^|\.)({'|'.join(patterns)})($|\.)")
