"""The folder that a checkpoint is written to, which passes for one only once it is whole."""

import errno
import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from weight_mapping import folder, hub, parallel
from weight_mapping.buckets import REQUESTS, BucketError
from weight_mapping.errors import CheckpointError
from weight_mapping.files import as_path, file_size, is_local, json_bytes, read_json, readable, try_lock

_JOB = "job.json"
_MOVING = "moving"
_WRITER = "writer"
_CLAIMS = "claims"
_TEMPORARY = ".tmp"


class Destination:
    """Files appear whole or not at all in a subfolder, and move up at the end, with config.json last."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = Path(os.path.realpath(path)) if is_local(path) else path
        self.overwrite = overwrite

    @staticmethod
    def at(location: hub.Source, overwrite: bool) -> "Destination":
        path = as_path(location)
        return (Destination if is_local(path) else BucketDestination)(path, overwrite)

    @functools.cached_property
    def stage(self) -> Path:
        """Where the files are written."""
        return self.path / folder.UNFINISHED

    @property
    def _unfinished(self) -> Path:
        """Where the notes on the job are kept."""
        return self.stage

    def check(self, source: Path) -> None:
        """Refuse to write over the source, or over anything else unless that was asked for."""
        if _holds(self.path, source):
            raise CheckpointError(f"{self.path} holds the source, {source}. Choose another destination.")
        with self._explained():
            if self.path.exists() and not self.path.is_dir():
                raise CheckpointError(f"{self.path} is a file. Give a folder to write the checkpoint to.")
            self._require_free()

    def earlier_job(self) -> dict[str, Any]:
        """What the unfinished files were written for."""
        try:
            return read_json(self._unfinished / _JOB)
        except BucketError:
            raise
        except CheckpointError:
            return {}

    @contextmanager
    def writing(self, job: dict[str, Any] | None) -> Iterator[None]:
        """Hold the folder. Unfinished files stay if they belong to the same job; None is like no other."""
        with self._explained(), ExitStack() as held:
            self._hold(held)
            if job is None or self.earlier_job() != job:
                _remove(self._unfinished / _JOB)
                self._discard()
                self.write(self._unfinished / _JOB, [json_bytes(job or {})])
            yield

    def has(self, file: Path, size: int) -> bool:
        return file.exists() and file_size(file) == size

    def require_room(self, needed: int) -> None:
        if is_local(self.path) and needed > (free := shutil.disk_usage(self.path).free):
            raise CheckpointError(
                f"The checkpoint needs {readable(needed)} of disk space in {self.path}, and {readable(free)} "
                "is free. Make room, or choose another disk."
            )

    def write(self, file: Path, contents: Iterable[Any]) -> None:
        file.parent.mkdir(exist_ok=True)
        temporary = file.with_name(file.name + _TEMPORARY)
        try:
            with temporary.open("wb") as stream:
                stream.writelines(contents)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)

    def write_small(self, files: Mapping[str, bytes]) -> None:
        """By their paths in the checkpoint. The last of them is written last."""
        for name, data in files.items():
            self.write(self.stage / name, [data])

    def publish(self, names: Sequence[str], replaces: Callable[[Path], bool]) -> None:
        """Move these entries up in order, in place of an old checkpoint's. Other files stay."""
        self._require_free()  # Where there are no locks, this is the last chance to notice another writer.
        self.write(self.stage / _MOVING, [])
        new = set(names)
        old = [entry for entry in self.path.iterdir() if entry.name in new or replaces(entry)]
        for entry in sorted(old, key=lambda entry: (entry.name != folder.CONFIG, entry.is_dir())):
            _remove(entry)
        for name in names:
            self._move_up(name)
        _remove(self.stage / _MOVING)
        _remove(self.stage)

    def _move_up(self, name: str) -> None:
        (self.stage / name).rename(self.path / name)

    def _hold(self, held: ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock(held)
        self._require_free()  # Another writer may have finished since `check`.
        self._unfinished.mkdir(exist_ok=True)

    def _discard(self) -> None:
        for entry in list(self._unfinished.iterdir()):
            if entry.name not in (_MOVING, _WRITER):
                _remove(entry)

    def _is_taken(self) -> bool:
        return any(entry.name not in (folder.UNFINISHED, "lost+found") for entry in self.path.iterdir())

    def _require_free(self) -> None:
        if self.overwrite or not self.path.exists():
            return
        half_moved = (self._unfinished / _MOVING).exists() and not (self.path / folder.CONFIG).exists()
        if self._is_taken() and not half_moved:
            raise CheckpointError(
                f"{self.path} exists and is not empty. Choose another folder, or replace the checkpoint "
                "in it with --overwrite (overwrite=True)."
            )

    def _lock(self, held: ExitStack) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        held.callback(os.close, descriptor)
        if not try_lock(descriptor):
            raise CheckpointError(f"Another process is writing to {self.path}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = " Make room and run this again: a conversion resumes where it stopped." if full else ""
            reason = getattr(error, "strerror", None) or error
            raise CheckpointError(f"Cannot write to {self.path}: {reason}.{remedy}") from None


class BucketDestination(Destination):
    """A bucket can neither rename nor lock.

    In an empty folder the files go straight to their places, and config.json, which comes last, makes them a
    checkpoint. The subfolder notes each name first, so that a later try knows which files are its own. Beside
    other files they are staged as on a disk, and the server copies them.
    """

    path: Any

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        self._writer = uuid.uuid4().hex.encode()
        self._claims = self._unfinished / _CLAIMS
        self._claimed: set[str] = set()

    @functools.cached_property
    def stage(self) -> Any:
        return self._unfinished if self._is_taken() else self.path

    @property
    def _unfinished(self) -> Any:
        return self.path / folder.UNFINISHED

    def has(self, file: Path, size: int) -> bool:
        return self._sizes.get(file) == size

    def write(self, file: Any, contents: Iterable[Any]) -> None:
        self._require_own()
        name = file.relative_to(self.path).parts[0]
        if name != folder.UNFINISHED and name not in self._claimed:
            (self._claims / name).upload([])
            self._claimed.add(name)
        file.upload(contents)

    def write_small(self, files: Mapping[str, bytes]) -> None:
        def write(name: str) -> None:
            self.write(self.stage / name, [files[name]])

        *others, last = files
        list(parallel.ahead(write, others, REQUESTS))
        write(last)

    def publish(self, names: Sequence[str], replaces: Callable[[Path], bool]) -> None:
        if self.stage == self.path:
            self._unfinished.remove()
        else:
            super().publish(names, replaces)

    @functools.cached_property
    def _sizes(self) -> dict[Path, int]:
        return self.stage.sizes()

    def _move_up(self, name: str) -> None:
        (self._unfinished / name).copy_to(self.path / name)

    def _hold(self, held: ExitStack) -> None:
        self._require_free()
        if self.stage == self.path and self._is_taken():
            raise CheckpointError(f"Another process has written to {self.path} meanwhile. Run this again.")
        (self._unfinished / _WRITER).upload([self._writer])

    def _require_own(self) -> None:
        """A writer that was killed looks like one at work, so the later one goes on and the earlier stops."""
        with suppress(FileNotFoundError):
            if (self._unfinished / _WRITER).read_bytes() == self._writer:
                return
        raise CheckpointError(f"Another process is writing to {self.path}.")

    def _discard(self) -> None:
        for claim in list(self._claims.iterdir()) if self.stage == self.path else ():
            (self.path / claim.name).remove()
        super()._discard()

    def _is_taken(self) -> bool:
        """Markers and empty subfolders do not count, and nor do the files of an unfinished try."""
        own = {claim.name for claim in self._claims.iterdir()} - {folder.CONFIG} | {folder.UNFINISHED}
        return any(entry.is_file() or entry.sizes() for entry in self.path.iterdir() if entry.name not in own)


def _holds(path: Path, source: Path) -> bool:
    """Whether the source, or what one of its entries links to, is in this folder."""
    if not (is_local(path) and is_local(source)):
        return (os.fspath(source).rstrip("/") + "/").startswith(os.fspath(path).rstrip("/") + "/")
    if not (path.exists() and source.is_dir()):
        return False
    links = [entry.resolve().parent for entry in source.iterdir() if entry.is_symlink()]
    return any(
        place.exists() and place.samefile(path) for place in (source, *source.resolve().parents, *links)
    )


def _remove(path: Any) -> None:
    if not is_local(path):
        path.remove()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
