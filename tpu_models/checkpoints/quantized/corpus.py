"""A text file as windows of tokens, to calibrate or to measure a model on."""

import os
from typing import Any

from quantization.text import read_text
from weight_mapping.errors import InputError

MAX_BYTES = 64 << 20
_CHARACTERS_PER_TOKEN = 32  # Far above any real average. It only spares tokenizing text that is not needed.


def read_corpus(file: str | os.PathLike[str]) -> str:
    text = read_text(file, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{file} holds no text.")
    return text


def windows(text: str, tokenizer: Any, size: int, limit: int | None = None) -> list[list[int]]:
    """The first `limit` tokens, in windows of `size`. Each starts with BOS if the tokenizer adds one."""
    text = text if limit is None else text[: limit * _CHARACTERS_PER_TOKEN]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:limit]
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = size - len(start)
    cut = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    if not cut or len(cut[0]) < 2:
        raise InputError(f"The text has only {len(ids)} token, and at least two are needed.")
    return [window for window in cut if len(window) > 1]
