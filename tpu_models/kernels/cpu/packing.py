"""Repacks a weight, piece by piece, into the layout that native/kernels.h and native/formats.h describe."""

import dataclasses
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import qwix

from quantization.tensor import Activations, QuantizedTensor, Weight
from tpu_models.kernels.cpu import library
from tpu_models.kernels.cpu.arena import Arena, release
from tpu_models.kernels.cpu.packed import CpuPacked, Layout
from weight_mapping import arrays
from weight_mapping.errors import ConfigError
from weight_mapping.tensor import Index

_CHUNK = 32
_PIECE = 2 << 20
"""Weights that are read at once. Experts get more, since their pieces may cut across the rows of a file."""
_THREADS = min(4, os.cpu_count() or 1)
_TURNS = threading.Semaphore(_THREADS)
"""Bounds the pieces in memory, however many weights are packed at once."""


class _Code(NamedTuple):
    name: str
    bits: int
    word: str = "u4"
    offset: int = 0
    """What the kernels subtract from an integer code, which they hold unsigned."""
    signed: bool = False


_FLOATS = {
    "float32": _Code("float32", 32),
    "bfloat16": _Code("bfloat16", 16),
    "float16": _Code("float16", 16, "u2"),
}
_CODES = {
    "float8_e4m3fn": _Code("fp8", 8, "u2"),
    "float4_e2m1fn": _Code("fp4", 4),
    "int8": _Code("int8", 8, offset=128, signed=True),
    "uint8": _Code("int8", 8, offset=128),
    "int4": _Code("int4", 4, offset=8, signed=True),
    "uint4": _Code("int4", 4, offset=8),
}
_ROUNDINGS = {"int8": "int8", "float8_e4m3fn": "fp8"}


def pack(weight: Weight, activations: Activations | None, isa: str, arena: Arena) -> CpuPacked | None:
    """None if the kernels have no such format."""
    if isinstance(weight, QuantizedTensor):
        whole = weight.abstract
        code = _CODES.get(whole.qvalue.dtype.name)
        zeros = whole.zero_point
        if zeros is not None and not (code and code.offset and zeros.shape == whole.scale.shape):
            return None
    else:
        code = _FLOATS.get(np.dtype(weight.dtype).name)
    if code is None or len(weight.shape) not in (2, 3) or 0 in weight.shape:
        return None
    if activations and activations.qtype not in _ROUNDINGS:
        return None
    return _Packer(weight, code, activations, isa, arena).run()


