"""A request's images and video, as plain data."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """Pixels that the tower encodes at once, into the rows of the tokens from `start` to `end`."""

    start: int
    end: int
    kind: str
    pixels: np.ndarray
    key: bytes
    """A digest of all that the rows depend on."""


@dataclass(frozen=True)
class Attachments:
    pieces: Sequence[Piece]
    """In the order of the prompt."""
    positions: np.ndarray | None
    """`[prompt length, axes]`, where rotary positions are not the tokens' indices."""

    def within(self, start: int, end: int) -> Sequence[Piece]:
        first = bisect_right(self.pieces, start, key=lambda piece: piece.end)
        return self.pieces[first : bisect_left(self.pieces, end, key=lambda piece: piece.start)]

    def identity(self, start: int, end: int) -> bytes:
        """What these tokens depend on beside their ids. Nothing for text, whose pages any prompt shares."""
        keys = b"".join(piece.key for piece in self.within(start, end))
        return keys + self.positions[start:end].tobytes() if keys and self.positions is not None else keys

    def rotary(self, start: int, end: int) -> np.ndarray:
        """`[end - start, axes]`. Past the prompt, text counts on from its largest position."""
        if self.positions is None:
            return np.arange(start, end)[:, None]
        length, axes = self.positions.shape
        following = self.positions[-1].max() + 1
        later = following + np.arange(max(start - length, 0), end - length)
        return np.vstack([self.positions[start:end], later[:, None].repeat(axes, axis=1)])
