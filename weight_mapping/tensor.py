"""Tensors that are read in slices, only when asked for."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Index = tuple[slice, ...]
"""One slice per axis, each with a step of one."""


class Tensor(Protocol):
    """An array that costs no memory until a part of it is read. Reading is thread-safe."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, index: Index) -> np.ndarray:
        """Return that part. It may be a strided view, and must not be written to."""


def whole(shape: tuple[int, ...]) -> Index:
    """The index that covers a tensor of this shape."""
    return tuple(slice(0, size) for size in shape)


@dataclass(frozen=True, eq=False)
class InMemory:
    """A NumPy or JAX array as a `Tensor`."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    def read(self, index: Index) -> np.ndarray:
        return np.asarray(self.array)[index]
