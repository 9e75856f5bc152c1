"""From plans to the padded arrays of a step."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tpu_models.engine.scheduler import StepPlan, Work
from tpu_models.engine.settings import Settings
from tpu_models.engine.step import Batch

Placed = list[tuple[int, Work]]
"""Each piece of work, with the first of its rows in the batch."""


@dataclass(frozen=True)
class Buckets:
    """The padded sizes. Each is a compilation, so they grow fourfold wherever padding is cheap."""

    tokens: tuple[int, ...]
    rows: tuple[int, ...]
    """Of logits."""

    @classmethod
    def of(cls, settings: Settings, backend: str) -> "Buckets":
        tokens = settings.max_num_batched_tokens
        rows = min(tokens, max(64, settings.max_num_seqs))
        if backend == "cpu":
            # These kernels skip padding. Only one sequence and its few drafts are worth a bucket under 16.
            small = (1, 4, 8) if settings.max_drafts else (1,)
            sizes = (*(size for size in small if size < tokens), *_ladder(min(16, tokens), tokens))
            return cls(sizes, _ladder(1, rows))
        # Never one row, for which XLA widens every weight to float32.
        return cls(_ladder(4, tokens, doubling_from=256), _ladder(4, rows))


def _ladder(least: int, most: int, doubling_from: int = 2**31) -> tuple[int, ...]:
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] * (4 if sizes[-1] < doubling_from else 2)))
    return tuple(sizes)


def bucket(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect_left(sizes, needed)]


def column(values: Sequence[Any], rows: int, dtype: type, padding: float = 0) -> np.ndarray:
    result: np.ndarray = np.full((rows, *np.shape(values[0] if values else 0)), padding, dtype)
    result[: len(values)] = values
    return result


def assemble(plans: Sequence[StepPlan], size: int, max_sequences: int) -> tuple[Batch, Placed]:
    """One batch of `size` tokens for each rank's plan, joined."""
    sequences, batches, placed = min(size, max_sequences), [], []
    for rank, plan in enumerate(plans):
        starts = [0, *accumulate(end - start for _, start, end in plan.work)]
        tokens = [token for work in plan.work for token in work.tokens]
        positions = [position for _, start, end in plan.work for position in range(start, end)]
        slots = column([work.request.slot for work in plan.work], sequences, np.intp, -1)
        batches.append(
            (
                column(tokens, size, np.int32),
                column(positions, size, np.int32),
                np.arange(size) < starts[-1],
                column(starts, sequences + 1, np.int32, starts[-1]),
                column([work.end for work in plan.work], sequences, np.int32),
                *plan.tables.take(slots, axis=1),
            )
        )
        placed += [(rank * size + start, work) for start, work in zip(starts, plan.work, strict=False)]
    arrays = [np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*batches, strict=True)]
    return Batch._make((*arrays[:5], arrays[5:], None)), placed
