"""Log-probabilities packed as bytes. Dicts of objects would take many times the memory."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpu_models.engine.requests.outputs import Logprob, Logprobs

Packed = bytes
"""One position: its token, log-probability and rank, then the likeliest tokens with theirs."""

_CHOSEN = struct.Struct("=ifi")
_ALTERNATIVE = struct.Struct("=if")


def pack(token: int, logprob: float, rank: int, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> Packed:
    pairs = np.stack([top_tokens.astype(np.int32), top_logprobs.astype(np.float32).view(np.int32)], axis=1)
    return _CHOSEN.pack(token, logprob, rank) + pairs.tobytes()


def chosen(position: Packed) -> tuple[int, float, int]:
    """The position's own token, its log-probability and its rank."""
    return _CHOSEN.unpack_from(position)


def unpack(position: Packed) -> dict[int, tuple[float, int]]:
    """The log-probability and the rank of the position's own token, and then of the likeliest ones."""
    token, logprob, rank = chosen(position)
    entries = {token: (logprob, rank)}
    for rank, (token, logprob) in enumerate(_ALTERNATIVE.iter_unpack(position[_CHOSEN.size :]), 1):
        entries.setdefault(token, (logprob, rank))
    return entries


def expand(positions: Sequence[Packed | None], spell: Callable[[int], str | None]) -> list[Any]:
    """In the form that users get. A position without scores stays None."""

    def objects(position: Packed) -> Logprobs:
        return {token: Logprob(*entry, spell(token)) for token, entry in unpack(position).items()}

    return [position and objects(position) for position in positions]
