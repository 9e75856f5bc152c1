"""The check of the dense pass's flash attention, which belongs to no engine."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import Sliding
from tpu_models.kernels.base import Backend, Kernel
from tpu_models.kernels.checks import verdicts
from tpu_models.kernels.checks.cases import Comparison, exact_normal
from tpu_models.kernels.dense import dense_attention
from tpu_models.kernels.tpu import flash
from tpu_models.kernels.tpu.backend import TpuBackend


@dataclass(frozen=True)
class DenseAttentionCase:
    """The result and the gradients, against XLA's in float32."""

    key_size: int = 128
    value_size: int = 128
    kernel = Kernel.DENSE_ATTENTION
    tolerance = 0.04

    def __str__(self) -> str:
        return f"keys of {self.key_size} and values of {self.value_size}, with gradients"

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        if not isinstance(backend, TpuBackend):
            return
        rng = np.random.default_rng(0)
        reach = Sliding(150)
        position = np.arange(200)[None]
        sizes = ((2, self.key_size), (1, self.key_size), (1, self.value_size), (2, self.value_size))
        *inputs, dy = (exact_normal(rng, 1, 200, *size) for size in sizes)
        how: dict[str, Any] = {"scale": self.key_size**-0.5, "sinks_N": None}

        def found(*inputs: jax.Array) -> jax.Array:
            q, k, v = (x.astype(jnp.bfloat16) for x in inputs)
            y = flash.flash_attention(
                q, k, v, position, None, reach=reach, interpret=backend.reference, **how
            )
            return y.astype(jnp.float32)

        def expected(*inputs: jax.Array) -> jax.Array:
            return dense_attention(*inputs, reach.first(position), None, **how)

        def with_gradients(attend: Any) -> list[np.ndarray]:
            y, backward = jax.vjp(attend, *inputs)
            return [np.asarray(x) for x in (y, *backward(dy))]

        yield from zip(with_gradients(found), with_gradients(expected), strict=True)


@functools.cache
def flash_works(key_size: int) -> bool:
    """A program for a TPU that is not this machine's cannot be checked."""
    if jax.default_backend() != "tpu":
        return True
    return not verdicts.failures(TpuBackend(), [DenseAttentionCase(key_size, key_size)])
