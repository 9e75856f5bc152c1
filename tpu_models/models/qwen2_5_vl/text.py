"""Qwen2.5-VL: Qwen2 with a vision tower, and with positions in time, height and width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.fields import Count, Positive, section
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, GatedMLP, Init
from tpu_models.layers.arrays import as_array, concrete
from tpu_models.layers.passes import DensePass
from tpu_models.layers.rope import rope_settings, rotate
from tpu_models.layers.vision.grids import Run, rotary_positions
from tpu_models.layers.vision.tower import VisionLM, narrow, place, widen
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, Architecture, Rules
from tpu_models.models.qwen2 import Qwen2Config
from tpu_models.models.qwen2_5_vl.config import TowerConfig
from tpu_models.models.qwen2_5_vl.vision import Tower, tower_rules
from weight_mapping import Ignore
from weight_mapping.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Qwen2VLConfig(Qwen2Config):
    default_theta = 1_000_000.0

    rms_norm_eps: Positive = 1e-5
    max_window_layers: Count = 80
    mrope_section: tuple[Count, ...] = (16, 24, 24)
    """How many of a head's pairs each axis turns."""
    image_token_id: Count = 151655
    video_token_id: Count = 151656
    vision: TowerConfig | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        text = section(values, "text_config") or values
        rope = rope_settings(text, plain="mrope")
        outer = {key: values[key] for key in ("image_token_id", "video_token_id") if key in values}
        outer["tie_word_embeddings"] = values.get("tie_word_embeddings") or text.get("tie_word_embeddings")
        config = super().read(
            {**text, **outer, "rope_scaling": rope, "mrope_section": rope.get("mrope_section")}
        )
        cls.require(
            2 * sum(config.mrope_section) == config.head_size, "`mrope_section` must sum to half a head"
        )
        if (tower := section(values, "vision_config")) is None:
            return config
        return replace(config, vision=TowerConfig.read(tower).feeding(config))

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        return tuple(number % 3 for number, size in enumerate(self.mrope_section) for _ in range(size))


