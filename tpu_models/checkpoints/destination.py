"""The folder that a checkpoint is written to, which passes for one only once it is whole."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from weight_mapping import folder
from weight_mapping.errors import CheckpointError
from weight_mapping.files import file_size, is_local, json_bytes, read_json, readable

_JOB = "job.json"
_MOVING = "moving"
_TEMPORARY = ".tmp"


class Destination:
    """Files appear whole or not at all in a subfolder, and move up at the end, with config.json last."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = Path(os.path.realpath(path)) if is_local(path) else path
        self.stage = self.path / folder.UNFINISHED
        self.overwrite = overwrite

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
            return read_json(self.stage / _JOB)
        except CheckpointError:
            return {}

    @contextmanager
    def writing(self, job: dict[str, Any] | None) -> Iterator[None]:
        """Hold the folder. Unfinished files stay if they belong to the same job; None is like no other."""
        with self._explained(), ExitStack() as held:
            if is_local(self.path):  # A bucket has neither folders nor locks.
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock(held)
            self._require_free()  # Another writer may have finished since `check`.
            if is_local(self.path):
                self.stage.mkdir(exist_ok=True)
            if job is None or self.earlier_job() != job:
                (self.stage / _JOB).unlink(missing_ok=True)
                for entry in list(self.stage.iterdir()) if self.stage.exists() else ():
                    if entry.name != _MOVING:
                        _remove(entry)
                self.write(self.stage / _JOB, [json_bytes(job or {})])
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
        if not is_local(file):  # An object may be cut short by a fault, which its size then shows.
            with file.open("wb") as stream:
                for data in contents:
                    stream.write(bytes(data))
            return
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

    def publish(self, names: Sequence[str], replaces: Callable[[Path], bool]) -> None:
        """Move these entries up in order, in place of an old checkpoint's. Other files stay."""
        self._require_free()  # Where there are no locks, this is the last chance to notice another writer.
        self.write(self.stage / _MOVING, [])
        new = set(names)
        old = [entry for entry in self.path.iterdir() if entry.name in new or replaces(entry)]
        for entry in sorted(old, key=lambda entry: (entry.name != folder.CONFIG, entry.is_dir())):
            _remove(entry)
        for name in names:
            (self.stage / name).rename(self.path / name)
        (self.stage / _MOVING).unlink()
        _remove(self.stage)

    def _require_free(self) -> None:
        if self.overwrite or not self.path.exists():
            return
        taken = any(entry.name not in (folder.UNFINISHED, "lost+found") for entry in self.path.iterdir())
        half_moved = (self.stage / _MOVING).exists() and not (self.path / folder.CONFIG).exists()
        if taken and not half_moved:
            raise CheckpointError(
                f"{self.path} exists and is not empty. Choose another folder, or replace the checkpoint "
                "in it with --overwrite (overwrite=True)."
            )

    def _lock(self, held: ExitStack) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another process is writing to {self.path}.") from None
        except OSError:  # Some network file systems have no locks.
            pass

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ImportError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = " Make room and run this again: a conversion resumes where it stopped." if full else ""
            reason = getattr(error, "strerror", None) or error
            raise CheckpointError(f"Cannot write to {self.path}: {reason}.{remedy}") from None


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
    if not path.is_dir() or (is_local(path) and path.is_symlink()):
        path.unlink(missing_ok=True)
    elif is_local(path):
        shutil.rmtree(path)
    else:
        path.rmtree()
