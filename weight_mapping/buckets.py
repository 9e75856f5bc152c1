"""Paths in S3 and GCS buckets, with the part of `pathlib` that checkpoints need, on s3fs and gcsfs.

Those two retry a request whose connection drops. What they give up on becomes a `BucketError`.
"""

import contextlib
import errno
import functools
import io
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from weight_mapping import parallel
from weight_mapping.errors import CheckpointError

EXTRAS = {"s3": "s3", "gs": "gcs"}
"""By the scheme of a URL."""
REQUESTS = 8
"""That one reader or writer keeps under way."""
_RANGE_BYTES = 4 << 20
_PART_BYTES = 8 << 20
_SINGLE_BYTES = 20 << 20
"""An object up to this size, as a file of an Orbax array is, takes one request."""
_EMULATOR = "STORAGE_EMULATOR_HOST"
_CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}


class BucketError(CheckpointError):
    """A bucket refuses a request or does not answer. That says nothing about the files in it."""


class Status(NamedTuple):
    st_size: int
    version: str
    """Changes whenever the object is replaced."""


@dataclass(frozen=True, order=True)
class BucketPath:
    """A folder exists while an object lies below it, or its marker does: an empty object named `folder/`."""

    scheme: str
    key: PurePosixPath
    """With the bucket's name first."""
    listed_type: str | None = field(default=None, compare=False, repr=False)
    """What the listing that gave this path said of it, which saves a request."""

    @classmethod
    def of(cls, url: str) -> "BucketPath":
        scheme, _, key = url.partition("://")
        if not key or key.startswith("/") or set(key) & set("*?#"):
            raise BucketError(f"{url} must be {scheme}://BUCKET/PATH, without *, ? or #.")
        return cls(scheme, PurePosixPath(key))

    def __fspath__(self) -> str:
        return f"{self.scheme}://{self.key}"

    __str__ = __fspath__

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.scheme, self.key.parent)

    def relative_to(self, folder: "BucketPath") -> PurePosixPath:
        return self.key.relative_to(folder.key)

    def endpoint(self) -> str | None:
        """The server's URL, unless that is the cloud's own."""
        if self.scheme == "gs":
            return _client("gs").base.partition("/storage/")[0] if os.environ.get(_EMULATOR) else None
        with self._request("read") as store:
            url = store.s3.meta.endpoint_url
        return None if url.endswith(".amazonaws.com") else url

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def is_file(self) -> bool:
        return self._type() == "file"

    def stat(self) -> Status:
        with self._request("read") as store:
            found = store.info(str(self.key))
        return Status(found["size"], str(found.get("generation") or found.get("ETag")))

    def iterdir(self) -> Iterator["BucketPath"]:
        """Without the folder's own marker."""
        entries = []
        with contextlib.suppress(FileNotFoundError), self._request("list") as store:
            entries = store.ls(str(self.key), detail=True)
        for entry in entries:
            if (key := PurePosixPath(entry["name"])) != self.key:
                yield BucketPath(self.scheme, key, entry["type"])

    def sizes(self) -> dict["BucketPath", int]:
        """Of all the files below this folder, from one listing."""
        entries = {}
        with contextlib.suppress(FileNotFoundError), self._request("list") as store:
            entries = store.find(str(self.key), detail=True)
        files = {n: entry for n, entry in entries.items() if n.startswith(f"{self.key}/") and n[-1] != "/"}
        return {BucketPath(self.scheme, PurePosixPath(name)): entry["size"] for name, entry in files.items()}

    def open(self, mode: str) -> "Reader":
        assert mode == "rb", "Objects are written with `upload`."
        return Reader(self)

    def read_bytes(self) -> bytes:
        with self._request("read") as store:
            return store.cat_file(str(self.key))

    def read_range(self, start: int, stop: int) -> bytes:
        """Fewer bytes where the object ends before `stop`."""
        with self._request("read") as store:
            try:
                return store.cat_file(str(self.key), start=start, end=stop)
            except Exception as error:
                if _http_status(error) != 416:
                    raise
                return b""

    def upload(self, contents: Iterable[Any]) -> None:
        """The object appears whole or not at all. A buffer of `contents` may be used again for the next."""
        pieces = iter(contents)
        first = bytearray()
        while len(first) <= _SINGLE_BYTES and (piece := next(pieces, None)) is not None:
            first += piece
        if len(first) <= _SINGLE_BYTES:
            with self._request("write to") as store:
                store.pipe_file(str(self.key), first)
            return
        replaced = self._status()
        with self._request("write to") as store:
            stream = store.open(str(self.key), "wb", block_size=_PART_BYTES)
        try:
            for piece in itertools.chain([first], pieces):
                with self._request("write to"), memoryview(piece) as view:
                    for start in range(0, len(view), _PART_BYTES):
                        stream.write(view[start : start + _PART_BYTES])
                first.clear()
            size = stream.tell()
            try:
                with self._request("write to"):
                    stream.close()
            except BucketError:
                # If only the last answer was lost, the client's retry finds the upload finished and gone.
                if (now := self._status()) is None or now == replaced or now.st_size != size:
                    raise
        except BaseException:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                if self.scheme == "s3":  # It charges for the parts, which GCS drops by itself.
                    stream.discard()
            stream.closed = True  # Or collecting it would publish what it holds.
            raise

    def copy_to(self, target: "BucketPath") -> None:
        """A file or a folder. The server copies the bytes."""

        def copy(file: BucketPath) -> None:
            with self._request("copy") as store:
                store.cp_file(str(file.key), str(target.key / file.relative_to(self)))

        list(parallel.ahead(copy, [self] if self.is_file() else self.sizes(), REQUESTS))

    def remove(self) -> None:
        """A file, or the files of a folder, if there are any."""

        def delete(file: BucketPath) -> None:
            with contextlib.suppress(FileNotFoundError), file._request("delete") as store:
                store.rm_file(str(file.key))

        list(parallel.ahead(delete, [self] if self.is_file() else self.sizes(), REQUESTS))

    def _status(self) -> Status | None:
        with contextlib.suppress(FileNotFoundError):
            return self.stat()
        return None

    def _type(self) -> str | None:
        if self.listed_type:
            return self.listed_type
        with contextlib.suppress(FileNotFoundError), self._request("read") as store:
            return store.info(str(self.key))["type"]
        return None

    @contextlib.contextmanager
    def _request(self, action: str) -> Iterator[Any]:
        """The clients raise exceptions of many kinds, few of which are an `OSError`."""
        try:
            yield _client(self.scheme)
        except BucketError:
            raise
        except FileNotFoundError:
            if action == "write to":
                raise BucketError(f"Cannot write to {self}: the bucket does not exist.") from None
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            denied = _http_status(error) in (401, 403) or re.search("credentials|forbidden", reason.lower())
            advice = f" {_CREDENTIALS[self.scheme]}, and the bucket's permissions." if denied else ""
            raise BucketError(f"Cannot {action} {self}: {reason:.300}.{advice}") from None


