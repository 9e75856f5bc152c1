"""The vision tower of Qwen2.5-VL: any resolution, with attention in windows and over whole frames."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers import Init, Linear, RMSNorm
from tpu_models.layers.linear import project
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.remat import call_block
from tpu_models.layers.rope import rotate
from tpu_models.layers.vision.blocks import patch_projection
from tpu_models.layers.vision.grids import locate
from tpu_models.layers.vision.tower import SegmentAttention, axial_angles
from tpu_models.models.qwen2_5_vl.config import PatchConfig, TowerConfig
from weight_mapping import Rule

_EPS = 1e-6


class PatchEmbed(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        self.proj = patch_projection(init, config.patch_width, config.hidden_size, bias=False)

    def __call__(self, patches: jax.Array) -> jax.Array:
        return self.proj(patches)


class TowerAttention(SegmentAttention):
    def __init__(self, config: PatchConfig, init: Init) -> None:
        width = config.hidden_size
        self.heads = config.num_heads
        self.qkv = Linear(init, ("embed", width), ("heads", 3 * width), bias=True)
        self.proj = Linear(init, ("heads", width), ("embed", width), bias=True)

    def __call__(self, x: jax.Array, angles: jax.Array, segments: jax.Array, longest: int) -> jax.Array:
        q, k, v = self.qkv(x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        heads = self.attend(rotate(q, angles), rotate(k, angles), v, segments, longest)
        return self.proj(heads.reshape(x.shape))


class GatedTowerMLP(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        outer = ("embed", config.hidden_size)
        inner = ("mlp", config.intermediate_size)
        self.gate_proj, self.up_proj = (Linear(init, outer, inner, bias=True) for _ in range(2))
        self.down_proj = Linear(init, inner, outer, bias=True)
        self.activation = config.hidden_act

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up * live)


class TowerBlock(nnx.Module):
    def __init__(self, config: PatchConfig, init: Init, mlp: Any, norm: type[RMSNorm]) -> None:
        self.norm1, self.norm2 = (norm(init, config.hidden_size, _EPS) for _ in range(2))
        self.attn = TowerAttention(config, init)
        self.mlp = mlp

    def __call__(self, x: jax.Array, angles: jax.Array, segments: jax.Array, longest: int) -> jax.Array:
        live = segments[:, None] >= 0  # Padding stays zero, which kernels skip.
        x = x + self.attn(self.norm1(x), angles, segments, longest) * live
        return x + self.mlp(self.norm2(x), live) * live


class Merger(nnx.Module):
    """Makes one token of each square of neighbouring patches."""

    def __init__(self, config: TowerConfig, init: Init) -> None:
        self.width = width = config.hidden_size * config.spatial_merge_size**2
        self.ln_q = RMSNorm(init, config.hidden_size, _EPS)
        first = Linear(init, ("embed", width), ("mlp", width), bias=True)
        last = Linear(init, ("mlp", width), ("embed", config.out_hidden_size), bias=True)
        self.mlp: Any = nnx.List([first, ACTIVATIONS["gelu"], last])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.ln_q(x).reshape(-1, self.width)
        for layer in self.mlp:
            x = layer(x)
        return x


class Tower(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        self.config = config
        self.patch_embed = PatchEmbed(config, init)
        self.blocks = nnx.List(
            [TowerBlock(config, init, GatedTowerMLP(config, init), RMSNorm) for _ in range(config.depth)]
        )
        self.merger = Merger(config, init)

    def __call__(
        self, patches: jax.Array, grids_G3: jax.Array, largest_frame: int, remat: bool = False
    ) -> jax.Array:
        """One row for each token. The grids count tokens and may be traced; patches past them are padding."""
        config = self.config
        side = config.spatial_merge_size
        unit = config.spatial_merge_size**2
        index = jnp.arange(len(patches) // unit)
        cells = locate(grids_G3, index)
        live = index < grids_G3.prod(axis=1).sum()
        # A frame or a window goes by the number of its first token. Sorting by that joins its tokens.
        width = grids_G3[cells.grid, 2]
        frame = index - cells.row * width - cells.column
        window = index - cells.row % config.window * width - cells.column % config.window
        order = jnp.argsort(jnp.where(live, window, len(index)))
        frames, windows = (jnp.where(live, each, -1)[order].repeat(unit) for each in (frame, window))
        places = patch_places(cells.row[order], cells.column[order], side)
        angles = axial_angles(config.rope, places, config.hidden_size // config.num_heads)

        x = self.patch_embed(patches.reshape(len(index), -1)[order].reshape(patches.shape))
        for number, block in enumerate(self.blocks):
            full = number in config.fullatt_block_indexes
            segments, longest = (frames, largest_frame) if full else (windows, unit * config.window**2)
            x = call_block(
                f"visual.blocks.{number}", block, x, angles, segments, remat=remat, longest=longest
            )
        return self.merger(x)[jnp.argsort(order)]


def patch_places(rows_T: jax.Array, columns_T: jax.Array, merge: int) -> jax.Array:
    """`[patches, 2]`: the row and the column of each patch, from those of the tokens that they make."""
    corners = merge * jnp.stack([rows_T, columns_T], axis=-1)[:, None]
    return (corners + jnp.stack(divmod(jnp.arange(merge**2), merge), axis=-1)).reshape(-1, 2)


def patch_rule(config: PatchConfig) -> Rule:
    return Rule(
        "visual.patch_embed.proj.weight",
        layout="out colour time row column -> out (colour time row column)",
        sizes={"time": config.temporal_patch_size, "row": config.patch_size, "column": config.patch_size},
    )


def tower_rules(config: TowerConfig) -> tuple[Rule, ...]:
    return (
        patch_rule(config),
        Rule("visual.blocks.{n}.{module:norm1|norm2}.weight"),
        Rule("visual.blocks.{n}.attn.{module:qkv|proj}.{kind:weight|bias}"),
        Rule("visual.blocks.{n}.mlp.{p:gate|up|down}_proj.{kind:weight|bias}"),
        Rule("visual.merger.ln_q.weight"),
        Rule("visual.merger.mlp.{n}.{kind:weight|bias}"),
    )
