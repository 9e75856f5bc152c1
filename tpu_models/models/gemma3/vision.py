"""Gemma 3 with SigLIP's tower, whose patches are averaged in squares."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from einops import reduce
from flax import nnx

from tpu_models.layers import (
    Block,
    Init,
    Linear,
    OffsetRMSNorm,
)
from tpu_models.layers.arrays import as_array
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.tower import VisionLM, place
from tpu_models.models.gemma3.config import Gemma3Config
from tpu_models.models.siglip import SiglipTower
from weight_mapping.errors import InputError


class Projector(nnx.Module):
    def __init__(self, config: Gemma3Config, init: Init) -> None:
        width = config.vision.hidden_size
        self.mm_soft_emb_norm = OffsetRMSNorm(init, width, config.vision.layer_norm_eps)
        self.mm_input_projection = Linear(init, (None, width), ("embed", config.hidden_size))
        self.mm_input_projection.adaptable = False  # transformers holds a bare matrix.
        self.side = math.isqrt(config.images.mm_tokens_per_image)

    def __call__(self, x_BPD: jax.Array) -> jax.Array:
        step = math.isqrt(x_BPD.shape[1]) // self.side
        pattern = "b (y i x j) d -> (b y x) d"
        pooled = reduce(x_BPD.astype(jnp.float32), pattern, "mean", y=self.side, i=step, j=step)
        return self.mm_input_projection(self.mm_soft_emb_norm(pooled.astype(x_BPD.dtype)))


class Gemma3(VisionLM):
    config: Gemma3Config
    towers = ("vision_tower", "multi_modal_projector")

    def __init__(self, config: Gemma3Config, init: Init, layers: Sequence[Block], **options: Any) -> None:
        super().__init__(config, init, layers, **options)
        self.vision_tower = SiglipTower(config.vision, init)
        self.multi_modal_projector = Projector(config, init)

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        token_type_ids: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        x, pass_ = super().prepare(input_ids, attention_mask, **others)
        if pixel_values is None:
            return x, pass_
        size = self.config.vision.image_size
        rows = self.encode(self._pixels("pixel_values", pixel_values, 3, size, size), remat=pass_.remat)
        chosen = as_array(input_ids) == self.config.images.image_token_index
        join_images(pass_, chosen, token_type_ids)
        return place(x, chosen, rows, "image"), pass_

    def encode(self, *inputs: jax.Array, remat: bool = False) -> jax.Array:
        return self.multi_modal_projector(self.vision_tower(inputs[0].astype(self.embed_tokens.dtype), remat))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.gemma3.processor import SquareProcessor  # Brings in Pillow.

        return SquareProcessor(self.config.vision.image_size, self.config.images, folder)


def join_images(pass_: DensePass, chosen: jax.Array, types: Any) -> None:
    """The tokens of type 1 see each other both ways, or with no `types` the chosen ones."""
    if types is not None and (shape := as_array(types).shape) != chosen.shape:
        raise InputError(f"The token types are {list(shape)}, and the tokens {list(chosen.shape)}.")
    pass_.join(chosen if types is None else as_array(types) == 1)
