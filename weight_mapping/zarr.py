"""Zarr 3 arrays as Orbax keeps them: one file for each shard, holding uncompressed chunks with checksums.

TensorStore reads the same files. Here a shard is written in one pass, and reading holds one chunk beside the
result, or a few where they come from a bucket.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import google_crc32c
import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and the narrow dtypes)
import numpy as np

from weight_mapping import arrays, buckets, parallel
from weight_mapping.errors import CheckpointError
from weight_mapping.files import file_size, is_local, read_json
from weight_mapping.layout import Shape
from weight_mapping.tensor import Index, whole

METADATA = "zarr.json"
CHUNK_BYTES = 1 << 20
_CHECKSUM = 4
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def shard_shape(shape: Shape, elements: int, units: Shape | None = None) -> Shape:
    """Halve the leading axes, in whole units, until a block has at most `elements` or is one unit."""
    block = [max(size, 1) for size in shape]
    for axis, unit in enumerate(units or (1,) * len(shape)):
        while math.prod(block) > elements and block[axis] > unit:
            block[axis] = -(-block[axis] // (2 * unit)) * unit
    return tuple(block)


def chunk_shape(shard: Shape, dtype: np.dtype) -> Shape:
    """Squarish tiles, so that a device reads little beyond its slice whichever axis the mesh cuts."""
    block = list(shard)
    while math.prod(block) * dtype.itemsize > CHUNK_BYTES:
        if not (even := [axis for axis, size in enumerate(block) if size % 2 == 0]):
            break
        block[even[0] if even[0] < len(block) - 2 else max(even, key=block.__getitem__)] //= 2
    return tuple(block)


@dataclass(frozen=True, eq=False)
class Array:
    """An array in a folder of its own. It is a `Tensor`."""

    path: Path
    shape: Shape
    dtype: np.dtype
    shard: Shape
    chunk: Shape
    checksums: Mapping[str, bytes] | None = None
    """Those that each file's chunks must have. A file's own only show that it is whole, not whose it is."""
    reads_in_place: ClassVar[bool] = True

    def metadata(self) -> dict[str, Any]:
        sharding = {"chunk_shape": list(self.chunk), "codecs": _CODECS, "index_codecs": _CODECS}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "fill_value": False if self.dtype == bool else 0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.shard)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def shards(self) -> Iterator[Index]:
        return arrays.tiles(whole(self.shape), self.shard)

    def file(self, shard: Index) -> Path:
        return self.path / ".".join(["c", *map(str, _position(shard, self.shard))])

    def file_bytes(self, shard: Index) -> int:
        chunks = math.prod(
            -(-size // step) for size, step in zip(arrays.extent(shard), self.chunk, strict=True)
        )
        return chunks * self._chunk_bytes + self._table_bytes

    def encode(
        self, data: np.ndarray, report: Callable[[bytes], None] | None = None
    ) -> Iterator[memoryview | bytes]:
        """The contents of the file of one shard. A buffer is valid until the next is asked for.

        `report` gets the checksums of its chunks.
        """
        checksums = b""
        table = np.full((*self._grid, 2), np.iinfo(np.uint64).max, "<u8")  # This value marks an absent chunk.
        chunk = np.empty(self.chunk, self.dtype)
        for number, tile in enumerate(arrays.tiles(whole(data.shape), self.chunk)):
            if arrays.extent(tile) != self.chunk:
                arrays.as_bytes(chunk).fill(0)
            arrays.copy(arrays.view(chunk, whole(arrays.extent(tile))), arrays.view(data, tile))
            table[_position(tile, self.chunk)] = number * self._chunk_bytes, self._chunk_bytes
            contents, checksum = _sealed(chunk)
            checksums += checksum
            yield from (contents, checksum)
        yield from _sealed(table)
        if report is not None:
            report(checksums)

    def stored_checksums(self, shard: Index) -> bytes:
        """What `encode` reported for a file that it wrote."""
        path = self.file(shard)
        ends = range(self._chunk_bytes, self.file_bytes(shard) - self._table_bytes + 1, self._chunk_bytes)
        return b"".join(_each(path, lambda end: _read(path, end - _CHECKSUM, _CHECKSUM), ends))

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        result = arrays.empty(arrays.extent(index), self.dtype)
        for shard in arrays.tiles(self._cover(index, self.shard), self.shard) if result.size else ():
            try:
                self._fill(result, index, shard)
            except OSError as error:
                raise damaged(self.file(shard), f"cannot be read ({error.strerror or error})") from None
        return result

    def _fill(self, result: np.ndarray, index: Index, shard: Index) -> None:
        """Copy what one shard holds of `index`."""
        path = self.file(shard)
        table = _verified(path, self.file_bytes(shard) - self._table_bytes, self._table_bytes)
        table = table.view("<u8").reshape(*self._grid, 2)

        def copy(tile: Index) -> None:
            chunk = self._chunk_at(path, int(table[_position(arrays.relative(tile, shard), self.chunk)][0]))
            part = arrays.overlap(tile, index)
            arrays.copy(
                arrays.view(result, arrays.relative(part, index)),
                arrays.view(chunk, arrays.relative(part, tile)),
            )

        _each(path, copy, arrays.tiles(self._cover(arrays.overlap(shard, index), self.chunk), self.chunk))

    def _chunk_at(self, path: Path, offset: int) -> np.ndarray:
        start = offset // self._chunk_bytes * _CHECKSUM
        expected = None if self.checksums is None else self.checksums[path.name][start : start + _CHECKSUM]
        return _verified(path, offset, self._chunk_bytes, expected).view(self.dtype).reshape(self.chunk)

    @property
    def _grid(self) -> Shape:
        return tuple(size // step for size, step in zip(self.shard, self.chunk, strict=True))

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize + _CHECKSUM

    @property
    def _table_bytes(self) -> int:
        return math.prod(self._grid) * 16 + _CHECKSUM

    def _cover(self, index: Index, block: Shape) -> Index:
        """Grow an index to whole blocks."""
        return tuple(
            slice(span.start // step * step, min(size, -(-span.stop // step) * step))
            for span, step, size in zip(index, block, self.shape, strict=True)
        )


def read_array(path: Path) -> Array:
    """An array that this module wrote. On a local disk, each of its files is checked for its size."""
    if not (path / METADATA).exists():
        raise damaged(path / METADATA, "is missing")
    found = read_json(path / METADATA)
    try:
        shape = found["shape"]
        shard = found["chunk_grid"]["configuration"]["chunk_shape"]
        chunk = found["codecs"][0]["configuration"]["chunk_shape"]
        array = Array(path, tuple(shape), np.dtype(found["data_type"]), tuple(shard), tuple(chunk))
        valid = array.metadata() == found and all(
            type(n) is type(s) is type(c) is int and n >= 0 and s >= c > 0 and s % c == 0
            for n, s, c in zip(shape, shard, chunk, strict=True)
        )
    except (LookupError, TypeError, ValueError):
        valid = False
    if not valid:
        raise damaged(path / METADATA, "has been changed")
    for shard in array.shards() if is_local(path) else ():
        if not (file := array.file(shard)).exists():
            raise damaged(file, "is missing")
        if (size := file_size(file)) != array.file_bytes(shard):
            raise damaged(file, f"has {size:,} bytes, not {array.file_bytes(shard):,}")
    return array


def damaged(path: Path, fault: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {path} {fault}. Copy or convert it again.")


def _position(index: Index, block: Shape) -> tuple[int, ...]:
    return tuple(span.start // step for span, step in zip(index, block, strict=True))


def _sealed(array: np.ndarray) -> tuple[memoryview, bytes]:
    data = arrays.as_bytes(array)
    return data.data, google_crc32c.value(data).to_bytes(_CHECKSUM, "little")


def _each(path: Path, read: Callable[[Any], Any], places: Iterable[Any]) -> list[Any]:
    """A bucket takes long to answer, so it is asked for several places at once."""
    return list(map(read, places) if is_local(path) else parallel.ahead(read, places, buckets.REQUESTS))


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _verified(path: Path, offset: int, size: int, expected: bytes | None = None) -> np.ndarray:
    raw = _read(path, offset, size)
    data = np.frombuffer(raw, np.uint8)[:-_CHECKSUM]
    if len(raw) != size or google_crc32c.value(data) != int.from_bytes(raw[-_CHECKSUM:], "little"):
        raise damaged(path, "fails its checksum")
    if expected not in (None, raw[-_CHECKSUM:]):
        raise damaged(path, "holds other values than were written to it")
    return data
