"""Log-probabilities in the shapes of OpenAI's two routes."""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.outputs import Logprobs

_FLOOR = -9999.0
"""JSON has no infinity."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    text: str
    """Part of a character is shown as `bytes:\\xe2\\x80`, which keeps tokens apart as keys."""
    data: bytes
    special: bool = False


class Speller:
    """A token's own bytes, which decoding would replace or strip."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.spell = functools.cache(self._spell)
        self._tokenizer = tokenizer.loaded if tokenizer.exists else None
        self._added = self._tokenizer.added_tokens_decoder if self._tokenizer else {}
        self._bytes: dict[str, int] = {}
        if "ByteLevel" in str(getattr(getattr(self._tokenizer, "backend_tokenizer", None), "decoder", "")):
            # Printable bytes stand for themselves, and the others follow in order from U+0100.
            shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
            hidden = [byte for byte in range(256) if byte not in shown]
            self._bytes = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}

    def _spell(self, token: int) -> Spelling:
        if added := self._added.get(token):
            return Spelling(added.content, added.content.encode(), added.special)
        piece = self._tokenizer.convert_ids_to_tokens(token) if self._tokenizer else None
        if piece is None:
            return Spelling(f"token_id:{token}", b"")
        if set(piece) <= self._bytes.keys():
            data = bytes(map(self._bytes.__getitem__, piece))
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            data = bytes.fromhex(byte[1])
        else:
            data = piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        try:
            return Spelling(data.decode(), data)
        except UnicodeDecodeError:
            return Spelling("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)


def for_chat(speller: Speller, tokens: Sequence[int], found: Sequence[Logprobs], top: int) -> dict[str, Any]:
    def entry(token: int, logprobs: Logprobs) -> dict[str, Any]:
        text, data, _ = speller.spell(token)
        return {"token": text, "logprob": max(logprobs[token].logprob, _FLOOR), "bytes": list(data)}

    content = [
        entry(token, logprobs) | {"top_logprobs": [entry(each, logprobs) for each in _ranked(logprobs)[:top]]}
        for token, logprobs in zip(tokens, found, strict=True)
    ]
    return {"content": content, "refusal": None}


def for_vllm(found: Sequence[Logprobs | None]) -> list[dict[int, Any] | None]:
    return [
        logprobs
        and {
            token: {"logprob": max(it.logprob, _FLOOR), "rank": it.rank, "decoded_token": it.decoded_token}
            for token, it in logprobs.items()
        }
        for logprobs in found
    ]


class Columns:
    """For one choice of `/v1/completions`. Offsets count the characters of its text, across chunks."""

    def __init__(self, speller: Speller, skip_special_tokens: bool) -> None:
        self._spell, self._skip = speller.spell, skip_special_tokens
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        self._rows: list[tuple[str, int, float | None, dict[str, float] | None]] = []

    def add(self, tokens: Sequence[int], found: Sequence[Logprobs | None], echo: str | None = None) -> None:
        """`echo` is the prompt's text, which may lack a BOS or a first space that its tokens have."""
        for token, logprobs in zip(tokens, found, strict=True):
            text, data, special = self._spell(token)
            if echo is None:
                data = b"" if special and self._skip else data
            elif (special or not self._offset) and not echo.startswith(text, self._offset):
                data = b"" if special else data.removeprefix(b" ")
            values = (
                {each: max(logprobs[each].logprob, _FLOOR) for each in _ranked(logprobs)} if logprobs else {}
            )
            top = {self._spell(each).text: value for each, value in values.items()}
            self._rows.append((text, self._offset, values.get(token), top or None))
            self._offset += len(self._decoder.decode(data))
        if echo is not None:
            self._decoder.reset()
            self._offset = len(echo)

    def take(self) -> dict[str, list[Any]]:
        rows, self._rows = self._rows, []
        names = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _ranked(logprobs: Logprobs) -> list[int]:
    return sorted(logprobs, key=lambda token: logprobs[token].rank)
