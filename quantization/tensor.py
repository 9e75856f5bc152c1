"""Quantized weights that are read in slices, only when asked for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import ml_dtypes
import numpy as np
import qwix

from weight_mapping.tensor import Index, InMemory, Tensor

INT4 = np.dtype(ml_dtypes.int4)
INT8 = np.dtype(np.int8)
FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
BF16 = np.dtype(ml_dtypes.bfloat16)
F32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Activations:
    """How the input of a matmul is quantized: symmetrically, from its largest magnitude."""

    qtype: str
    """`int8` or `float8_e4m3fn`."""
    group: int | None = None
    """Inputs that share a scale; None for one scale per token."""


class QuantizedTensor(ABC):
    """Codes, scales and zero points as one logical tensor: `(codes - zero_point) * scale`.

    All three have the tensor's rank, and each axis of the scales divides that of the codes.
    """

    @property
    @abstractmethod
    def abstract(self) -> qwix.QArray:
        """The whole tensor, with a `jax.ShapeDtypeStruct` for each part."""

    @abstractmethod
    def read(self, index: Index) -> qwix.QArray:
        """That part, as NumPy arrays. Along each axis it covers whole groups, or lies within one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.abstract.qvalue.shape)


@dataclass(frozen=True, eq=False)
class Stored(QuantizedTensor):
    """A quantized tensor whose parts already exist."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    order: Tensor | None = None
    """Set when the inputs are permuted: input i of the codes is the layer's input `order[..., i]`."""

    @property
    def parts(self) -> dict[str, Tensor]:
        """The arguments that rebuild it. All have one rank, and each axis divides that of the codes."""
        return {name: part for name, part in vars(self).items() if part is not None}

    @property
    def abstract(self) -> qwix.QArray:
        return self._each(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype))

    def read(self, index: Index) -> qwix.QArray:
        return self._each(lambda part: part.read(part_index(index, self.codes.shape, part.shape)))

    def _each(self, make: Any) -> qwix.QArray:
        zero_point = None if self.zero_point is None else make(self.zero_point)
        return qwix.QArray(make(self.codes), make(self.scale), zero_point)


Weight = Tensor | QuantizedTensor
"""What a loader gives for one parameter."""


def part_index(index: Index, shape: tuple[int, ...], part_shape: tuple[int, ...]) -> Index:
    """The slice of the scales, or zero points, that belongs to a slice of the codes."""
    result = []
    for span, size, groups in zip(index, shape, part_shape, strict=True):
        start, stop, _ = span.indices(size)
        group = size // groups
        result.append(slice(start // group, -(-stop // group)))
    return tuple(result)


def as_weight(value: Weight | jax.Array | np.ndarray | qwix.QArray) -> Weight:
    """Give a live array the interface of one that is still on disk."""
    if isinstance(value, qwix.QArray):
        zero_point = None if value.zero_point is None else InMemory(value.zero_point)
        return Stored(InMemory(value.qvalue), InMemory(value.scale), zero_point)
    return InMemory(value) if isinstance(value, jax.Array | np.ndarray) else value