class _Packer:
    def __init__(
        self, weight: Weight, code: _Code, activations: Activations | None, isa: str, arena: Arena
    ) -> None:
        self.weight = weight
        self.code = code
        self.panel = library.panel(isa)
        matrices, self.outputs, inputs = _canonical(weight.shape)
        group = inputs
        self.output_group = 1
        scale_dtype = None
        zero_points = False
        if isinstance(weight, QuantizedTensor):
            whole = weight.abstract
            _, output_groups, groups = _canonical(whole.scale.shape)
            group = inputs // groups
            self.output_group = self.outputs // output_groups
            zero_points = whole.zero_point is not None or bool(code.offset and not code.signed)
            # Integer zero points are exact in every type of scale; others need not be.
            exact = whole.zero_point is None or whole.zero_point.dtype.name in _CODES
            scale_dtype = whole.scale.dtype.name if exact and whole.scale.dtype.name in _FLOATS else "float32"

        rounding_group = (activations and activations.group) or inputs
        if inputs % rounding_group:
            raise ConfigError(f"Activation groups of {rounding_group} do not divide {inputs} inputs.")
        block = math.gcd(_CHUNK, *(size for size in (group, rounding_group) if size < inputs))
        self.chunks = -(-inputs // block)
        self.chunk = _CHUNK // 2 if code.name == "fp4" and block < _CHUNK else _CHUNK
        """Codes in a stored chunk, as `Layout::halved` has it."""
        self.layout = Layout(
            isa=isa,
            codes=code.name,
            scales=scale_dtype,
            zero_points=zero_points,
            inputs=inputs,
            block=block,
            group_chunks=-(-group // block),
            rounding=_ROUNDINGS[activations.qtype] if activations else None,
            rounding_group=rounding_group,
        )
        panels = -(-self.outputs // self.panel)
        codes = (matrices, panels, self.chunks * self.panel * self.chunk * code.bits // 8)
        scales = (matrices, panels, inputs // group if scale_dtype else 0, 1 + zero_points, self.panel)
        dtype = np.dtype(scale_dtype or np.uint8)
        self.data = arena.zeros(math.prod(codes) + math.prod(scales) * dtype.itemsize)
        self.codes = self.data[: math.prod(codes)].reshape(codes)
        self.scales = self.data[self.codes.size :].view(dtype).reshape(scales)

    def run(self) -> CpuPacked:
        unit = math.lcm(self.panel, self.output_group if self.output_group < self.outputs else 1)
        size = _PIECE if len(self.weight.shape) == 2 else 8 * _PIECE
        step = max(1, size // self.layout.inputs // unit) * unit
        pieces = [
            (matrix, slice(start, min(start + step, self.outputs)))
            for matrix in range(len(self.codes))
            for start in range(0, self.outputs, step)
        ]
        if len(pieces) == 1:
            self._pack_piece(*pieces[0])
        else:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda piece: self._pack_piece(*piece), pieces))
        if self.code.name == "fp4" and self.layout.scales != "float16":
            self._keep_only_exponents()
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return CpuPacked(jax.device_put(self.data), self.layout, tuple(self.weight.shape))

    def _pack_piece(self, matrix: int, outputs: slice) -> None:
        index: Index = (outputs, slice(0, self.layout.inputs))
        if len(self.weight.shape) == 3:
            index = (slice(matrix, matrix + 1), *reversed(index))
        place = matrix, slice(outputs.start // self.panel, -(-outputs.stop // self.panel))
        with _TURNS:
            piece = self.weight.read(index)
            if isinstance(piece, qwix.QArray):
                self._put_scales(piece, outputs.stop - outputs.start, self.scales[place])
                piece = piece.qvalue
            self._put_codes(_by_output(piece), self.codes[place])

    def _put_codes(self, codes: np.ndarray, target: np.ndarray) -> None:
        block = self.layout.block
        codes = codes.view(f"u{codes.itemsize}")
        codes = _padded(codes, len(target) * self.panel, self.chunks * block)
        codes = _padded(codes.reshape(-1, block), codes.size // block, self.chunk).reshape(len(codes), -1)
        words = codes.view(self.code.word)
        if self.code.bits == 4:
            words = words & 0x0F0F0F0F
            words = words[:, 0::2] | words[:, 1::2] << 4
        if self.code.signed:
            words = words ^ (0x88888888 if self.code.bits == 4 else 0x80808080)
        lines = target.view(self.code.word).reshape(len(target), -1, self.panel)
        lines[...] = words.reshape(len(target), self.panel, -1).swapaxes(1, 2)

    def _put_scales(self, piece: qwix.QArray, rows: int, target: np.ndarray) -> None:
        parts = [_by_output(piece.scale)]
        if self.layout.zero_points:
            zeros = np.zeros(parts[0].shape) if piece.zero_point is None else _by_output(piece.zero_point)
            parts.append(zeros.astype(np.float32) - (0 if self.code.signed else self.code.offset))
        for i, part in enumerate(parts):
            part = np.repeat(part.astype(target.dtype), rows // len(part), axis=0)
            part = _padded(part, len(target) * self.panel, part.shape[1])
            target[:, :, i] = part.reshape(len(target), self.panel, -1).swapaxes(1, 2)

    def _keep_only_exponents(self) -> None:
        """Scales that are powers of two, as in MXFP4, shrink to a byte."""
        bits = self.scales.view(f"u{self.scales.itemsize}").ravel()
        mantissa = 8 * self.scales.itemsize - 9
        if int(np.bitwise_or.reduce(bits)) & ~(0xFF << mantissa):
            return
        exponents = np.right_shift(bits, mantissa, out=bits).astype(np.uint8)
        self.data[self.codes.size :][: bits.size] = exponents
        release(self.data[self.codes.size + bits.size :])
        self.data = self.data[: self.codes.size + bits.size]
        self.layout = dataclasses.replace(self.layout, scales="exponent")


def _canonical(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`[out, in]` or `[E, in, out]` as (matrices, outputs, inputs)."""
    return (1, *shape) if len(shape) == 2 else (shape[0], shape[2], shape[1])


def _by_output(piece: np.ndarray) -> np.ndarray:
    piece = np.asarray(piece)
    return piece if piece.ndim == 2 else piece[0].T


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A row-major array of this shape, with zeros beyond the original."""
    if array.shape == (rows, columns) and array.flags.c_contiguous:
        return array
    result = np.zeros((rows, columns), array.dtype)
    arrays.copy(result[: len(array), : array.shape[1]], array)
    return result
