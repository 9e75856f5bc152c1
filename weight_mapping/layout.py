"""Layout strings, and the sizes of the axes that they name."""

import math
import re
from collections.abc import Mapping

from weight_mapping.errors import CheckpointError, ConfigError

Shape = tuple[int, ...]
Side = tuple[tuple[str, ...], ...]
"""One side of a layout: for each axis of a tensor, the named axes that it is the product of."""

_AXIS = re.compile(r"\(([\w\s]*)\)|(\w+)")


def parse(layout: str) -> tuple[Side, Side]:
    texts = layout.split("->")
    if len(texts) != 2 or any(_AXIS.sub("", text).strip() for text in texts):
        raise ConfigError(f"The layout {layout!r} is not of the form '(a b) c -> a c b'.")
    left, right = (
        tuple(tuple(name for name in (group or word).split() if name != "1") for group, word in axes)
        for axes in map(_AXIS.findall, texts)
    )
    for names in (names_of(left), names_of(right)):
        if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ConfigError(f"Each axis in the layout {layout!r} must be a word, used once on a side.")
    return left, right


def names_of(side: Side) -> list[str]:
    return [name for group in side for name in group]


def shape_of(side: Side, sizes: Mapping[str, int]) -> Shape:
    return tuple(math.prod(sizes[name] for name in group) for group in side)


def solve(known: Mapping[str, int], *shapes: tuple[Side, Shape]) -> dict[str, int]:
    """The sizes of as many named axes as follow from the shapes. An earlier shape has the say."""
    sizes = dict(known)
    equations = [
        pair for side, shape in shapes if len(side) == len(shape) for pair in zip(side, shape, strict=True)
    ]
    while True:
        for group, size in equations:
            unknown = [name for name in group if name not in sizes]
            if len(unknown) == 1:
                sizes[unknown[0]] = size // max(1, math.prod(sizes.get(name, 1) for name in group))
                break
        else:
            return sizes


def coarsen(sizes: Mapping[str, int], side: Side, shape: Shape) -> dict[str, int]:
    """The sizes for a companion with one value per group of neighbours, such as a tensor's scales."""
    result = dict(sizes)
    for group, full, size in zip(side, shape_of(side, sizes), shape, strict=False):
        factor = full // max(size, 1)
        for name in reversed(group):
            share = min(factor, result[name]) or 1
            result[name] //= share
            factor //= share
            if sizes[name] % share:
                raise CheckpointError(
                    f"Groups of {full // size} straddle the axis {name!r} of {sizes[name]}."
                )
    if shape_of(side, result) != shape:
        raise CheckpointError(f"The shape {list(shape)} does not divide {list(shape_of(side, sizes))}.")
    return result
