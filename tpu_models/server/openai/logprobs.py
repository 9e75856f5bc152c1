"""Log-probabilities in the shapes of OpenAI's two routes. Long lists are iterators, for `json_pieces`."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_models.engine.frontend.spelling import Spellings
from tpu_models.engine.requests.logprobs import Packed, chosen, unpack

_FLOOR = -9999.0
"""JSON has no infinity."""


def for_chat(spellings: Spellings, positions: Sequence[Packed], top: int) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data, _ = spellings[token]
        return {"token": text, "logprob": max(logprob, _FLOOR), "bytes": list(data)}

    content = (
        entry(*chosen(position)[:2]) | {"top_logprobs": [entry(*each) for each in _ranked(position)[:top]]}
        for position in positions
    )
    return {"content": content, "refusal": None}


def for_vllm(spellings: Spellings, positions: Sequence[Packed | None]) -> Iterator[Any]:
    return (
        position
        and {
            token: {"logprob": max(logprob, _FLOOR), "rank": rank, "decoded_token": spellings[token].text}
            for token, (logprob, rank) in unpack(position).items()
        }
        for position in positions
    )


class Columns:
    """For one choice of `/v1/completions`. Offsets count the characters of its text, across chunks."""

    def __init__(self, spellings: Spellings, skip_special_tokens: bool) -> None:
        self._spellings = spellings
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, int, Packed | None]] = []

    def add(self, tokens: Sequence[int], positions: Sequence[Packed | None], echo: str | None = None) -> None:
        """`echo` is the prompt's text, which may lack a BOS or a first space that its tokens have."""
        for token, position in zip(tokens, positions, strict=True):
            text, data, special = self._spellings[token]
            if echo is None:
                data = b"" if special and self._skip_special_tokens else data
            elif (special or not self._offset) and not echo.startswith(text, self._offset):
                data = b"" if special else data.removeprefix(b" ")
            self._rows.append((text, self._offset, position))
            self._offset += len(self._decoder.decode(data))
        if echo is not None:
            self._decoder.reset()
            self._offset = len(echo)

    def take(self) -> dict[str, Any]:
        rows = self._rows
        self._rows = []
        return {
            "top_logprobs": (position and self._by_text(position) for _, _, position in rows),
            "tokens": [text for text, _, _ in rows],
            "text_offset": [offset for _, offset, _ in rows],
            "token_logprobs": [position and max(chosen(position)[1], _FLOOR) for _, _, position in rows],
        }

    def _by_text(self, position: Packed) -> dict[str, float]:
        """Two tokens may be spelled alike, as a byte and a letter are. The likelier one stands."""
        found: dict[str, float] = {}
        for token, logprob in _ranked(position):
            found.setdefault(self._spellings[token].text, max(logprob, _FLOOR))
        return found


def _ranked(position: Packed) -> list[tuple[int, float]]:
    entries = sorted(unpack(position).items(), key=lambda item: item[1][1])
    return [(token, logprob) for token, (logprob, _) in entries]
