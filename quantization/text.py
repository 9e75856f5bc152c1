"""Text files as people save them."""

import os
from pathlib import Path

from weight_mapping.errors import ConfigError
from weight_mapping.files import decode_text


def local_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for an unknown user."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise ConfigError(f"A file is given by its path, not as {path!r:.80}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """A file of at most `limit` bytes, as `decode` reads it."""
    try:
        with local_path(path).open("rb") as file:
            return decode(file.read(limit + 1), limit, path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path!s:.300}: {error.strerror}.") from None


def decode(data: bytes, limit: int, name: object) -> str:
    """Text in any of Unicode's encodings. Lines end in LF."""
    if len(data) > limit:
        raise ConfigError(f"{name} is larger than the limit of {limit:,} bytes.")
    text = decode_text(data, name, ConfigError)
    if "\0" in text:
        raise ConfigError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
