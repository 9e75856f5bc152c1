"""The TPU backend: tokamax's kernels where they serve, and XLA's, with a notice, where they do not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from quantization.tensor import FP8, INT8, Activations
from tpu_models.cache import CacheSpec, Latent
from tpu_models.kernels.base import Pages, Ragged, notice
from tpu_models.kernels.tpu import attention
from tpu_models.kernels.tpu.chips import LANES
from tpu_models.kernels.tpu.experts import Stack
from tpu_models.kernels.tpu.matmul import Tiled
from tpu_models.kernels.xla import XlaBackend
from weight_mapping.errors import ConfigError

_SMALLEST_GROUP = 32
_LARGEST_PAGE = 512


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    """Its kernels mask scores and not values, so a pool must start as zeros, as it does on an accelerator."""

    platform: str = "tpu"
    generation: int = 6
    reference: bool = False
    """Calls tokamax's plain JAX form of each kernel, on any device."""
    name = "tpu"

    def arrange(self, weight: Any, activations: Activations | None, axes: Sequence[str | None]) -> Any:
        has_fp4 = self.generation >= 7
        if weight.ndim == 3:
            if reason := _why_no_grouped_matmul(weight):
                notice(f"Experts run on plain XLA, which is slower than the TPU kernel: {reason}.")
                return weight
            return Stack.of(weight, has_fp4=has_fp4, reference=self.reference)
        if not isinstance(weight, qwix.QArray) or _suits_xla(weight):
            return super().arrange(weight, activations, axes)
        if reason := _why_no_groups(weight):
            notice(f"XLA decodes some matrices whole, which is slower than the TPU kernel: {reason}.")
            return super().arrange(weight, activations, axes)
        return Tiled.of(
            weight, has_fp4=has_fp4, activations=activations, axes=tuple(axes), interpret=self.reference
        )

    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> Pages:
        if reason := self._why_no_attention(spec, size, dtype):
            notice(f"Attention runs on plain XLA, which is slower than the TPU kernel: {reason}.")
            return super().pages(spec, count, size, dtype)
        return attention.pool(spec.stores, count, size, FP8 if dtype == "fp8" else jnp.dtype(dtype))

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None,
    ) -> tuple[jax.Array, Pages]:
        how: dict[str, Any] = {"spec": spec, "scale": scale, "sinks_N": sinks_N}
        if isinstance(pages, tuple):
            return super().attend(q_TNH, k_TKH, v_TKH, pages, batch, **how)
        if v_TKH is None and sinks_N is not None:
            raise ConfigError('The TPU kernel for latent attention takes no sinks. Use backend="xla".')
        return attention.attend(q_TNH, k_TKH, v_TKH, pages, batch, reference=self.reference, **how)

    def _why_no_attention(self, spec: CacheSpec, size: int, dtype: str) -> str | None:
        latent = isinstance(spec.stores, Latent)
        if dtype not in ("bfloat16", "float32") and (latent or dtype != "fp8"):
            return f"it takes no {'latent pages' if latent else 'pages'} of {dtype}"
        if latent and self.generation < 6:
            return "latent attention needs a TPU v6e or later"
        least = LANES if latent or dtype == "fp8" else 1
        if not self.reference and (size & (size - 1) or not least <= size <= _LARGEST_PAGE):
            return f"`block_size` must be a power of two from {least} to {_LARGEST_PAGE}"
        return None


def _why_no_grouped_matmul(weight: Any) -> str | None:
    if not isinstance(weight, qwix.QArray):
        return "it takes no float16" if weight.dtype == jnp.float16 else None
    if weight.zero_point is not None:
        return "it takes no zero points"
    return _why_no_groups(weight)


def _suits_xla(weight: qwix.QArray) -> bool:
    """The matrix unit reads int8 as it is, and one scale for each output applies to the result."""
    return weight.qvalue.dtype == INT8 and weight.scale.shape[1] == 1 and weight.zero_point is None


def _why_no_groups(weight: qwix.QArray) -> str | None:
    if weight.scale.shape[1] > 1 and weight.scale_tile_shape[1] % _SMALLEST_GROUP:
        return f"groups of {weight.scale_tile_shape[1]} inputs are no multiple of {_SMALLEST_GROUP}"
    return None
