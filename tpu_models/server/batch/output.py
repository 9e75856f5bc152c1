"""The file of answers, which a killed run leaves whole but for its last line."""

import io
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from weight_mapping.buckets import BucketPath
from weight_mapping.errors import InputError
from weight_mapping.files import is_local, try_lock

_PART_SECONDS = 10
_PART_BYTES = 8 << 20


class Output(Protocol):
    def lines(self) -> Iterator[bytes]:
        """What earlier runs wrote."""

    def replace(self, lines: Iterable[bytes]) -> None:
        """All of it, at once."""

    def append(self, line: bytes) -> None: ...


def open_output(path: Any) -> AbstractContextManager[Output]:
    return _on_disk(path) if is_local(path) else _in_bucket(path)


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.stream = _locked(path)

    def lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from file

    def replace(self, lines: Iterable[bytes]) -> None:
        temporary = self._path.with_name(f".{self._path.name}.unfinished")
        stream = _locked(temporary)
        stream.truncate(0)
        stream.writelines(lines)
        stream.flush()
        os.fsync(stream.fileno())
        shutil.copymode(self._path, temporary)
        temporary.replace(self._path)
        self.stream.close()
        self.stream = stream

    def append(self, line: bytes) -> None:
        self.stream.write(line)
        self.stream.flush()


def _locked(path: Path) -> BinaryIO:
    stream = path.open("ab")
    if not try_lock(stream.fileno()):
        stream.close()
        raise InputError(f"Another run is writing to {path}.")
    return stream


@contextmanager
def _on_disk(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} must be a file, since a later run reads it again.")
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _File(path.resolve())
    try:
        yield file
        os.fsync(file.stream.fileno())
    finally:
        file.stream.close()


class _Object:
    """An object cannot grow. So answers go to parts beside it, which are joined at the end."""

    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self._folder = path.parent / f"{path.name}.unfinished"
        self._held = bytearray()
        self._sent = time.monotonic()
        self.parts = sorted(self._folder.sizes())

    def lines(self) -> Iterator[bytes]:
        for path in [self._path] * self._path.is_file() + self.parts:
            with io.BufferedReader(path.open("rb"), _PART_BYTES) as file:
                yield from file

    def replace(self, lines: Iterable[bytes]) -> None:
        """A kill after the upload leaves answers twice, and the next run drops the second."""
        self._path.upload(lines)
        for part in self.parts:
            part.remove()
        self.parts = []

    def append(self, line: bytes) -> None:
        self._held += line
        if len(self._held) >= _PART_BYTES or time.monotonic() - self._sent >= _PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._held:
            part = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
            part.upload([self._held])
            self.parts.append(part)
            self._held.clear()
        self._sent = time.monotonic()


@contextmanager
def _in_bucket(path: BucketPath) -> Iterator[Output]:
    if not path.is_file():
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        path.upload([])  # A bucket that takes no writes is found out before any work is done.
    output = _Object(path)
    try:
        yield output
    finally:
        output.flush()
    if output.parts:
        output.replace(output.lines())
