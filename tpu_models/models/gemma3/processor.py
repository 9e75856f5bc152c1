"""Gemma 3's inputs: an image stretched over one square tile, between blank lines."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from tpu_models.fields import Positive
from tpu_models.media.images import read_image
from tpu_models.media.processor import Item, PixelSettings, Processor, read_settings, stored_settings
from tpu_models.models.gemma3.text import ImageTokens
from weight_mapping.errors import ConfigError

_LONGEST_RUN = 31
"""Of the newlines that one token stands for."""


@dataclass(frozen=True, kw_only=True)
class Settings(PixelSettings):
    resample: Annotated[int, 0, 5] = 2
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[Positive, ...] = (0.5,)
    do_pan_and_scan: Literal[False] = False


class SquareProcessor(Processor):
    two_way = True

    def __init__(self, tile: int, images: ImageTokens, folder: Path | None) -> None:
        self.tokens = {"image": images.image_token_index}
        self._tile = tile
        self._rows = images.mm_tokens_per_image
        self._begin = images.boi_token_index
        self._end = images.eoi_token_index
        self._stored = functools.cache(functools.partial(stored_settings, folder, "image"))

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        self.require_one_step(self._rows)
        pixels = self._settings(options).resize(read_image(source), self._tile, self._tile)
        return Item(kind, [pixels[None]], self._rows, (1, 1))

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

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self._settings({}).normalize(piece).transpose(0, 3, 1, 2),)

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        yield (np.zeros((1, 3, self._tile, self._tile), np.float32),)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        stored = self._stored()
        if (size := stored.get("size")) not in (None, {"height": self._tile, "width": self._tile}):
            raise ConfigError(f"The preprocessor's `size` is {size!r:.80}, and the model's is {self._tile}.")
        return read_settings(Settings, stored, options, ("do_pan_and_scan",))
