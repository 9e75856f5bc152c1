"""The text and the bytes of single tokens, which decoding would replace or strip."""

import re
from typing import Any, NamedTuple

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    text: str
    """Part of a character is shown as `bytes:\\xe2\\x80`, which keeps tokens apart as keys."""
    data: bytes
    special: bool = False


class Spellings(dict[int, Spelling]):
    """By token id, worked out on first use. `tokenizer` is that of transformers, or None."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder if tokenizer else {}
        self._bytes: dict[str, int] = {}
        if "ByteLevel" in str(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", "")):
            # Printable bytes stand for themselves, and the others follow in order from U+0100.
            shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
            hidden = [byte for byte in range(256) if byte not in shown]
            self._bytes = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}

    def __missing__(self, token: int) -> Spelling:
        return self.setdefault(token, self._spell(token))

    def _spell(self, token: int) -> Spelling:
        added = self._added.get(token)
        if added and (added.special or self._bytes):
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
