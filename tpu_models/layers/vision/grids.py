"""Places in the grids of images and videos, and the three-axis positions that follow from them.

Everything here runs on NumPy arrays, as the engine needs, and on traced ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Cells(NamedTuple):
    """Where some cells lie in a series of grids."""

    grid: Any
    time: Any
    row: Any
    column: Any
    last: Any
    """Whether the cell ends its grid."""


class Run(NamedTuple):
    """The tokens of one kind, image or video, in a batch."""

    tokens_BT: Any
    """Which they are. Row by row, they fill the grids."""
    grids_G3: Any
    """Steps, rows and columns, in tokens."""
    intervals_G: Any
    """Float32: how many positions apart each grid's steps are. None makes each step a grid of its own."""


def locate(grids_G3: Any, index: Any) -> Cells:
    """Cells by their number, counting through the grids in turn."""
    sizes = grids_G3.prod(axis=1)
    ends = sizes.cumsum()
    grid = (index[..., None] >= ends[:-1]).sum(axis=-1)
    own = index - (ends - sizes)[grid]
    height = grids_G3[grid, 1]
    width = grids_G3[grid, 2]
    return Cells(grid, own // (height * width), own // width % height, own % width, index == ends[grid] - 1)


def rotary_positions(live_BT: Any, runs: Sequence[Run]) -> Any:
    """`[B, T, 3]`. Text counts up on all axes. A grid spreads over them, and text resumes past its end."""
    xp = live_BT.__array_namespace__()
    steps = live_BT.astype("int32")
    offsets = xp.zeros((*live_BT.shape, 3), "int32")
    for tokens, grids, intervals in runs:
        cells = locate(grids, tokens.cumsum().reshape(tokens.shape) - 1)
        if intervals is None:
            time = 0 * cells.time
            last = (cells.row == grids[cells.grid, 1] - 1) & (cells.column == grids[cells.grid, 2] - 1)
        else:
            time = (cells.time.astype("float32") * intervals[cells.grid]).astype("int32")
            last = cells.last
        spread = xp.stack([time, cells.row, cells.column], axis=-1)
        offsets = xp.where(tokens[..., None], spread, offsets)
        steps = xp.where(tokens, last * (spread.max(axis=-1) + 1), steps)
    return ((steps.cumsum(axis=1) - steps)[..., None] + offsets).astype("int32")
