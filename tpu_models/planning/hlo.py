"""What the text of a compiled TPU program shows: its kernels, its collectives and its needless copies."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"[a-z]+(\d+)\w*\[([\d,]*)\]")
_FAST = re.compile(r"S\([13]\)")
"""The marks of a chip's fast memories in a layout."""
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_VIEWS = ("bitcast", "get-tuple-element", "copy-done", "slice-done")
_PREFETCHES = ("copy-start", "slice-start")
_LARGE = 2**20
"""In bytes. Scales and norms below this may be converted as the compiler likes."""


class Instruction(NamedTuple):
    name: str
    type: str
    op: str
    operands: str
    attributes: str

    @property
    def bytes(self) -> int:
        """Of its largest result."""
        sizes = (
            int(bits) * math.prod(map(int, filter(None, dims.split(","))))
            for bits, dims in _ARRAY.findall(self.type)
        )
        return max(sizes, default=0) // 8

    def __str__(self) -> str:
        return f"{self.name} = {re.sub('{.*?}', '', self.type)} {self.op}"


def instructions(text: str) -> Iterator[Instruction]:
    return (Instruction(*found.groups()) for line in text.splitlines() if (found := _INSTRUCTION.match(line)))


def kernels(text: str) -> dict[str, int]:
    """The calls of each Pallas kernel."""
    calls = (each.name for each in instructions(text) if '"tpu_custom_call"' in each.attributes)
    return dict(Counter(re.split("[-.]", name)[0] for name in calls))


def collectives(text: str) -> dict[str, int]:
    """One that runs beside other work appears in several pieces, which share a chain."""
    found = {
        (op, chain[0] if (chain := re.search(r'chain_id="\d+"', each.attributes)) else each.name)
        for each in instructions(text)
        if (op := each.op.removesuffix("-start")) in _COLLECTIVES
    }
    return dict(Counter(op for op, _ in sorted(found)))


def weight_copies(text: str, argument: str = "weights") -> list[str]:
    """Large results made from nothing but the arrays of that argument: copies, conversions and gathers.

    A weight that is fetched into the chip's fast memory ahead of its matmul is still read just once.
    """
    weights = set[str]()
    constants = set[str]()
    found = []
    for each in instructions(text[text.index("\nENTRY ") :]):
        operands = set(re.findall(r"%([\w.-]+)", each.operands)) - constants
        if each.op == "parameter":
            if re.search(rf'op_name="{re.escape(argument)}\b', each.attributes):
                weights.add(each.name)
        elif not operands:
            constants.add(each.name)
        elif operands <= weights:
            weights.add(each.name)
            fetched = each.op in _PREFETCHES and _FAST.search(each.type)
            viewed = each.op in _VIEWS or '"ConcatBitcast"' in each.attributes
            if each.bytes >= _LARGE and not (fetched or viewed):
                found.append(str(each))
    return found


def copies_of(text: str, shapes: set[tuple[int, ...]]) -> list[str]:
    """Wherever an array of one of these shapes is copied."""
    wanted = {",".join(map(str, shape)) for shape in shapes}
    copies = (each for each in instructions(text) if each.op in ("copy", "copy-start", "transpose"))
    return [str(each) for each in copies if wanted & {dims for _, dims in _ARRAY.findall(each.type)}]
