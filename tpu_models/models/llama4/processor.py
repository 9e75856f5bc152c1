"""Llama 4's inputs: an image laid on a canvas of square tiles, and one more tile that shows all of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np

from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    Vocabulary,
    read_settings,
    require_stored,
)
from tpu_models.media.tiles import TileProcessor, TileSettings
from tpu_models.models.llama4.config import TowerConfig
from weight_mapping.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings(TileSettings):
    max_patches: Annotated[int, 1, 1024] = 16
    """The most tiles on a canvas."""
    resize_to_max_canvas: bool = False


class CanvasProcessor(TileProcessor):
    normalized_in = ml_dtypes.bfloat16  # As in training.

    def __init__(self, tower: TowerConfig, folder: Path | None, vocabulary: Vocabulary) -> None:
        super().__init__(
            tower.image_token_index, tower.image_size, (tower.side // tower.shuffle) ** 2, folder
        )
        self._tower = tower
        self._vocabulary = vocabulary

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self.settings(options)
        image = read_image(source)
        tile = self.tile
        size = (image.height, image.width)
        down, across = grid = best_canvas(*size, tile, settings)
        self.require_grid(grid, max_tokens, "`max_patches`")
        height, width = size_on_canvas(*size, grid, tile, settings)
        canvas = np.zeros((down * tile, across * tile, 3), np.uint8)
        canvas[:height, :width] = settings.resize(image, height, width)
        return self.cut(canvas, image, settings)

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

    def settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self.stored("image")
        require_stored(stored, "size", self.tile, {"height": self.tile, "width": self.tile})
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
