"""SigLIP's vision tower (arXiv 2303.15343), which several families use: square tiles of one size."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
from einops import rearrange
from flax import nnx

from tpu_models.fields import Positive, Size
from tpu_models.layers import DecoderConfig, Init, Spec
from tpu_models.layers.config import Activation
from tpu_models.layers.norm import LayerNorm
from tpu_models.layers.remat import call_block
from tpu_models.layers.vision.blocks import Holder, TileAttention, TowerMLP, patch_projection
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class SiglipConfig:
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, 1, 1024] = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        divides = self.hidden_size % self.num_attention_heads == 0
        DecoderConfig.require(divides, "the tower's `num_attention_heads` must divide its `hidden_size`")
        DecoderConfig.require(self.side, "the tower's `image_size` must hold a patch")

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.image_size // self.patch_size


class SiglipBlock(nnx.Module):
    def __init__(self, config: SiglipConfig, init: Init) -> None:
        width = config.hidden_size
        self.layer_norm1 = LayerNorm(init, width, config.layer_norm_eps)
        self.self_attn = TileAttention(init, width, config.num_attention_heads, "out_proj")
        self.layer_norm2 = LayerNorm(init, width, config.layer_norm_eps)
        self.mlp = TowerMLP(init, (width, config.intermediate_size, width), config.hidden_act)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class SiglipTower(nnx.Module):
    def __init__(self, config: SiglipConfig, init: Init) -> None:
        width = config.hidden_size
        self.config = config
        self.embeddings: Any = Holder(
            patch_embedding=patch_projection(init, 3 * config.patch_size**2, width, bias=True),
            position_embedding=Holder(weight=init((config.side**2, width), Spec((None, "embed")))),
        )
        self.encoder: Any = Holder(
            layers=nnx.List([SiglipBlock(config, init) for _ in range(config.num_hidden_layers)])
        )
        self.post_layernorm = LayerNorm(init, width, config.layer_norm_eps)

    def __call__(self, tiles_BCHW: jax.Array, remat: bool = False) -> jax.Array:
        """`[B, patches, D]`. Pixels past the last whole patch are left out."""
        side = self.config.side
        whole = tiles_BCHW[..., : side * self.config.patch_size, : side * self.config.patch_size]
        x = self.embeddings.patch_embedding(
            rearrange(whole, "b c (y i) (x j) -> b (y x) (c i j)", y=side, x=side)
        )
        x = x + self.embeddings.position_embedding.weight[...]
        for index, layer in enumerate(self.encoder.layers):
            x = call_block(f"encoder.layers.{index}", layer, x, remat=remat)
        return self.post_layernorm(x)


def siglip_rules(config: SiglipConfig, path: str) -> tuple[Rule, ...]:
    """For a tower at this path of the model."""
    return (
        Rule(
            path + ".embeddings.patch_embedding.weight",
            layout="out colour row column -> out (colour row column)",
            sizes={"row": config.patch_size, "column": config.patch_size},
        ),
        Rule(path + ".embeddings.patch_embedding.bias"),
        Rule(path + ".embeddings.position_embedding.weight"),
        Rule(path + ".encoder.{L}.layer_norm{n}.{kind:weight|bias}"),
        Rule(path + ".encoder.{L}.self_attn.{p:q|k|v|out}_proj.{kind:weight|bias}"),
        Rule(path + ".encoder.{L}.mlp.fc{n}.{kind:weight|bias}"),
        Rule(path + ".post_layernorm.{kind:weight|bias}"),
    )
