"""The vision tower of Llama 4: square tiles, each encoded by itself and then shrunk by a pixel shuffle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx

from tpu_models.layers import Block, DecoderConfig, Init, Linear, Spec
from tpu_models.layers.arrays import as_array
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.norm import LayerNorm
from tpu_models.layers.passes import DensePass
from tpu_models.layers.remat import call_block
from tpu_models.layers.vision.blocks import Holder, TileAttention, TowerMLP
from tpu_models.layers.vision.tower import VisionLM, axial_angles, place
from tpu_models.models.llama4.config import TowerConfig
from weight_mapping import Rule

_gelu = ACTIVATIONS["gelu"]


class TowerBlock(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        width = config.hidden_size
        self.input_layernorm = LayerNorm(init, width, config.norm_eps)
        self.self_attn = TileAttention(init, width, config.num_attention_heads)
        self.post_attention_layernorm = LayerNorm(init, width, config.norm_eps)
        self.mlp = TowerMLP(init, (width, config.intermediate_size, width), "gelu")

    def __call__(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x), angles)
        return x + self.mlp(self.post_attention_layernorm(x))


class Tower(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        self.config = config
        width = config.hidden_size
        wide = config.vision_output_dim
        pixels = config.num_channels * config.patch_size**2
        self.patch_embedding: Any = Holder(linear=Linear(init, (None, pixels), ("embed", width)))
        self.class_embedding = init((width,), Spec(("embed",)))
        self.positional_embedding_vlm = init((config.side**2 + 1, width), Spec((None, "embed")))
        self.layernorm_pre, self.layernorm_post = (LayerNorm(init, width, config.norm_eps) for _ in range(2))
        layers = nnx.List([TowerBlock(config, init) for _ in range(config.num_hidden_layers)])
        self.model: Any = Holder(layers=layers)
        self.vision_adapter: Any = Holder(
            mlp=TowerMLP(init, (config.intermediate_size, wide, wide), "gelu", bias=False)
        )

    def __call__(self, tiles_BCHW: jax.Array, remat: bool = False) -> jax.Array:
        config = self.config
        side = self.config.side
        shuffle = self.config.shuffle
        x = self.patch_embedding.linear(
            rearrange(tiles_BCHW, "b c (y i) (x j) -> b (y x) (c i j)", y=side, x=side)
        )
        last = jnp.broadcast_to(self.class_embedding[...], x[:, :1].shape)
        x = self.layernorm_pre(jnp.concatenate([x, last], axis=1) + self.positional_embedding_vlm[...])
        # Columns, then rows, from 1. The class token is not turned.
        places = np.vstack([np.stack(divmod(np.arange(side**2), side)[::-1], axis=-1) + 1, (0, 0)])
        angles = axial_angles(
            config.rope, jnp.asarray(places), config.hidden_size // config.num_attention_heads
        )
        for index, layer in enumerate(self.model.layers):
            x = call_block(f"vision_model.model.layers.{index}", layer, x, angles, remat=remat)
        x = self.layernorm_post(x)[:, :-1]
        x = rearrange(x, "b (y i x j) c -> b (y x) (i j c)", y=side // shuffle, i=shuffle, j=shuffle)
        return _gelu(self.vision_adapter.mlp(x))


class Llama4WithVision(VisionLM):
    towers = ("vision_model", "multi_modal_projector")

    def __init__(self, config: DecoderConfig, init: Init, layers: Sequence[Block], tower: Tower) -> None:
        super().__init__(config, init, layers)
        self.vision_model = tower
        axes = (None, tower.config.vision_output_dim), ("embed", config.hidden_size)
        self.multi_modal_projector: Any = Holder(linear_1=Linear(init, *axes))

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        aspect_ratios: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        """Takes what transformers' processor returns. The tokens already show the `aspect_ratios`."""
        x, pass_ = super().prepare(input_ids, attention_mask, **others)
        if pixel_values is not None:
            config = self.vision_model.config
            tiles = self._pixels("pixel_values", pixel_values, 3, config.image_size, config.image_size)
            rows = self.encode(tiles, remat=pass_.remat)
            x = place(x, as_array(input_ids) == config.image_token_index, rows, "image")
        return x, pass_

    def encode(self, *inputs: jax.Array, remat: bool = False) -> jax.Array:
        x = self.vision_model(inputs[0].astype(self.embed_tokens.dtype), remat)
        return self.multi_modal_projector.linear_1(x.reshape(-1, x.shape[-1]))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.llama4.processor import CanvasProcessor  # Brings in Pillow.

        return CanvasProcessor(self.vision_model.config, folder, vocabulary)


TOWER_RULES = (
    Rule("vision_model.{table:class_embedding|positional_embedding_vlm}"),
    Rule("vision_model.patch_embedding.linear.weight"),
    Rule("vision_model.layernorm_{when:pre|post}.{kind:weight|bias}"),
    Rule("vision_model.model.{L}.{module:input|post_attention}_layernorm.{kind:weight|bias}"),
    Rule("vision_model.model.{L}.self_attn.{p:q|k|v|o}_proj.{kind:weight|bias}"),
    Rule("vision_model.model.{L}.mlp.fc{n}.{kind:weight|bias}"),
    Rule("vision_model.vision_adapter.mlp.fc{n}.weight"),
    Rule("multi_modal_projector.linear_1.weight"),
)
