"""The tensors in a file that `torch.save` wrote, read lazily and without torch.

Such a file is a zip of raw arrays, and a pickle that describes them. Python's unpickler never sees it: a
small machine here follows the few instructions that build a dict of tensors, and refuses all others.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from weight_mapping.errors import CheckpointError
from weight_mapping.files import file_size, refuse_pointer
from weight_mapping.safetensors import DTYPES, FileTensor
from weight_mapping.tensor import Index, Tensor, whole

MAX_PICKLE_BYTES = 8 << 20
_MAX_RANK = 16
_STORAGES = {
    f"torch {name}Storage": DTYPES[code]
    for name, code in {
        **{"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL"},
        **{"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8"},
    }.items()
}
_UNTYPED = "torch.storage UntypedStorage"
_NARROW = {
    "torch float8_e4m3fn": DTYPES["F8_E4M3"],
    "torch float8_e5m2": DTYPES["F8_E5M2"],
    "torch float8_e8m0fnu": DTYPES["F8_E8M0"],
}
"""The dtypes that have no kind of storage. A tensor of one names it, and lies in untyped bytes."""
_NARROW_TENSOR = "torch._utils _rebuild_tensor_v3"
_DICT = "collections OrderedDict"
_TENSOR = "torch._utils _rebuild_tensor_v2"
_PARAMETER = "torch._utils _rebuild_parameter"
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True, eq=False)
class _Strided:
    """A tensor that is not row-major. Reading any part of it reads all that it spans."""

    span: FileTensor
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    dtype: np.dtype

    def read(self, index: Index) -> np.ndarray:
        strides = [step * self.dtype.itemsize for step in self.steps]
        return np.ndarray(self.shape, self.dtype, self.span.read(whole(self.span.shape)), 0, strides)[index]


@dataclass(frozen=True)
class _Global:
    name: str


class _Refused(ValueError):
    """Something other than a tensor, a dict or a plain value."""


def read_file(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict. Only their description is read, and it is checked against the file."""
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(64))
            if not start.startswith(b"PK"):
                raise CheckpointError(
                    f"{path} is not in the zip format of PyTorch 1.6 and later. Save it as safetensors."
                )
            return _read_archive(path, file)
    except _Refused as error:
        raise CheckpointError(
            f"{path} is not a plain dict of tensors: it has {error!s:.100}. Pickles can run code, so nothing "
            "else is read. Save the weights as safetensors."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, struct.error, ValueError, LookupError, NotImplementedError) as error:
        raise CheckpointError(
            f"{path} is damaged or truncated ({error!s:.100}). Download it again."
        ) from None


def _read_archive(path: Path, file: BinaryIO) -> dict[str, Tensor]:
    entries = {entry.filename.partition("/")[2]: entry for entry in zipfile.ZipFile(file).infolist()}
    size = file_size(path)

    def locate(name: str, dtype: np.dtype = DTYPES["U8"]) -> FileTensor:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{path} was compressed after PyTorch wrote it. Download it again.")
        if not 0 <= entry.header_offset < size:
            raise ValueError(f"{name} lies outside the file")
        file.seek(entry.header_offset)
        offset = entry.header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))
        if offset + entry.file_size > size:
            raise ValueError(f"{name} lies outside the file")
        return FileTensor(path, offset, (entry.file_size // dtype.itemsize,), dtype)

    def contents(name: str) -> bytes:
        if (found := locate(name)).shape[0] > MAX_PICKLE_BYTES:
            raise CheckpointError(f"{name} in {path} is over the limit of {MAX_PICKLE_BYTES:,} bytes.")
        return found.read(whole(found.shape)).tobytes()

    if "byteorder" in entries and contents("byteorder") != b"little":
        raise CheckpointError(f"{path} is not little-endian. Save the weights as safetensors.")
    found = _run(contents("data.pkl"), lambda key, dtype: locate(f"data/{key}", dtype))
    if not isinstance(found, dict):
        raise _Refused("something else at its top")
    for name, value in found.items():
        if not isinstance(value, FileTensor | _Strided):
            raise _Refused(f"something else under {name!r}")
    return found


def _run(program: bytes, storage: Callable[[str, np.dtype], FileTensor]) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken = stack[start:]
        stack[start:] = []
        return taken

    for opcode, argument, _ in pickletools.genops(program):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(name[5]) if name[5:] else None)))
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                if not isinstance(stack[-1], dict) or not all(isinstance(key, str) for key in items[::2]):
                    raise _Refused("a key that is no name")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # A state dict's `_metadata`, which says nothing about its tensors.
                stack.pop()
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_global([argument] if name == "GLOBAL" else take(2)))
            case "BINPERSID":
                match stack.pop():
                    case ("storage", _Global(kind), str(key), _, _):
                        stack.append(storage(key, DTYPES["U8"] if kind == _UNTYPED else _STORAGES[kind]))
                    case _:
                        raise _Refused("an unknown kind of storage")
            case "REDUCE":
                stack.append(_call(take(2)))
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise _Refused(f"the instruction {name}")
    return stack.pop()


def _global(words: list[Any]) -> _Global:
    name = " ".join(word for word in words if isinstance(word, str))
    if name not in (_DICT, _TENSOR, _PARAMETER, _NARROW_TENSOR, _UNTYPED, *_STORAGES, *_NARROW):
        raise _Refused(f"a reference to {name.replace(' ', '.')!r}")
    return _Global(name)


def _call(call: list[Any]) -> Any:
    match call:
        case [_Global(name), ()] if name == _DICT:
            return {}
        case [_Global(name), (tensor, _, _)] if name == _PARAMETER:
            return tensor
        case [_Global(name), (FileTensor(shape=(_,)) as data, start, tuple(shape), tuple(steps), _, _)] if (
            name == _TENSOR
        ):
            return _view(data, start, shape, steps)
        case [
            _Global(name),
            (FileTensor(shape=(_,)) as data, start, tuple(shape), tuple(steps), _, _, _Global(kind)),
        ] if name == _NARROW_TENSOR:
            return _view(replace(data, dtype=_NARROW[kind]), start, shape, steps)
    raise _Refused("a call that makes no tensor")


def _view(data: FileTensor, start: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
    if not len(shape) == len(steps) <= _MAX_RANK or not all(
        type(number) is int and 0 <= number < 1 << 48 for number in (start, *shape, *steps)
    ):
        raise ValueError("a tensor's shape is invalid")
    axes = list(zip(shape, steps, strict=True))
    span = 1 + sum((size - 1) * step for size, step in axes) if all(shape) else 0
    if (span and start + span > data.shape[0]) or math.prod(shape) > span:
        raise ValueError("a tensor is larger than its data")
    offset = data.offset + start * data.dtype.itemsize
    if not span or all(size == 1 or step == math.prod(shape[n + 1 :]) for n, (size, step) in enumerate(axes)):
        return FileTensor(data.path, offset, shape, data.dtype)
    return _Strided(FileTensor(data.path, offset, (span,), data.dtype), shape, steps, data.dtype)
