"""A local folder that stands for a training run's folder in a bucket.

Orbax, TensorBoard and tokenizers write to the local one. What they have finished is copied to the bucket.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.writer import is_replaced
from weight_mapping import parallel
from weight_mapping.buckets import BucketPath

KEPT = 2
"""How many checkpoints a run keeps."""
CONFIGS = ("config.json", "adapter_config.json")
_CHECKPOINTS = "checkpoints"
_EVENTS = "runs"
_COMMITTED = "commit_success.txt"
"""As Orbax does, this file comes last, and a checkpoint without it does not count."""
_PIECE_BYTES = 16 << 20


class Mirror:
    """As a path it is the local folder, and in a message the URL. A clean exit sends the result."""

    def __init__(self, bucket: BucketPath) -> None:
        self._bucket = bucket
        self._local = Path(tempfile.mkdtemp(prefix="tpu-models-run-"))

    def __fspath__(self) -> str:
        return str(self._local)

    __str__ = __fspath__

    def __format__(self, spec: str) -> str:
        return format(str(self._bucket), spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            if kind is None:
                self._send_result()
        finally:
            shutil.rmtree(self._local, ignore_errors=True)

    def fetch_last(self) -> None:
        """The last whole checkpoint, if there is one."""

        def fetch(file: BucketPath) -> None:
            local = self._local / file.relative_to(self._bucket)
            local.parent.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as source, local.open("wb") as target:
                shutil.copyfileobj(source, target, _PIECE_BYTES)

        for step in self._steps()[-1:]:
            list(parallel.ahead(fetch, self._folder(step).sizes()))

    def send_checkpoint(self, step: int) -> None:
        """With the events so far. Older checkpoints leave the bucket once this one is whole there."""

        def send(file: Path) -> None:
            (self._bucket / file.relative_to(self._local).as_posix()).upload(_pieces(file))

        local = self._local / _CHECKPOINTS / str(step)
        self.discard(step)  # A killed run may have left a part of it.
        files = [file for file in _files(local) if file != local / _COMMITTED]
        list(parallel.ahead(send, [*files, *_files(self._local / _EVENTS)]))
        (self._folder(step) / _COMMITTED).upload([])
        kept = self._steps()[-KEPT:]
        for each in self._begun():
            if each not in kept:
                self.discard(each)

    def discard(self, step: int) -> None:
        (self._folder(step) / _COMMITTED).remove()
        self._folder(step).remove()

    def _send_result(self) -> None:
        entries = [entry for entry in self._local.iterdir() if entry.name not in (_CHECKPOINTS, _EVENTS)]
        entries.sort(key=lambda entry: entry.name in CONFIGS)
        is_model = (self._local / CONFIGS[0]).exists()
        target = Destination.at(self._bucket, overwrite=True)
        with target.writing(None):
            for file in (file for entry in entries for file in _files(entry)):
                target.write(target.stage / file.relative_to(self._local).as_posix(), _pieces(file))
            target.publish([entry.name for entry in entries], lambda old: is_model and is_replaced(old))

    def _folder(self, step: int) -> BucketPath:
        return self._bucket / _CHECKPOINTS / str(step)

    def _begun(self) -> list[int]:
        names = (entry.name for entry in (self._bucket / _CHECKPOINTS).iterdir())
        return sorted(int(name) for name in names if name.isdecimal())

    def _steps(self) -> list[int]:
        return [step for step in self._begun() if (self._folder(step) / _COMMITTED).exists()]


def _files(entry: Path) -> list[Path]:
    return [file for file in (entry, *entry.rglob("*")) if file.is_file()]


def _pieces(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
