"""The safetensors format: lazy reading by offset, and streaming writing.

The library of that name maps files into memory, which counts all of them as resident, and it cannot return
fp8 without torch.
"""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import ml_dtypes
import numpy as np

from weight_mapping import arrays, parallel
from weight_mapping.errors import CheckpointError
from weight_mapping.files import MAX_JSON_BYTES, file_size, is_local, parse_json, refuse_pointer
from weight_mapping.tensor import Index, Tensor

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_MAX_RANK = 16
_SHORTEST_RUN = 1024  # Below this many bytes, a system call costs more than reading the gaps too.
_SHORTEST_RANGE = 4 << 20  # The same for a request to a bucket.


@dataclass(frozen=True, eq=False, slots=True)
class FileTensor:
    """A row-major tensor at an offset in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    reads_in_place: ClassVar[bool] = True

    def read(self, index: Index) -> np.ndarray:
        index = arrays.bounded(index, self.shape)
        result = arrays.empty(arrays.extent(index), self.dtype)
        if result.size:
            try:
                with self.path.open("rb") as file:
                    self._fill(file, index, result)
            except OSError as error:
                raise CheckpointError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        return result

    def _fill(self, file: BinaryIO, index: Index, result: np.ndarray) -> None:
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(index))]
        # The last axis that is cut: all after it is consecutive in the file.
        cut = max((axis for axis, size in enumerate(result.shape) if size != self.shape[axis]), default=0)
        runs = math.prod(result.shape[:cut])
        local = is_local(self.path)
        if runs > 1 and result.nbytes // runs < (_SHORTEST_RUN if local else _SHORTEST_RANGE):
            wide = (*index[:cut], slice(0, self.shape[cut]), *index[cut + 1 :])
            rows = arrays.piece_shape(arrays.extent(wide), 1 << 21, (1,) * cut + self.shape[cut:])
            for piece in arrays.tiles(wide, rows):
                data = self.read(piece)[(*(slice(None),) * cut, index[cut])]
                arrays.copy(result[arrays.relative(piece, wide)[:cut]], data)
            return
        start = self.offset + (index[cut].start * strides[cut] if index else 0)
        steps = (
            range(s.start * stride, s.stop * stride, stride)
            for s, stride in zip(index[:cut], strides, strict=False)
        )
        for run, offsets in zip(
            arrays.as_bytes(result).reshape(runs, -1), itertools.product(*steps), strict=True
        ):
            self._read_run(file, run.data, start + sum(offsets), local)

    def _read_run(self, file: Any, buffer: memoryview, offset: int, local: bool) -> None:
        while buffer:
            if local:
                count = os.preadv(file.fileno(), [buffer[: 1 << 30]], offset)
            else:
                file.seek(offset)
                count = file.readinto(buffer)
            if not count:
                raise CheckpointError(f"{self.path} changed while it was being read: it is shorter now.")
            buffer = buffer[count:]
            offset = offset + count


def read_file(path: Path) -> dict[str, Tensor]:
    """The tensors of one file. Only the header is read, and it is checked against the file's size."""
    try:
        size = file_size(path)
        with path.open("rb") as file:
            start = file.read(64)
            refuse_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if size > 8 and (start[8:9] != b"{" or length > MAX_JSON_BYTES):
                raise CheckpointError(
                    f"{path} is not a safetensors file: it does not start with a header of at most "
                    f"{MAX_JSON_BYTES:,} bytes. Download it again."
                )
            _require_size(path, size, 8 + max(length, 2))
            file.seek(8)
            header = parse_json(file.read(length), f"The header of {path}")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
    header.pop("__metadata__", None)
    tensors = {name: _entry(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, arrays.nbytes(item[1]))):
        if tensor.offset < end:
            raise CheckpointError(f"{path} is damaged: {name} overlaps another tensor. Download it again.")
        end = tensor.offset + arrays.nbytes(tensor)
    _require_size(path, size, end)
    return dict(tensors)


def dtype_named(code: object, name: str) -> np.dtype:
    if not isinstance(code, str) or code not in DTYPES:
        raise CheckpointError(f"{name} has the dtype {code!r}; these are supported: {', '.join(DTYPES)}.")
    return DTYPES[code]


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(
            f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Download it again."
        )


def _entry(path: Path, name: str, entry: object, base: int) -> FileTensor:
    match entry:
        case {"dtype": code, "shape": [*shape], "data_offsets": [start, stop]} if len(shape) <= _MAX_RANK:
            dtype = dtype_named(code, f"{name} in {path}")
            natural = all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, stop))
            if natural and stop - start == math.prod(shape) * dtype.itemsize:
                return FileTensor(path, base + start, tuple(shape), dtype)
    raise CheckpointError(f"{path} is damaged: its header's entry for {name} is invalid. Download it again.")


def encode(
    tensors: Mapping[str, Tensor], piece_bytes: int = arrays.PIECE_BYTES, threads: int = parallel.THREADS
) -> Iterator[memoryview | bytes]:
    """The contents of one file, piece by piece."""
    yield _header(tensors)
    work = (
        (tensor, piece) for _, tensor in _ordered(tensors) for piece in arrays.pieces(tensor, piece_bytes)
    )
    for data in parallel.ahead(lambda job: arrays.materialize(*job), work, threads):
        yield arrays.as_bytes(data).data


def file_bytes(tensors: Mapping[str, Tensor]) -> int:
    return len(_header(tensors)) + sum(map(arrays.nbytes, tensors.values()))


def _ordered(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """Wide dtypes go first, so that every tensor is aligned."""
    return sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in _ordered(tensors):
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"Safetensors cannot hold {name}, whose dtype is {tensor.dtype}.")
        start = end
        end = end + arrays.nbytes(tensor)
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
