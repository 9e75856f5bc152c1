"""The vision tower of Llama 4: square tiles, each encoded by itself and then shrunk by a pixel shuffle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx

from tpu_models.layers import Block, DecoderConfig, Init, Linear, Spec
from tpu_models.layers.fields import Count, Positive, Size, read
from tpu_models.layers.linear import project
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.norm import LayerNorm
from tpu_models.layers.passes import DensePass
from tpu_models.layers.remat import call_block
from tpu_models.layers.rope import Rope, read_axial_rope, rotate
from tpu_models.layers.vision.tower import SegmentAttention, VisionLM, axial_angles, place
from weight_mapping import Rule

_gelu = ACTIVATIONS["gelu"]


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    hidden_size: Size = 768
    intermediate_size: Size = 5632
    num_hidden_layers: Annotated[int, 1, 1024] = 34
    num_attention_heads: Size = 16
    image_size: Size = 448
    patch_size: Size = 14
    norm_eps: Positive = 1e-5
    pixel_shuffle_ratio: Annotated[float, 1 / 1024, 1] = 0.5
    projector_input_dim: Size = 4096
    projector_output_dim: Size = 4096
    vision_output_dim: Size = 7680
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu"] = "gelu"
    multi_modal_projector_bias: Literal[False] = False
    vision_feature_layer: Literal[-1] = -1
    vision_feature_select_strategy: Literal["default"] = "default"
    # These three stand beside `vision_config` in the file.
    boi_token_index: Count = 200080
    eoi_token_index: Count = 200081
    image_token_index: Count = 200092
    rope: Rope

    @classmethod
    def read(cls, values: Mapping[str, Any], outer: Mapping[str, Any]) -> Self:
        tokens = {
            f"{name}_token_index": outer.get(f"{name}_token_id", outer.get(f"{name}_token_index"))
            for name in ("boi", "eoi", "image")
        }
        config, require = read(cls, {**values, **tokens}, rope=read_axial_rope(values)), DecoderConfig.require
        require(
            config.hidden_size % (4 * config.num_attention_heads) == 0,
            "the tower's heads must be a multiple of 4 wide",
        )
        require(
            config.image_size % (config.patch_size * config.shuffle) == 0
            and config.intermediate_size == config.hidden_size / config.pixel_shuffle_ratio**2,
            "`pixel_shuffle_ratio` must fit the tower's `image_size`, `hidden_size` and `intermediate_size`",
        )
        require(
            config.projector_input_dim == config.projector_output_dim == config.vision_output_dim,
            "`projector_input_dim`, `projector_output_dim` and `vision_output_dim` must be equal",
        )
        return config

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.image_size // self.patch_size

    @property
    def shuffle(self) -> int:
        """The side of the square of patches that makes one token."""
        return round(1 / self.pixel_shuffle_ratio)


class Holder(nnx.Module):
    """A level of transformers' names that computes nothing itself."""

    def __init__(self, **modules: nnx.Module) -> None:
        for name, module in modules.items():
            setattr(self, name, module)


class TowerAttention(SegmentAttention):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        outer, inner = ("embed", config.hidden_size), ("heads", config.hidden_size)
        self.q_proj, self.k_proj, self.v_proj = (Linear(init, outer, inner, bias=True) for _ in range(3))
        self.o_proj, self.heads = Linear(init, inner, outer, bias=True), config.num_attention_heads

    def __call__(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        projected = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(*x.shape[:-1], self.heads, -1) for y in projected)
        q, k = (rotate(y, angles, adjacent=True) for y in (q, k))
        return self.o_proj(self.attend(q, k, v, jnp.zeros(len(angles), int), len(angles)).reshape(x.shape))


class TowerMLP(nnx.Module):
    def __init__(self, init: Init, inputs: int, width: int, outputs: int, *, bias: bool) -> None:
        self.fc1 = Linear(init, ("embed", inputs), ("mlp", width), bias=bias)
        self.fc2 = Linear(init, ("mlp", width), ("embed", outputs), bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(_gelu(self.fc1(x)))


class TowerBlock(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        width = config.hidden_size
        self.input_layernorm = LayerNorm(init, width, config.norm_eps)
        self.self_attn = TowerAttention(config, init)
        self.post_attention_layernorm = LayerNorm(init, width, config.norm_eps)
        self.mlp = TowerMLP(init, width, config.intermediate_size, width, bias=True)

    def __call__(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x), angles)
        return x + self.mlp(self.post_attention_layernorm(x))


class Tower(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        self.config, width, wide = config, config.hidden_size, config.vision_output_dim
        pixels = config.num_channels * config.patch_size**2
        self.patch_embedding: Any = Holder(linear=Linear(init, (None, pixels), ("embed", width)))
        self.class_embedding = init((width,), Spec(("embed",)))
        self.positional_embedding_vlm = init((config.side**2 + 1, width), Spec((None, "embed")))
        self.layernorm_pre, self.layernorm_post = (LayerNorm(init, width, config.norm_eps) for _ in range(2))
        layers = nnx.List([TowerBlock(config, init) for _ in range(config.num_hidden_layers)])
        self.model: Any = Holder(layers=layers)
        self.vision_adapter: Any = Holder(
            mlp=TowerMLP(init, config.intermediate_size, wide, wide, bias=False)
        )

    def __call__(self, tiles_BCHW: jax.Array, remat: bool = False) -> jax.Array:
        config, side, shuffle = self.config, self.config.side, self.config.shuffle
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

    def __call__(  # type: ignore[override]
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        aspect_ratios: Any = None,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
        **others: Any,
    ) -> jax.Array:
        """Takes what transformers' processor returns. The tokens already show the `aspect_ratios`."""
        tokens = self._checked(input_ids, others, attention_mask=attention_mask, segment_ids=segment_ids)
        x, config = self.embed(tokens), self.vision_model.config
        if pixel_values is not None:
            tiles = self._pixels("pixel_values", pixel_values, 3, config.image_size, config.image_size)
            x = place(x, tokens == config.image_token_index, self.encode(tiles, remat=remat), "image")
        pass_ = DensePass.of(tokens.shape, attention_mask, position_ids, segment_ids, remat)
        return self.logits(self.decode(x, pass_))

    def encode(self, *inputs: jax.Array, remat: bool = False) -> jax.Array:
        x = self.vision_model(inputs[0].astype(self.embed_tokens.dtype), remat)
        return self.multi_modal_projector.linear_1(x.reshape(-1, x.shape[-1]))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.llama4.processor import TileProcessor  # Brings in Pillow.

        return TileProcessor(self.vision_model.config, folder, vocabulary)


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
