"""Gemma 4's inputs: an image of its own shape, as large as a budget of tokens allows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from einops import rearrange

from tpu_models.fields import Positive
from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    PixelSettings,
    Processor,
    read_settings,
    require_fit,
    require_stored,
)
from tpu_models.models.gemma4.config import Gemma4Config
from weight_mapping.errors import InputError

_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True, kw_only=True)
class Settings(PixelSettings):
    resample: Annotated[int, 0, 5] = 3
    image_mean: tuple[float, ...] = (0.0,)
    image_std: tuple[Positive, ...] = (1.0,)
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class BudgetProcessor(Processor):
    def __init__(self, config: Gemma4Config, folder: Path | None) -> None:
        super().__init__({"image": config.media.image_token_id}, folder)
        self.two_way = bool(config.use_bidirectional_attention)
        self._media = config.media
        self._tower = config.vision

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self._settings(options)
        image = read_image(source)
        side = self._tower.pooling_kernel_size
        cell = side * self._tower.patch_size
        down, across = grid = _grid(image.height, image.width, cell, int(settings.max_soft_tokens))
        require_fit(down * across, max_tokens, "`max_soft_tokens`")
        self.require_one_step(down * across)
        if max(grid) * side > self._tower.position_embedding_size:
            raise InputError("It has more patches on a side than the tower has positions.")
        return Item(kind, [settings.resize(image, down * cell, across * cell)[None]], down * across, grid)

    def expand(self, item: Item) -> list[int]:
        return [self._media.boi_token_id, *[self.tokens["image"]] * item.rows, self._media.eoi_token_id]

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        patch = self._tower.patch_size
        grid = rearrange(
            self._settings({}).normalize(piece[0]), "(y i) (x j) c -> y x (i j c)", i=patch, j=patch
        )
        count = grid.shape[0] * grid.shape[1]
        pooled = self._tower.pooling_kernel_size**2
        patches, places = self._blank(next(budget for budget in _BUDGETS if budget * pooled >= count))
        patches[0, :count] = grid.reshape(count, -1)
        places[0, :count] = np.indices(grid.shape[:2])[::-1].reshape(2, -1).T
        return patches, places

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        largest = self._settings(self.options).max_soft_tokens
        return (self._blank(budget) for budget in _BUDGETS if budget <= largest)

    def _blank(self, budget: int) -> tuple[np.ndarray, np.ndarray]:
        count = budget * self._tower.pooling_kernel_size**2
        patches = np.zeros((1, count, 3 * self._tower.patch_size**2), np.float32)
        return patches, np.full((1, count, 2), -1, np.int32)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self.stored("image")
        for name in ("patch_size", "pooling_kernel_size"):
            require_stored(stored, name, getattr(self._tower, name))
        return read_settings(Settings, stored, options, ("max_soft_tokens",))


def _grid(height: int, width: int, cell: int, budget: int) -> tuple[int, int]:
    """Tokens down and across. The float arithmetic is that of transformers."""
    factor = math.sqrt(budget * cell**2 / (height * width))
    down = math.floor(factor * height / cell)
    across = math.floor(factor * width / cell)
    if not down:
        return 1, min(width // height, budget)
    return (down, across) if across else (min(height // width, budget), 1)
