"""Llama 4's inputs: an image laid on a canvas of square tiles, and one more tile that shows all of it."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from einops import rearrange

from tpu_models.fields import Positive
from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    PixelSettings,
    Processor,
    Vocabulary,
    read_settings,
    require_fit,
    stored_settings,
)
from tpu_models.models.llama4.config import TowerConfig
from weight_mapping.errors import ConfigError, InputError


@dataclass(frozen=True, kw_only=True)
class Settings(PixelSettings):
    resample: Annotated[int, 0, 5] = 2
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[Positive, ...] = (0.5,)
    max_patches: Annotated[int, 1, 1024] = 16
    """The most tiles on a canvas."""
    resize_to_max_canvas: bool = False


class TileProcessor(Processor):
    def __init__(self, tower: TowerConfig, folder: Path | None, vocabulary: Vocabulary) -> None:
        self._tower = tower
        self._vocabulary = vocabulary
        self.tokens = {"image": tower.image_token_index}
        self._stored = functools.cache(functools.partial(stored_settings, folder, "image"))

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self._settings(options)
        image = read_image(source)
        tile = self._tower.image_size
        size = (image.height, image.width)
        rows = (self._tower.side // self._tower.shuffle) ** 2
        down, across = grid = best_canvas(*size, tile, settings)
        require_fit(rows * (down * across + (grid != (1, 1))), max_tokens, "`max_patches`")
        height, width = size_on_canvas(*size, grid, tile, settings)
        canvas = np.zeros((down * tile, across * tile, 3), np.uint8)
        canvas[:height, :width] = settings.resize(image, height, width)
        pieces = list(rearrange(canvas, "(y h) (x w) c -> (y x) 1 h w c", y=down, x=across))
        return Item(
            kind, pieces + ([settings.resize(image, tile, tile)[None]] if pieces[1:] else []), rows, grid
        )

    def placeholder(self, kind: str) -> int | None:
        return self._vocabulary("<|image|>")

    def expand(self, item: Item) -> list[int]:
        names = ("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>")
        found = [token for token in map(self._vocabulary, names) if token is not None]
        if len(found) < len(names):
            raise InputError(f"Laying out an image needs a tokenizer with {', '.join(names)}.")
        overview, beside, below = found
        down, across = item.grid
        tower = self._tower
        tile = [tower.image_token_index] * item.rows
        canvas = ([*tile, beside] * (across - 1) + [*tile, below]) * down if item.pieces[1:] else []
        return [tower.boi_token_index, *canvas, overview, *tile, tower.eoi_token_index]

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        # The model was trained on pixels that were normalized in bfloat16.
        return (self._settings({}).normalize(piece, ml_dtypes.bfloat16).transpose(0, 3, 1, 2),)

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        yield (np.zeros((1, 3, self._tower.image_size, self._tower.image_size), np.float32),)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self._stored()
        tile = self._tower.image_size
        if stored.get("size") not in (None, tile, {"height": tile, "width": tile}):
            raise ConfigError(
                f"The preprocessor's `size` is {stored['size']!r}, and the model's tiles are {tile}."
            )
        return read_settings(Settings, stored, options, ("max_patches", "resize_to_max_canvas"))


def best_canvas(height: int, width: int, tile: int, settings: Settings) -> tuple[int, int]:
    """Tiles down and across: the fewest that enlarge the image least or, failing that, shrink it least."""
    max_tiles = settings.max_patches
    grids = [(down, across) for down in range(1, max_tiles + 1) for across in range(1, max_tiles // down + 1)]
    scales = {grid: min(grid[0] * tile / height, grid[1] * tile / width) for grid in grids}
    holding = [scale for scale in scales.values() if scale >= 1]
    best = min(holding) if holding and not settings.resize_to_max_canvas else max(scales.values())
    return min((grid for grid in grids if scales[grid] == best), key=math.prod)


def size_on_canvas(
    height: int, width: int, grid: tuple[int, int], tile: int, settings: Settings
) -> tuple[int, int]:
    """The largest size of that shape that fits."""
    # transformers holds the canvas in float32, whose rounding now and then decides a row of pixels.
    box: list[Any] = [np.float32(count * tile) for count in grid]
    if not settings.resize_to_max_canvas:  # Then nothing is enlarged past one tile.
        box = [min(max(own, tile), limit) for own, limit in zip((height, width), box, strict=True)]
    if box[1] / width < box[0] / height:
        return max(1, int(min(height * (box[1] / width), box[0]))), int(box[1])
    return int(box[0]), max(1, int(min(width * (box[0] / height), box[1])))
