"""The dense feed-forward layers."""

from collections.abc import Callable
from functools import partial

import jax
from flax import nnx

from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Linear, project
from tpu_models.layers.params import Init

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class GatedMLP(nnx.Module):
    def __init__(
        self, config: DecoderConfig, init: Init, width: int | None = None, *, bias: bool = False
    ) -> None:
        outer = ("embed", config.hidden_size)
        inner = ("mlp", width or config.intermediate_size)
        self.gate_proj = Linear(init, outer, inner, bias=bias)
        self.up_proj = Linear(init, outer, inner, bias=bias)
        self.down_proj = Linear(init, inner, outer, bias=bias)
        self.activation = config.hidden_act

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """`live` marks the rows that are not padding, which matters only to a layer of experts."""
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up)


class MLP(nnx.Module):
    """Two linear layers with an activation between them, and no gate."""

    def __init__(
        self, config: DecoderConfig, init: Init, width: int | None = None, *, bias: bool = False
    ) -> None:
        outer = ("embed", config.hidden_size)
        inner = ("mlp", width or config.intermediate_size)
        self.up_proj = Linear(init, outer, inner, bias=bias)
        self.down_proj = Linear(init, inner, outer, bias=bias)
        self.activation = config.hidden_act

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """Rows that are not `live` stay zero inside, which kernels skip."""
        x = ACTIVATIONS[self.activation](self.up_proj(x))
        return self.down_proj(x if live is None else x * live[..., None])
