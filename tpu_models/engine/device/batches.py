"""From plans to the padded arrays of a step."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_models.engine.device.programs import AWAITED, Batch
from tpu_models.engine.scheduling.scheduler import StepPlan, Work
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend

Placed = list[tuple[int, Work]]
"""Each piece of work, with the first of its rows in the batch."""


class Computed(NamedTuple):
    hidden: jax.Array
    """The final state of each token."""
    tapped: jax.Array | None
    batch: Batch
    """Without attachments and adapters."""
    placed: Placed


@dataclass(frozen=True)
class Buckets:
    """The padded sizes. Each is a compilation, so they grow fourfold wherever padding is cheap."""

    tokens: tuple[int, ...]
    rows: tuple[int, ...]
    """Of logits."""

    @classmethod
    def of(cls, settings: Settings, backend: Backend) -> "Buckets":
        tokens = settings.max_num_batched_tokens
        rows = min(tokens, max(64, settings.max_num_seqs))
        if backend.skips_padding:
            # Only one sequence and its few drafts are worth a bucket under 16.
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


def column(values: Sequence[Any] | np.ndarray, rows: int, dtype: type, padding: float = 0) -> np.ndarray:
    result: np.ndarray = np.full(rows, padding, dtype)
    result[: len(values)] = values
    return result


def assemble(plans: Sequence[StepPlan], size: int, max_sequences: int) -> tuple[Batch, Placed]:
    """One batch of `size` tokens for each rank's plan, joined."""
    sequences, batches = min(size, max_sequences), []
    placed: Placed = []
    for rank, plan in enumerate(plans):
        tokens: list[int] = []
        for request, start, end in plan.work:
            known = request.tokens
            if start < len(known):
                tokens += known[start:end]
                if end > len(known):
                    tokens += request.drafts[: end - len(known)]
            else:
                tokens.append(AWAITED - rank * max_sequences - request.slot)
        requests, firsts, ends = zip(*plan.work, strict=True) if plan.work else ((), (), ())
        lengths = column(ends, sequences, np.int32)
        counts = lengths - column(firsts, sequences, np.int32)
        starts = np.concatenate([[0], counts]).cumsum(dtype=np.int32)
        positions = np.arange(starts[-1]) + (lengths - starts[1:]).repeat(counts)
        slots = column([request.slot for request in requests], sequences, np.intp, -1)
        batches.append(
            (
                column(tokens, size, np.int32),
                column(positions, size, np.int32),
                np.arange(size) < starts[-1],
                starts,
                lengths,
                *plan.tables.take(slots, axis=1),
            )
        )
        placed += zip((rank * size + starts).tolist(), plan.work, strict=False)
    arrays = [np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*batches, strict=True)]
    return Batch(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], arrays[5:]), placed
