"""A weight that the engine has handed to the GPU kernels."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import qwix

from quantization.ops import dequantize, round_activations
from quantization.tensor import Activations
from tpu_models.kernels.base import Packed
from tpu_models.kernels.dense import einsum
from tpu_models.kernels.gpu.matmul import matmuls
from tpu_models.kernels.gpu.matrix import Matrix

_FEW_ROWS = 64
"""Beyond these, a product of floats is bound by arithmetic, at which cuBLAS is better."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GpuPacked(Packed):
    matrix: Matrix
    activations: Activations | None = dataclasses.field(metadata={"static": True})
    interpret: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight before it was packed."""
        matrix = self.matrix
        sides = (matrix.outputs, matrix.inputs)
        return sides if matrix.data.ndim == 2 else (matrix.data.shape[0], *sides[::-1])

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["GpuPacked"]) -> list[jax.Array]:
        first = weights[0]
        rows = x.reshape(-1, x.shape[-1])
        if any(weight.activations != first.activations for weight in weights):
            return [cls.matmuls(x, [weight])[0] for weight in weights]
        rows = first.rounded(rows)
        matrices = [weight.matrix for weight in weights]
        if len(rows) > _FEW_ROWS and all(matrix.scale is None for matrix in matrices):
            results = [einsum("ri,oi->ro", rows, matrix.data) for matrix in matrices]
        else:
            results = matmuls(rows, matrices, None, first.interpret)
        return [result.reshape(*x.shape[:-1], -1) for result in results]

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        return matmuls(self.rounded(x), [self.matrix], sizes, self.interpret)[0]

    def rows(self, ids: jax.Array) -> jax.Array:
        taken = jax.tree.map(lambda part: part[ids.ravel()], self.matrix)
        values = jnp.concatenate(taken.decode(taken.data), axis=1)
        weight = values if taken.scale is None else qwix.QArray(values, taken.scale, taken.zero_point)
        return dequantize(weight).reshape(*ids.shape, -1)

    def rounded(self, x: jax.Array) -> jax.Array:
        return round_activations(x, self.activations) if self.activations else x
