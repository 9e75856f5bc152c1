"""The vision tower of Qwen3-VL. Some of its blocks' outputs are also added to the decoder's first layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.fields import Count, Size
from tpu_models.layers import DecoderConfig, Init, Spec
from tpu_models.layers.config import Activation
from tpu_models.layers.norm import LayerNorm
from tpu_models.layers.remat import call_block
from tpu_models.layers.vision.blocks import Holder, TowerMLP, patch_projection
from tpu_models.layers.vision.grids import locate
from tpu_models.layers.vision.tower import axial_angles
from tpu_models.models.qwen2_5_vl.config import PatchConfig
from tpu_models.models.qwen2_5_vl.vision import TowerBlock, patch_places, patch_rule
from weight_mapping import Rule

_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class TowerConfig(PatchConfig):
    depth: Annotated[int, 1, 1024] = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: Activation = "gelu_pytorch_tanh"
    patch_size: Size = 16
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        config = super().read(values)
        taps = config.deepstack_visual_indexes
        DecoderConfig.require(
            len(set(taps)) == len(taps) and all(tap < config.depth for tap in taps),
            "`deepstack_visual_indexes` must name different blocks of the tower",
        )
        return config


class Merger(TowerMLP):
    """Makes one token of each square of neighbouring patches. Its norm sees a patch or the whole square."""

    def __init__(self, config: TowerConfig, init: Init, *, norm_of_square: bool) -> None:
        self.width = config.hidden_size * config.spatial_merge_size**2
        super().__init__(init, (self.width, self.width, config.out_hidden_size), "gelu", prefix="linear_")
        self.norm_width = self.width if norm_of_square else config.hidden_size
        self.norm = LayerNorm(init, self.norm_width, _EPS)

    def __call__(self, x: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return super().__call__(self.norm(x.reshape(-1, self.norm_width)).reshape(-1, self.width))


class Tower(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        width = config.hidden_size

        def block() -> TowerBlock:
            mlp = TowerMLP(
                init, (width, config.intermediate_size, width), config.hidden_act, prefix="linear_"
            )
            return TowerBlock(config, init, mlp, LayerNorm)

        self.config = config
        self.patch_embed: Any = Holder(proj=patch_projection(init, config.patch_width, width, bias=True))
        self.pos_embed: Any = Holder(
            weight=init((config.num_position_embeddings, width), Spec((None, "embed")))
        )
        self.blocks = nnx.List([block() for _ in range(config.depth)])
        self.merger = Merger(config, init, norm_of_square=False)
        self.deepstack_merger_list = nnx.List(
            [Merger(config, init, norm_of_square=True) for _ in config.deepstack_visual_indexes]
        )

    def __call__(
        self, patches: jax.Array, grids_G3: jax.Array, largest_frame: int, remat: bool = False
    ) -> jax.Array:
        """For each token, its embedding and then what each of the decoder's first layers gets added."""
        config = self.config
        merge = config.spatial_merge_size
        index = jnp.arange(len(patches) // merge**2)
        cells = locate(grids_G3, index)
        live = index < grids_G3.prod(axis=1).sum()
        # A frame goes by the number of its first token.
        frames = jnp.where(live, index - cells.row * grids_G3[cells.grid, 2] - cells.column, -1).repeat(
            merge**2
        )
        places = patch_places(cells.row, cells.column, merge)
        angles = axial_angles(config.rope, places, config.hidden_size // config.num_heads)
        sizes = (merge * grids_G3[cells.grid, 1:]).repeat(merge**2, axis=0)

        x = self.patch_embed.proj(patches)
        x = (x + self._positions(places, sizes).astype(x.dtype)) * (frames[:, None] >= 0)
        deep = []
        for number, block in enumerate(self.blocks):
            x = call_block(
                f"visual.blocks.{number}", block, x, angles, frames, remat=remat, longest=largest_frame
            )
            if number in config.deepstack_visual_indexes:
                deep.append(self.deepstack_merger_list[config.deepstack_visual_indexes.index(number)](x))
        return jnp.concatenate([self.merger(x), *deep], axis=-1)

    def _positions(self, places_P2: jax.Array, sizes_P2: jax.Array) -> jax.Array:
        """The learned square of positions, stretched over each frame by bilinear interpolation."""
        side = math.isqrt(self.config.num_position_embeddings)
        exact = places_P2.astype(jnp.float32) * (side - 1) / jnp.maximum(sizes_P2 - 1, 1)
        before = jnp.floor(exact)
        total = jnp.zeros(())
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            at = jnp.minimum(before.astype(int) + jnp.array(corner), side - 1)
            share = (1 - jnp.abs(exact - before - jnp.array(corner))).prod(axis=1, keepdims=True)
            total += share * self.pos_embed.weight[...][at[:, 0] * side + at[:, 1]]
        return total


def tower_rules(config: TowerConfig) -> tuple[Rule, ...]:
    return (
        patch_rule(config),
        Rule("visual.patch_embed.proj.bias"),
        Rule("visual.pos_embed.weight"),
        Rule("visual.blocks.{n}.{module:norm1|norm2}.{kind:weight|bias}"),
        Rule("visual.blocks.{n}.attn.{module:qkv|proj}.{kind:weight|bias}"),
        Rule("visual.blocks.{n}.mlp.{module:linear_fc1|linear_fc2}.{kind:weight|bias}"),
        Rule("visual.merger.{module:norm|linear_fc1|linear_fc2}.{kind:weight|bias}"),
        Rule("visual.deepstack_merger_list.{n}.{module:norm|linear_fc1|linear_fc2}.{kind:weight|bias}"),
    )
