"""What the processors share whose towers take square tiles of one size."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from einops import rearrange
from PIL import Image

from tpu_models.fields import Positive
from tpu_models.media.processor import Item, PixelSettings, Processor, require_fit


@dataclass(frozen=True, kw_only=True)
class TileSettings(PixelSettings):
    resample: Annotated[int, 0, 5] = 2
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[Positive, ...] = (0.5,)


class TileProcessor(Processor):
    normalized_in: Any = np.float32

    def __init__(self, token: int, tile: int, rows: int, folder: Path | None) -> None:
        """A tile is `tile` pixels on a side, and fills `rows` tokens."""
        super().__init__({"image": token}, folder)
        self.tile = tile
        self.rows = rows

    @abstractmethod
    def settings(self, options: Mapping[str, Any]) -> TileSettings:
        """The checkpoint's, with a user's `options`."""

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.settings({}).normalize(piece, self.normalized_in).transpose(0, 3, 1, 2),)

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        yield (np.zeros((1, 3, self.tile, self.tile), np.float32),)

    def require_grid(self, grid: tuple[int, int], max_tokens: int, remedy: str) -> None:
        """Refuse so many tiles down and across if they do not fit, with their overview."""
        require_fit(self.rows * (grid[0] * grid[1] + (grid != (1, 1))), max_tokens, remedy)

    def cut(self, canvas: np.ndarray, image: Image.Image, settings: TileSettings) -> Item:
        """The canvas's tiles and, if there are several, an overview of the image."""
        tile = self.tile
        pieces = list(rearrange(canvas, "(y h) (x w) c -> (y x) 1 h w c", h=tile, w=tile))
        if len(pieces) > 1:
            pieces.append(settings.resize(image, tile, tile)[None])
        return Item("image", pieces, self.rows, (canvas.shape[0] // tile, canvas.shape[1] // tile))
