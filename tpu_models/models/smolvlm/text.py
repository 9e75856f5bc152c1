"""SmolVLM: Llama with SigLIP's tower, whose patches are joined by a pixel shuffle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from tpu_models.fields import Count, Size, read, section
from tpu_models.layers import Block, CausalLM, Init, Linear
from tpu_models.layers.arrays import as_array, concrete
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.blocks import Holder
from tpu_models.layers.vision.tower import VisionLM, place
from tpu_models.models import llama
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, Architecture, Rules
from tpu_models.models.siglip import SiglipConfig, SiglipTower, siglip_rules
from weight_mapping import Ignore, Rule
from weight_mapping.errors import InputError


@dataclass(frozen=True, kw_only=True)
class TowerConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


@dataclass(frozen=True, kw_only=True)
class SmolVLMConfig(llama.LlamaConfig):
    image_token_id: Count = 128257
    scale_factor: Size = 2
    """The side of the square of patches that makes one token."""
    vision: TowerConfig | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = section(values, "text_config") or {}
        cls.require(text.get("model_type", "llama") == "llama", "the `text_config` must be a Llama's")
        outer = {key: values.get(key) for key in ("image_token_id", "scale_factor", "tie_word_embeddings")}
        config = super().read({**text, **outer})
        if (tower := section(values, "vision_config")) is None:
            return config
        vision = read(TowerConfig, tower)
        cls.require(vision.side % config.scale_factor == 0, "`scale_factor` must divide a tile's patches")
        return replace(config, vision=vision)


class SmolVLM(VisionLM):
    config: SmolVLMConfig
    towers = ("vision_model", "connector")

    def __init__(
        self, config: SmolVLMConfig, init: Init, layers: Sequence[Block], tower: TowerConfig
    ) -> None:
        super().__init__(config, init, layers)
        self.vision_model = SiglipTower(tower, init)
        axes = (None, tower.hidden_size * config.scale_factor**2), ("embed", config.hidden_size)
        self.connector: Any = Holder(modality_projection=Holder(proj=Linear(init, *axes)))

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        pixel_attention_mask: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        """Takes what transformers' processor returns: tiles `[B, tiles, 3, H, W]`, padded with blank ones."""
        x, pass_ = super().prepare(input_ids, attention_mask, **others)
        if pixel_values is None:
            return x, pass_
        size = self.vision_model.config.image_size
        stacked = as_array(pixel_values)
        stacked = stacked.reshape(-1, *stacked.shape[2:]) if stacked.ndim == 5 else stacked
        tiles = self._pixels("pixel_values", stacked, 3, size, size)
        real = tiles.any(axis=(1, 2, 3))
        partial = jnp.zeros((), bool)
        if pixel_attention_mask is not None:
            partial = (real & ~as_array(pixel_attention_mask).reshape(len(tiles), -1).all(axis=1)).any()
        if concrete(partial) and partial:
            raise InputError("`pixel_attention_mask` hides part of a tile. Only whole tiles are supported.")
        order = np.flatnonzero(real) if concrete(real) else jnp.argsort(~real, stable=True)
        rows = jnp.where(partial, jnp.nan, self.encode(tiles[order], remat=pass_.remat))
        count = real.sum() * (self.vision_model.config.side // self.config.scale_factor) ** 2
        return place(x, as_array(input_ids) == self.config.image_token_id, rows, "image", count), pass_

    def encode(self, *inputs: jax.Array, remat: bool = False) -> jax.Array:
        x = self.vision_model(inputs[0].astype(self.embed_tokens.dtype), remat)
        scale = self.config.scale_factor
        side = self.vision_model.config.side // scale
        x = rearrange(x, "b (y i x j) c -> (b y x) (i j c)", y=side, i=scale, j=scale)
        return self.connector.modality_projection.proj(x)

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.smolvlm.processor import SplitProcessor  # Brings in Pillow.

        tower = self.vision_model.config
        rows = (tower.side // self.config.scale_factor) ** 2
        return SplitProcessor(self.config.image_token_id, tower.image_size, rows, folder)


def build(config: SmolVLMConfig, init: Init) -> CausalLM:
    text = llama.build(config, init)
    return text if config.vision is None else SmolVLM(config, init, text.layers, config.vision)


def rules(config: SmolVLMConfig) -> Rules:
    tower: Rules = (Ignore(r"model\.(vision_model|connector)\..*", why="the config has no `vision_config`"),)
    if config.vision:
        tower = (
            *siglip_rules(config.vision, "vision_model"),
            Rule("connector.modality_projection.proj.weight"),
        )
    return (*DECODER, *ATTENTION, *GATED_MLP, *tower)


SMOLVLM = Architecture(
    ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration", "idefics3", "smolvlm"),
    SmolVLMConfig,
    build,
    rules,
    prefixes=({"": "model.text_model.", "lm_head.": "", "vision_model.": "model.", "connector.": "model."},),
)
