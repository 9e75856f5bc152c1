"""A weight as the matmul kernel holds it, and how one of its blocks is read and decoded."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantization.tensor import BF16, FP4, FP8, INT4, INT8, QuantizedTensor, Weight
from weight_mapping import arrays
from weight_mapping.tensor import InMemory

CODES = (INT8, INT4, FP8, FP4)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Matrix:
    """Floats as the model has them: `[out, in]` or `[E, in, out]`. Or codes, `[out, in]` or `[E, out, in]`.

    Codes of four bits share a byte with the code that is `in / 2` further on, so a block of bytes is two
    blocks of the weight, called planes, with nothing to interleave.
    """

    data: Any
    scale: Any = None
    zero_point: Any = None
    nibbles: np.dtype | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def inputs_first(self) -> bool:
        return self.data.ndim == 3 and self.scale is None

    @property
    def planes(self) -> int:
        return 1 if self.nibbles is None else 2

    @property
    def outputs(self) -> int:
        return self.data.shape[-1 if self.inputs_first else -2]

    @property
    def plane_inputs(self) -> int:
        return self.data.shape[-2 if self.inputs_first else -1]

    @property
    def inputs(self) -> int:
        return self.planes * self.plane_inputs

    def decode(self, data: jax.Array) -> list[jax.Array]:
        """The exact values of each plane's codes. Setting a float's bits is much cheaper than converting."""
        if self.nibbles is None:
            return [data]
        halves = (data.astype(jnp.uint16) & 15, data.astype(jnp.uint16) >> 4)
        if self.nibbles == INT4:
            return [lax.bitcast_convert_type(n ^ 0x4308, jnp.bfloat16) - 136 for n in halves]
        return [lax.bitcast_convert_type((n & 7) << 9 | (n & 8) << 12, jnp.float16) * 2**14 for n in halves]


def read_matrix(weight: Weight) -> Matrix:
    """On the default device. Floats that are already there are shared."""
    if not isinstance(weight, QuantizedTensor):
        return Matrix(
            jax.device_put(weight.array if isinstance(weight, InMemory) else arrays.materialize(weight))
        )
    like = weight.abstract
    count = weight.shape[0]
    nibbles = like.qvalue.dtype if like.qvalue.dtype in (INT4, FP4) else None
    step = max(1, arrays.PIECE_BYTES // 8 // math.prod(weight.shape[1:]))

    def piece(start: int) -> Matrix:
        part = weight.read((slice(start, min(count, start + step)), *(slice(0, n) for n in weight.shape[1:])))
        data = np.asarray(part.qvalue)
        if nibbles is not None:
            low, high = np.split(data.view(np.uint8), 2, axis=1)
            data = low & 15 | high << 4
        zero_point = None if part.zero_point is None else np.asarray(part.zero_point).astype(BF16)
        return Matrix(data, np.asarray(part.scale), zero_point, nibbles)

    def join(*parts: np.ndarray) -> jax.Array:
        joined = jax.device_put(np.concatenate(parts))
        return joined.swapaxes(1, 2) if joined.ndim == 3 else joined

    return jax.tree.map(join, *map(piece, range(0, count, step)))
