"""SmolVLM's inputs: an image stretched over whole tiles, and one more tile that shows all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from tpu_models.fields import Size, section
from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    read_settings,
    require_stored,
)
from tpu_models.media.tiles import TileProcessor, TileSettings
from weight_mapping.errors import ConfigError

_MAX_SIDE = 4096
_FRAME = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class Settings(TileSettings):
    resample: Annotated[int, 0, 5] = 1
    longest_edge: Size = 1456
    do_image_splitting: bool = True


class SplitProcessor(TileProcessor):
    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self.settings(options)
        tile = self.tile
        image = read_image(source)
        height, width = _with_longest_edge(image.height, image.width, settings.longest_edge)
        down, across = grid = _tiles(height, width, tile) if settings.do_image_splitting else (1, 1)
        self.require_grid(grid, max_tokens, "`size`")
        # Each resizing blurs a little, so the model must get the same three steps that it was trained on.
        image = image.resize((width, height), settings.resample)
        image = image.resize((across * tile, down * tile), settings.resample)
        return self.cut(np.asarray(image), image, settings)

    def expand(self, item: Item) -> list[int]:
        down, across = item.grid
        # The text before each tile, and after the last.
        texts = []
        for row, column in np.ndindex(down, across) if item.pieces[1:] else ():
            texts.append("\n" * (row > 0 and column == 0) + f"{_FRAME}<row_{row + 1}_col_{column + 1}>")
        texts.append("\n\n" * bool(texts) + f"{_FRAME}<global-img>")
        tile = [self.tokens["image"]] * item.rows
        return [token for text in texts for token in self.tokenize(text) + tile] + self.tokenize(_FRAME)

    def settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self.stored("image")
        require_stored(stored, "max_image_size", {"longest_edge": self.tile})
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
