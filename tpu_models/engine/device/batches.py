"""From plans to the padded arrays of a step."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_models.engine.device.pending_tokens import pending_index
from tpu_models.engine.device.programs import PENDING, Batch
from tpu_models.engine.device.tables import DeviceTables
from tpu_models.engine.scheduling.plans import StepPlan, Work
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend

Placed = list[tuple[int, Work]]
"""Each piece of work, with the first of its rows in the batch."""


class Computed(NamedTuple):
    hidden: jax.Array
    """The final state of each token."""
    tapped: jax.Array | None
    batch: Batch
    """Before any `StepInput` has filled it."""
    placed: Placed


@dataclass(frozen=True)
class Buckets:
    """The sizes that batches are padded to. Each is a compilation."""

    tokens: tuple[int, ...]
    rows: tuple[int, ...]
    """Of logits."""

    @classmethod
    def of(cls, settings: Settings, backend: Backend) -> "Buckets":
        max_tokens = settings.max_num_batched_tokens
        max_rows = min(max_tokens, max(64, settings.max_num_seqs))
        policy = backend.policy
        return cls(policy.token_buckets(max_tokens, settings.max_drafts > 0), policy.row_buckets(max_rows))


def bucket(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect_left(sizes, needed)]


def column(values: Sequence[Any] | np.ndarray, rows: int, dtype: type, padding: float = 0) -> np.ndarray:
    result: np.ndarray = np.full(rows, padding, dtype)
    result[: len(values)] = values
    return result


def assemble(plans: Sequence[StepPlan], size: int, tables: DeviceTables) -> tuple[Batch, Placed]:
    """One batch of `size` tokens for each rank's plan, joined."""
    sequences = min(size, tables.max_sequences)
    ranks = []
    placed: Placed = []
    for rank, plan in enumerate(plans):
        tokens: list[int] = []
        first_pending = PENDING - pending_index(rank, 0, tables.max_sequences)
        for request, start, end in plan.work:
            known = request.tokens
            if start < len(known):
                tokens += known[start:end]
                if end > len(known):
                    tokens += request.drafts[: end - len(known)]
            else:
                tokens.append(first_pending - request.slot)
        # `zip(*plan.work)` would make an iterator for each request, and so set off garbage collections.
        lengths = column([end for _, _, end in plan.work], sequences, np.int32)
        counts = column([end - start for _, start, end in plan.work], sequences, np.int32)
        starts = np.concatenate([[0], counts]).cumsum(dtype=np.int32)
        positions = np.arange(starts[-1]) + (lengths - starts[1:]).repeat(counts)
        ranks.append(
            (
                column(tokens, size, np.int32),
                column(positions, size, np.int32),
                np.arange(size) < starts[-1],
                starts,
                lengths,
                column([work[0].slot for work in plan.work], sequences, np.int32, tables.max_sequences),
            )
        )
        placed += zip((rank * size + starts).tolist(), plan.work, strict=False)
    *arrays, slots = (np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*ranks, strict=True))
    return Batch._make([*arrays, tables.rows(plans, slots.reshape(len(plans), -1)), None, (), None]), placed


def with_states(batch: Batch, plans: Sequence[StepPlan]) -> Batch:
    """The batch of these plans, for a model with recurrent layers."""
    sources = np.zeros_like(batch.lengths).reshape(len(plans), -1)
    keeps = np.zeros_like(batch.tokens).reshape(len(plans), -1)
    for rank, plan in enumerate(plans):
        row = 0
        for index, ((_, start, end), (source, kept)) in enumerate(zip(plan.work, plan.states, strict=True)):
            sources[rank, index] = source
            for length, state in kept:
                keeps[rank, row + length - 1 - start] = state
            row += end - start
    return batch._replace(states=(sources.ravel(), keeps.ravel()))


def padding_batch(size: int, groups: int, ranks: int, settings: Settings) -> Batch:
    """A batch with the shapes of a bucket, for lowering a step where there is no device."""
    sequences = min(size, settings.max_num_seqs)
    return Batch(
        tokens=np.zeros(ranks * size, np.int32),
        positions=np.zeros(ranks * size, np.int32),
        live=np.zeros(ranks * size, bool),
        starts=np.zeros(ranks * (sequences + 1), np.int32),
        lengths=np.zeros(ranks * sequences, np.int32),
        tables=[np.zeros((ranks * sequences, settings.pages_per_sequence), np.int32)] * groups,
        pending=np.zeros(ranks * settings.max_num_seqs * (1 + settings.max_drafts), np.int32),
        states=(np.zeros(ranks * sequences, np.int32), np.zeros(ranks * size, np.int32))
        if settings.num_states
        else None,
    )
