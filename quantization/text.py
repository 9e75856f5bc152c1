"""Text files as people save them."""

import codecs
import os
from pathlib import Path

from weight_mapping.errors import ConfigError


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """A file of at most `limit` bytes in UTF-8, or in UTF-16 with a byte-order mark. Lines end in LF."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is larger than the limit of {limit:,} bytes.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
