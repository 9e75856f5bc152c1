"""Low-rank adapters (arXiv 2106.09685)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.kernels.dense import einsum
from tpu_models.layers.params import Spec


class LoRA(nnx.Module):
    """Stands for adding `scale * b @ a` to a weight `[out, in]` with these logical axes."""

    def __init__(self, a: Any, b: Any, scale: float, axes: tuple[str | None, ...] = (None, None)) -> None:
        self.a = nnx.LoRAParam(a, spec=Spec((None, axes[1]), exact=True))
        self.b = nnx.LoRAParam(b, spec=Spec((axes[0], None), exact=True))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        """The float32 term to add to the layer's result."""
        narrow = einsum("...i,ri->...r", x, self.a[...].astype(x.dtype)) * self.scale
        return einsum("...r,or->...o", narrow.astype(x.dtype), self.b[...].astype(x.dtype))

    def delta(self) -> jax.Array:
        return self.scale * jnp.matmul(self.b[...], self.a[...], precision="highest")
