"""The parts of a mixture of experts. Each architecture decides how its tokens are routed."""

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import GroupedLinear
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.params import Init, Spec


class Router(nnx.Module):
    """Float32 logits over the experts. It is no `Linear`, so that no recipe quantizes it."""

    def __init__(self, config: DecoderConfig, init: Init, experts: int, *, bias: bool = False) -> None:
        self.weight = init((experts, config.hidden_size), Spec((None, "embed"), exact=True))
        self.bias = init((experts,), Spec((None,), "zeros", exact=True)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = jnp.einsum("...d,ed->...e", x.astype(jnp.float32), self.weight[...], precision="highest")
        return logits if self.bias is None else logits + self.bias[...]


class Experts(nnx.Module):
    """Gated MLPs, each of which computes only the tokens that chose it."""

    def __init__(
        self, config: DecoderConfig, init: Init, count: int, width: int, *, bias: bool = False
    ) -> None:
        experts, outer, inner = ("expert", count), ("embed", config.hidden_size), ("mlp", width)
        self.gate_proj = GroupedLinear(init, experts, outer, inner, bias=bias)
        self.up_proj = GroupedLinear(init, experts, outer, inner, bias=bias)
        self.down_proj = GroupedLinear(init, experts, inner, outer, bias=bias)
        self.count, self.activation = count, config.hidden_act

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, live: jax.Array | None = None
    ) -> jax.Array:
        """The weighted sum over each token's experts. `chosen` and `weights` are `[..., top_k]`."""
        if live is not None:
            # Padding sorts after the last expert, where nothing computes it.
            chosen, weights = jnp.where(live[..., None], chosen, self.count), weights * live[..., None]
        order = jnp.argsort(chosen.ravel(), stable=True)
        sizes = jnp.sum(chosen.reshape(-1, 1) == jnp.arange(self.count), axis=0, dtype=jnp.int32)
        rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
        rows = self.weighted(rows, sizes, weights.ravel()[order, None])
        return rows[jnp.argsort(order)].reshape(*chosen.shape, -1).sum(-2).astype(x.dtype)

    def weighted(self, rows: jax.Array, sizes: jax.Array, weights: jax.Array) -> jax.Array:
        return self.compute(rows, sizes) * weights

    def compute(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        return self.down_proj(self.activate(self.gate_proj(rows, sizes), self.up_proj(rows, sizes)), sizes)

    def activate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](gate) * up