class Reader(io.RawIOBase):
    """Fetches exactly the bytes that are asked for, and many of them as several ranges at once."""

    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = self._path.stat().st_size if whence == os.SEEK_END else self._position * whence
        if origin + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)

        def fetch(start: int) -> int:
            stop = min(start + _RANGE_BYTES, len(view))
            data = self._path.read_range(self._position + start, self._position + stop)
            view[start : start + len(data)] = data
            return len(data)

        starts = range(0, len(view), _RANGE_BYTES)
        count = sum(parallel.ahead(fetch, starts, REQUESTS) if len(starts) > 1 else map(fetch, starts))
        self._position += count
        return count


def _http_status(error: Exception) -> Any:
    """From gcsfs's error or from botocore's, which s3fs gives as the cause of its own."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)


@functools.cache
def _client(scheme: str) -> Any:
    """Other processes write too, so no listing is cached."""
    try:
        if scheme == "s3":
            from s3fs import S3FileSystem

            return S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        from gcsfs.core import GCSFileSystem
    except ImportError as error:
        extra = EXTRAS[scheme]
        raise BucketError(
            f"{scheme}:// needs {error.name}, from the {extra} extra: pip install '.[{extra}]'."
        ) from None
    # It logs a traceback for each error that it raises.
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    # As Google's own clients do, an emulator is sent no credentials.
    options = {"token": "anon"} if os.environ.get(_EMULATOR) else {}
    return GCSFileSystem(use_listings_cache=False, skip_instance_cache=True, **options)