class ThreeAxisAttention(Attention):
    """`axes` says for each of a head's pairs whether time, height or width turns it."""

    def __init__(self, config: DecoderConfig, init: Init, axes: tuple[int, ...], **options: Any) -> None:
        super().__init__(config, init, **options)
        self.axes = axes

    def position(self, q: jax.Array, k: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        if positions.shape == q.shape[:-2]:  # Text, whose three positions are equal.
            return super().position(q, k, positions)
        axes = np.array(self.axes)
        frequencies = self.rope.frequencies_for(2 * len(axes), positions)
        angles = positions[..., None, axes].astype(jnp.float32) * frequencies
        return rotate(q, angles, self.rope.amplitude), rotate(k, angles, self.rope.amplitude)


class Qwen2VL(VisionLM):
    config: Any
    towers = ("visual",)

    def __init__(
        self, config: DecoderConfig, init: Init, layers: Sequence[Block], tower: Any, **options: Any
    ) -> None:
        super().__init__(config, init, layers, **options)
        self.visual = tower

    @property
    def media_tokens(self) -> dict[str, int]:
        return {"image": self.config.image_token_id, "video": self.config.video_token_id}

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        pixel_values: Any = None,
        image_grid_thw: Any = None,
        pixel_values_videos: Any = None,
        video_grid_thw: Any = None,
        second_per_grid_ts: Any = None,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        """Takes what transformers' processor returns. `position_ids` may be `[3, B, T]`."""
        three_axes = np.ndim(position_ids) == 3
        plain = (position_ids[0] if len(position_ids) == 4 else None) if three_axes else position_ids
        x, pass_ = super().prepare(
            input_ids, attention_mask, position_ids=plain, segment_ids=segment_ids, remat=remat, **others
        )
        tokens = as_array(input_ids)
        runs = list[Run]()
        for kind, token, pixels, grids, seconds in (
            ("image", self.config.image_token_id, pixel_values, image_grid_thw, None),
            ("video", self.config.video_token_id, pixel_values_videos, video_grid_thw, second_per_grid_ts),
        ):
            if pixels is not None or grids is not None:
                rows, run = self._see(kind, tokens == token, pixels, grids, seconds, remat)
                x = place(widen(x, self.feature_width), run.tokens_BT, rows, kind)
                runs.append(run)
        x = narrow(x, self.config.hidden_size, pass_)
        if three_axes:
            pass_.positions = jnp.moveaxis(jnp.asarray(position_ids)[-3:], 0, -1)
        elif runs and position_ids is None:
            live = jnp.ones(tokens.shape, bool) if pass_.live is None else pass_.live
            pass_.positions = rotary_positions(live, runs)
        return x, pass_

    def encode(self, *inputs: jax.Array) -> jax.Array:
        patches, grids = inputs
        return self.visual(patches.astype(self.embed_tokens.dtype), grids, len(patches))

    def processor(self, folder: Path | None, vocabulary: Any) -> Any:
        from tpu_models.models.qwen2_5_vl.processor import PatchProcessor  # Brings in Pillow.

        return PatchProcessor(self.visual.config, self.media_tokens, folder)

    def _intervals(self, seconds: Any, count: int) -> Any:
        """How many positions apart the steps of each grid are."""
        return (jnp.ones(count) if seconds is None else seconds) * self.visual.config.tokens_per_second

    def _see(
        self, kind: str, tokens: jax.Array, pixels: Any, grids: Any, seconds: Any, remat: bool
    ) -> tuple[jax.Array, Run]:
        config = self.visual.config
        name = "pixel_values" if kind == "image" else "pixel_values_videos"
        patches = self._pixels(name, pixels, config.patch_width)
        grids = np.asarray(grids) if concrete(grids) else grids
        cell = (1, config.spatial_merge_size, config.spatial_merge_size)
        largest = len(patches)
        fits = grids.shape[1:] == (3,) and grids.dtype.kind in "iu"
        if fits and concrete(grids):
            fits = grids.prod(axis=1).sum() == len(patches) and (grids > 0).all() and not (grids % cell).any()
            largest = int(grids[:, 1:].prod(axis=1).max(initial=0))
        seconds = None if seconds is None else jnp.asarray(seconds, jnp.float32)
        if not fits or (seconds is not None and seconds.shape != grids.shape[:1]):
            raise InputError(
                f"`{kind}_grid_thw` must give the grids of the {len(patches)} patches in `{name}`"
                + ("." if seconds is None else ", and `second_per_grid_ts` a number for each video.")
            )
        grids = jnp.asarray(grids) // jnp.array(cell)
        rows = self.visual(patches, grids, largest, remat)
        return rows, Run(tokens, grids, self._intervals(seconds, len(grids)))


def build(config: Qwen2VLConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = ThreeAxisAttention(
            config, init, config.rotary_axes, reach=config.reach(index), qkv_bias=True, out_bias=False
        )
        return Block(config, init, attention, GatedMLP(config, init))

    layers = [block(index) for index in range(config.num_hidden_layers)]
    if config.vision is None:
        return CausalLM(config, init, layers)
    return Qwen2VL(config, init, layers, Tower(config.vision, init))


NO_TOWER = (Ignore(r"(model\.)?visual\..*", why="the config has no `vision_config`"),)


def rules(config: Qwen2VLConfig) -> Rules:
    return (*DECODER, *ATTENTION, *GATED_MLP, *(tower_rules(config.vision) if config.vision else NO_TOWER))


PREFIXES = (
    {"": "model.", "lm_head.": "", "visual.": ""},
    {"": "model.language_model.", "lm_head.": "", "visual.": "model."},
    {"": "model.language_model.", "lm_head.": "", "visual.": ""},
    {"": "language_model.", "lm_head.": "", "visual.": ""},
)
QWEN2_5_VL = Architecture(
    ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "qwen2_5_vl_text"),
    Qwen2VLConfig,
    build,
    rules,
    PREFIXES,
)
