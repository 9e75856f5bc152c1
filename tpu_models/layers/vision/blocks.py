"""The parts of a plain vision transformer."""

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers.linear import Linear, project
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.params import Init
from tpu_models.layers.rope import rotate
from tpu_models.layers.vision.tower import SegmentAttention


class Holder(nnx.Module):
    """A level of transformers' names that computes nothing itself."""

    def __init__(self, **members: object) -> None:
        for name, member in members.items():
            setattr(self, name, member)


def patch_projection(init: Init, pixels: int, width: int, *, bias: bool) -> Linear:
    """A checkpoint's convolution that strides by its own size, which makes it a linear layer."""
    layer = Linear(init, (None, pixels), ("embed", width), bias=bias)
    layer.adaptable = False  # PEFT's adapter for a convolution has other shapes.
    return layer


class TileAttention(SegmentAttention):
    """Every patch of a tile `[B, P, D]` sees every other. `angles` turn adjacent pairs."""

    def __init__(self, init: Init, width: int, heads: int, output_name: str = "o_proj") -> None:
        outer = ("embed", width)
        inner = ("heads", width)
        self.q_proj, self.k_proj, self.v_proj = (Linear(init, outer, inner, bias=True) for _ in range(3))
        setattr(self, output_name, Linear(init, inner, outer, bias=True))
        self.output_name = output_name
        self.heads = heads

    def __call__(self, x: jax.Array, angles: jax.Array | None = None) -> jax.Array:
        projected = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(*x.shape[:-1], self.heads, -1) for y in projected)
        if angles is not None:
            q, k = (rotate(y, angles, adjacent=True) for y in (q, k))
        patches = x.shape[-2]
        heads = self.attend(q, k, v, jnp.zeros(patches, int), patches)
        return getattr(self, self.output_name)(heads.reshape(x.shape))


class TowerMLP(nnx.Module):
    """Two linear layers with an activation between them. `sizes` are the three widths in order."""

    def __init__(
        self, init: Init, sizes: tuple[int, int, int], activation: str, *, bias: bool = True, prefix: str = ""
    ) -> None:
        inputs, width, outputs = sizes
        self.names = (f"{prefix}fc1", f"{prefix}fc2")
        setattr(self, self.names[0], Linear(init, ("embed", inputs), ("mlp", width), bias=bias))
        setattr(self, self.names[1], Linear(init, ("mlp", width), ("embed", outputs), bias=bias))
        self.activation = activation

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """Rows that are not `live` stay zero inside, which kernels skip."""
        first, second = (getattr(self, name) for name in self.names)
        x = ACTIVATIONS[self.activation](first(x))
        return second(x if live is None else x * live)
