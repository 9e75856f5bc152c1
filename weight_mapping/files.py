"""Paths, which may be in a bucket, and the small JSON files of a checkpoint."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, cast

from weight_mapping.buckets import EXTRAS, BucketPath
from weight_mapping.errors import CheckpointError, ConfigError, Error

MAX_JSON_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"


def as_path(location: str | os.PathLike[str]) -> Path:
    """A local path with `~` expanded, or a `BucketPath` for a URL such as `gs://bucket/folder`."""
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise ConfigError(f"A folder is given as a path or a string that is not empty, not {location!r}.")
    if "://" not in text:
        return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if text.partition("://")[0] not in EXTRAS:
        raise CheckpointError(
            f"{text} is no folder, gs:// or s3:// bucket, or hub id such as Qwen/Qwen3-0.6B."
        )
    return cast(Path, BucketPath.of(text))


def is_local(path: Path) -> bool:
    return "://" not in os.fspath(path)


def file_size(path: Path) -> int:
    return path.stat().st_size


def modified(path: Path) -> int | str:
    status: Any = path.stat()
    return status.st_mtime_ns if isinstance(status, os.stat_result) else status.version


def stamp(path: Path) -> tuple[Any, ...]:
    """Changes whenever a file is written or replaced, even by a copy that keeps its size and its date."""
    try:
        status: Any = path.stat()
    except OSError:
        return ()
    if isinstance(status, os.stat_result):
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return tuple(status)


def try_lock(descriptor: int) -> bool:
    """Hold a file or a folder until the descriptor is closed. False if another process holds it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some network file systems have no locks.
        pass
    return True


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}, "
            "or give the model's hub id."
        )


def decode_text(data: bytes, where: object, error_type: type[Error] = CheckpointError) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise error_type(
            f"{where} is not {error.encoding.upper()} text: {error.reason} at byte {error.start}. "
            "Save it as UTF-8."
        ) from None


def parse_json(data: bytes, where: object, kind: type = dict) -> Any:
    try:
        value = json.loads(decode_text(data, where))
    except RecursionError:
        raise CheckpointError(f"{where} is nested too deeply to be read as JSON.") from None
    except ValueError as error:
        raise CheckpointError(
            f"{where} is not valid JSON: {error}. Repair it or download it again."
        ) from None
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "list"
        raise CheckpointError(f"{where} must hold a JSON {wanted}, not a {type(value).__name__}.")
    return value


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        if file_size(path) > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for a JSON file.")
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
    refuse_pointer(path, data)
    return parse_json(data, path, kind)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def readable(size: float) -> str:
    """A number of bytes, in the unit that suits it."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {units[power]}"
