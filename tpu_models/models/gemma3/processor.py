"""Gemma 3's inputs: an image stretched over one square tile, between blank lines."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tpu_models.media.images import read_image
from tpu_models.media.processor import Item, read_settings, require_stored
from tpu_models.media.tiles import TileProcessor, TileSettings
from tpu_models.models.gemma3.config import ImageTokens

_LONGEST_RUN = 31
"""Of the newlines that one token stands for."""


@dataclass(frozen=True, kw_only=True)
class Settings(TileSettings):
    do_pan_and_scan: Literal[False] = False


class SquareProcessor(TileProcessor):
    two_way = True

    def __init__(self, tile: int, images: ImageTokens, folder: Path | None) -> None:
        super().__init__(images.image_token_index, tile, images.mm_tokens_per_image, folder)
        self._begin = images.boi_token_index
        self._end = images.eoi_token_index

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        self.require_one_step(self.rows)
        pixels = self.settings(options).resize(read_image(source), self.tile, self.tile)
        return Item(kind, [pixels[None]], self.rows, (1, 1))

    def placeholder(self, kind: str) -> int:
        return self._begin

    def unwrap(self, kind: str, tokens: list[int]) -> list[int]:
        """Puts two newlines on each side of an image. They join those beside them, as they would in text."""
        runs = {ids[0]: n for n in range(1, _LONGEST_RUN + 1) if len(ids := self.tokenize("\n" * n)) == 1}
        newline = -1
        spelled = itertools.chain.from_iterable(
            [newline, newline, token, newline, newline]
            if token == self._begin
            else [newline] * runs.get(token, 0) or [token]
            for token in tokens
        )
        result = []
        for is_newline, group in itertools.groupby(spelled, lambda token: token == newline):
            own = list(group)
            result += self.tokenize("\n" * len(own)) if is_newline else own
        return result

    def expand(self, item: Item) -> list[int]:
        return [self._begin, *[self.tokens["image"]] * item.rows, self._end]

    def settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self.stored("image")
        require_stored(stored, "size", {"height": self.tile, "width": self.tile})
        return read_settings(Settings, stored, options, ("do_pan_and_scan",))
