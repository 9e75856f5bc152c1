"""Matmuls whose backward pass stays in bfloat16, as PyTorch's does.

Our products are float32, so JAX's own rule widens the weight to meet their gradient, and a CPU's matrix unit
then goes unused. A rule of our own prevents forward-mode derivatives, so only the trainers take it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.kernels import matmul
from tpu_models.kernels.base import Packed
from tpu_models.kernels.dense import einsum
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.linear import Embedding, Linear
from tpu_models.layers.remat import watched


def keep_halves(model: CausalLM) -> CausalLM:
    """In place. DoRA reads its weight whole, and Qwix must see the products that it rounds."""
    layers: Iterable[tuple[Any, Any]] = nnx.iter_modules(model)
    for path, layer in layers:
        if type(layer) in (Linear, Embedding) and path[0] not in model.towers and not watched(layer):
            weight = layer.weight.get_value()
            is_half = isinstance(weight, jax.Array) and weight.dtype == jnp.bfloat16
            if is_half and getattr(layer.lora, "magnitude", None) is None:
                layer.weight.set_value(_Half(weight))
    return model


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Half(Packed):
    data: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["_Half"]) -> list[jax.Array]:
        product = _product if x.dtype == jnp.bfloat16 else matmul.matmul
        return [product(x, weight.data) for weight in weights]

    def rows(self, ids: jax.Array) -> jax.Array:
        return matmul.rows(self.data, ids, jnp.float32)


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return einsum("...i,oi->...o", x, weight)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    dy = dy.astype(x.dtype)
    # XLA's CPU runtime multiplies bfloat16 only along the first operand's last axis.
    dy_OT, x_TI = jax.lax.optimization_barrier((dy.reshape(-1, dy.shape[-1]).T, x.reshape(-1, x.shape[-1])))
    gradients = einsum("...o,oi->...i", dy, weight), einsum("ot,ti->oi", dy_OT, x_TI)
    return gradients[0].astype(x.dtype), gradients[1].astype(weight.dtype)


_product.defvjp(lambda *arguments: (_product(*arguments), arguments), _backward)
