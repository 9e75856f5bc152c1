"""SmolVLM's inputs: an image stretched over whole tiles, and one more tile that shows all of it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from einops import rearrange

from tpu_models.fields import Positive, Size, section
from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    PixelSettings,
    Processor,
    read_settings,
    require_fit,
    stored_settings,
)
from weight_mapping.errors import ConfigError

_MAX_SIDE = 4096
_FRAME = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class Settings(PixelSettings):
    resample: Annotated[int, 0, 5] = 1
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[Positive, ...] = (0.5,)
    longest_edge: Size = 1456
    do_image_splitting: bool = True


class SplitProcessor(Processor):
    def __init__(self, tile: int, rows: int, token: int, folder: Path | None) -> None:
        self.tokens = {"image": token}
        self._tile = tile
        self._rows = rows
        self._stored = functools.cache(functools.partial(stored_settings, folder, "image"))

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self._settings(options)
        tile = self._tile
        image = read_image(source)
        height, width = _with_longest_edge(image.height, image.width, settings.longest_edge)
        down, across = grid = _tiles(height, width, tile) if settings.do_image_splitting else (1, 1)
        require_fit(self._rows * (down * across + (grid != (1, 1))), max_tokens, "`size`")
        # Each resizing blurs a little, so the model must get the same three steps that it was trained on.
        image = image.resize((width, height), settings.resample)
        image = image.resize((across * tile, down * tile), settings.resample)
        pieces = list(rearrange(np.asarray(image), "(y h) (x w) c -> (y x) 1 h w c", y=down, x=across))
        overview = [settings.resize(image, tile, tile)[None]] if pieces[1:] else []
        return Item(kind, pieces + overview, self._rows, grid)

    def placeholder(self, kind: str) -> int:
        return self.tokens[kind]

    def expand(self, item: Item) -> list[int]:
        down, across = item.grid
        # The text before each tile, and after the last.
        texts = []
        for row, column in np.ndindex(down, across) if item.pieces[1:] else ():
            texts.append("\n" * (row > 0 and column == 0) + f"{_FRAME}<row_{row + 1}_col_{column + 1}>")
        texts.append("\n\n" * bool(texts) + f"{_FRAME}<global-img>")
        tile = [self.tokens["image"]] * item.rows
        return [token for text in texts for token in self.tokenize(text) + tile] + self.tokenize(_FRAME)

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self._settings({}).normalize(piece).transpose(0, 3, 1, 2),)

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        yield (np.zeros((1, 3, self._tile, self._tile), np.float32),)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self._stored()
        if (tile := stored.get("max_image_size")) not in (None, {"longest_edge": self._tile}):
            raise ConfigError(
                f"The preprocessor's `max_image_size` is {tile!r}, and the model's is {self._tile}."
            )
        size = section(options, "size") or section(stored, "size") or {"longest_edge": None}
        if size.get("height") or "longest_edge" not in size:
            raise ConfigError(f"The preprocessor's `size` takes a `longest_edge`, not {size!r:.80}.")
        values = {**stored, "longest_edge": size["longest_edge"]}
        return read_settings(Settings, values, options, ("size", "do_image_splitting"))


def _with_longest_edge(height: int, width: int, edge: int) -> tuple[int, int]:
    """The same shape, with an even shorter side. The float arithmetic is that of transformers."""
    shorter = _shorter_side(height, width, edge)
    shorter = max(shorter + shorter % 2, 1)
    height, width = (shorter, edge) if width >= height else (edge, shorter)
    if max(height, width) <= _MAX_SIDE:
        return height, width
    shorter = max(_shorter_side(height, width, _MAX_SIDE), 1)
    return (shorter, _MAX_SIDE) if width >= height else (_MAX_SIDE, shorter)


def _tiles(height: int, width: int, tile: int) -> tuple[int, int]:
    """Down and across: the longer side is rounded up to whole tiles, and then the shorter one."""
    longer = -(-max(height, width) // tile)
    shorter = max(-(-_shorter_side(height, width, longer * tile) // tile), 1)
    return (shorter, longer) if width >= height else (longer, shorter)


def _shorter_side(height: int, width: int, longer: int) -> int:
    aspect = width / height
    return int(longer / aspect if width >= height else longer * aspect)
