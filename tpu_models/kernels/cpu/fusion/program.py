"""A list of kernel calls and instructions, written as the one call that native/program.cc reads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from tpu_models.kernels.cpu.calls import KERNELS, Call, float_bits
from tpu_models.kernels.cpu.fusion.graph import Value
from tpu_models.kernels.cpu.fusion.instructions import OPS, Instruction
from tpu_models.kernels.cpu.fusion.views import View

_TEMPORARY = -1
_CONSTANT = -2
_LINE = 16


class _Kernel(NamedTuple):
    call: Call
    reads: Sequence[View]
    writes: Sequence[Value]


@dataclass
class _Rowwise:
    """Instructions that a thread runs on one row after another, without waiting for other threads."""

    rows: int
    instructions: list[Instruction] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    reads: list[View] = field(default_factory=list)

    def takes(self, instruction: Instruction) -> bool:
        own = [view for view in instruction.operands if view.base in self.writes]
        return instruction.result.shape[0] == self.rows and all(view.keeps_rows() for view in own)


class Program:
    def __init__(self) -> None:
        self._steps: list[_Kernel | _Rowwise] = []
        self.results: dict[Value, None] = {}
        """Those of its values that something else reads."""

    @property
    def kernels(self) -> list[_Kernel]:
        return [step for step in self._steps if isinstance(step, _Kernel)]

    @property
    def arguments(self) -> list[Value]:
        own = {value for step in self._steps for value in step.writes}
        read = (view.base for step in self._steps for view in step.reads)
        return list(dict.fromkeys(value for value in read if value not in own))

    def add_kernel(self, call: Call, arguments: Sequence[View], results: Sequence[Value]) -> None:
        self._steps.append(_Kernel(call, arguments, results))
        self.results.update(dict.fromkeys(results[index] for _, index in call.in_place))

    def add_instruction(self, instruction: Instruction) -> None:
        step = self._steps[-1] if self._steps else None
        if not isinstance(step, _Rowwise) or not step.takes(instruction):
            self._steps.append(step := _Rowwise(instruction.result.shape[0]))
        step.instructions.append(instruction)
        step.writes.append(instruction.result.base)
        step.reads += [view for view in instruction.operands if not view.constant]

    def call(self) -> Call:
        """It takes `arguments`. It gives `results`, and last a workspace for what passes between steps."""
        arguments = self.arguments
        results = list(self.results)
        places = {value: (index, 0) for index, value in enumerate(arguments + results)}
        passed = [value for kernel in self.kernels for value in kernel.writes]
        passed += [view.base for step in self._steps for view in step.reads if view.base not in step.writes]
        offsets, size = _laid_out((value, math.prod(value.shape)) for value in passed if value not in places)
        workspace = Value((size,), np.dtype(np.float32))
        places |= {value: (len(places), offset) for value, offset in offsets.items()}
        words = []
        for step in self._steps:
            if isinstance(step, _Kernel):
                settings, arrays = step.call.words, [*step.reads, *map(View.whole, step.writes)]
            else:
                settings, arrays = _rowwise_call(step, places)
            words += [len(settings), *settings, len(arrays)]
            for view in arrays:
                index, offset = places[view.base]
                words += [index, offset + view.offset, len(view.shape), *view.shape]
        in_place = tuple(
            (arguments.index(kernel.reads[argument].base), results.index(kernel.writes[result]))
            for kernel in self.kernels
            for argument, result in kernel.call.in_place
        )
        shapes = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in (*results, workspace))
        return Call(self.kernels[0].call.isa, "program", tuple(words), shapes, in_place)


def _rowwise_call(step: _Rowwise, places: dict[Value, tuple[int, int]]) -> tuple[tuple[int, ...], list[View]]:
    """A value without a place is read by this step alone, so a thread holds just one row of it."""
    temporaries, size = _laid_out(
        (value, math.prod(value.shape[1:])) for value in step.writes if value not in places
    )
    arrays: dict[Value, int] = {}
    words = [KERNELS.index("rowwise"), step.rows, size, len(step.instructions)]
    for op, result, operands in step.instructions:
        words += [OPS.index(op), *result.shape[1:]]
        for view in (result, *operands):
            row, outer, inner = view.strides
            inner = inner if view.shape[2] > 1 else 1
            if view.constant:
                words += [_CONSTANT, float_bits(view.base.array)]
            elif view.base in temporaries:
                words += [_TEMPORARY, temporaries[view.base] + view.offset, 0, outer, inner]
            else:
                words += [arrays.setdefault(view.base, len(arrays)), view.offset, row, outer, inner]
    return tuple(words), list(map(View.whole, arrays))


def _laid_out(sizes: Iterable[tuple[Value, int]]) -> tuple[dict[Value, int], int]:
    """Each value's offset, at the start of a cache line, and the floats that they take together."""
    offsets = {}
    end = 0
    for value, size in dict(sizes).items():
        offsets[value] = end
        end += size + -size % _LINE
    return offsets, end
