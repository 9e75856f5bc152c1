"""Where a user's image or video comes from. Nothing here reaches the network."""

import base64
import io
import os
import re
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from weight_mapping.errors import InputError

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_file(source: Any) -> bool:
    """Whether it is still encoded, as opposed to pixels."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def open_file(source: Any) -> IO[bytes]:
    """From a path, a `file:` or `data:` URL, bytes, or an open file, which stays open."""
    if hasattr(source, "read"):
        source = _whole(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and source[:5].lower() == "data:":
        return io.BytesIO(_data(source))
    if isinstance(source, str) and _SCHEME.match(source):
        if not source.lower().startswith(("file:///", "file://localhost/")):
            raise InputError(
                f"{source:.80} is a URL, and none is fetched. Download it, and give its path or bytes."
            )
        source = unquote(urlsplit(source).path)
    try:
        path = Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"{os.fspath(source)!r:.200} is not a file.")
        return path.open("rb")
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read {os.fspath(source)!r:.200}: {reason}.") from None


def name_of(source: Any) -> str:
    """For messages."""
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5].lower() != "data:")
    return os.fspath(source) if is_path else "The data"


def _whole(file: Any) -> bytes:
    """From its start, since a conversation's images are read again at each turn."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        if isinstance(data := file.read(), bytes):
            return data
    except (OSError, ValueError):
        pass
    raise InputError("A file object must be open for reading bytes.")


def _data(url: str) -> bytes:
    header, comma, body = url.partition(",")
    if not comma:
        raise InputError("A data URL has the form data:image/png;base64,...")
    data = unquote_to_bytes(body.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return data
    data = b"".join(data.split()).rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InputError("The data URL's base64 is damaged.") from None
