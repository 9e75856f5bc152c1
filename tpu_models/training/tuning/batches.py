"""Packing a step's sequences into micro-batches of one shape, so that a run compiles once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tpu_models.training.loss import IGNORED
from tpu_models.training.packing import pack
from tpu_models.training.tuning.examples import Labelled

_MAX_TOKENS = 2048
"""On one device at once, unless a single row is longer."""
_CALL_COST = 64
"""Reading the weights and adding up the gradient take about as long as this many tokens."""
_ATTENTION_LENGTH = 4096
"""In a row of about this length, attention costs as much as all the rest."""

Batch = dict[str, np.ndarray]


@dataclass
class Work:
    """What one step learns from."""

    units: list[list[Labelled]]
    """One sequence, or a pair that must share a micro-batch."""
    count: float
    """What the sum of the losses is divided by."""
    columns: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """Further values for each token of each unit."""
    metrics: dict[str, float] = field(default_factory=dict)


def choose_shape(samples: Sequence[Sequence[int]], longest: int, shards: int) -> tuple[int, int]:
    """The rows and length that cost the least for steps whose units have these lengths."""
    shortest = -(-longest // 16) * 16
    costs = {}
    for length in {shortest, *range(shortest, min(4 * shortest, 512) + 1, 16 * -(-shortest // 64))}:
        packed = [pack([np.zeros(size, np.int8) for size in sizes], length) for sizes in samples]
        needed = np.array([len(each["input_ids"]) for each in packed])
        for rows in range(1, max(min(_MAX_TOKENS // length, needed.max()), 1) + 1):
            call = rows * length * (1 + length / _ATTENTION_LENGTH) + _CALL_COST
            costs[rows * shards, length] = (-(-needed // (rows * shards))).sum() * call
    return min(sorted(costs), key=costs.__getitem__)


def micro_batches(work: Work, shape: tuple[int, int]) -> Iterator[Batch]:
    """The second sequence of unit `n` has the segment id `2 * n + 1`, and the first has `2 * n`."""
    if not work.units:
        return
    rows, length = shape
    sequences = [(2 * n + side, each) for n, unit in enumerate(work.units) for side, each in enumerate(unit)]
    edges = np.cumsum([0, *(sum(map(len, unit)) for unit in work.units)])
    places = pack(itertools.starmap(np.arange, itertools.pairwise(edges)), length)
    # Padding reads the value that is appended to each column.
    index = np.where(places["attention_mask"], places["input_ids"], -1)
    index = np.pad(index, ((0, -len(index) % rows), (0, 0)), constant_values=-1)
    columns = {
        "input_ids": np.concatenate([*(each.input_ids for _, each in sequences), [0]], dtype=np.int32),
        "labels": np.concatenate([*(each.labels for _, each in sequences), [IGNORED]], dtype=np.int32),
        "segment_ids": np.concatenate([*([n] * len(each) for n, each in sequences), [-1]], dtype=np.int32),
    }
    columns |= {name: np.concatenate([*parts, [0]], dtype=np.float32) for name, parts in work.columns.items()}
    for part in np.split(index, len(index) // rows):
        yield {name: column[part] for name, column in columns.items()} | {"attention_mask": part >= 0}
