"""What the scheduler asks of the runner, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tpu_models.engine.requests.logprobs import Packed
from tpu_models.engine.requests.request import Request

NO_TOKEN = -1
"""Sampled from logits that are not finite."""

Work = tuple[Request, int, int]
"""A request's positions from a start to an end. Past its tokens they are drafts, or one token that is still
on the device. A named tuple would cost ten times as much to make and to unpack."""
StateWork = tuple[int, Sequence[tuple[int, int]]]
"""The state that a piece of work goes on from, and those that it keeps, each after so many tokens."""


@dataclass(frozen=True)
class StepPlan:
    work: Sequence[Work] = ()
    table_changes: tuple[np.ndarray, np.ndarray] | None = None
    """Flat indices into the `[groups, slots + 1, pages]` tables, and their values, since the last plan."""
    states: Sequence[StateWork] = ()
    """One for each piece of work, if the model has recurrent layers."""

    @property
    def size(self) -> int:
        return sum([end - start for _, start, end in self.work])


@dataclass
class StepResult:
    tokens: dict[Request, list[int]] = field(default_factory=dict)
    """The drafts that were accepted, and one token more."""
    logprobs: dict[Request, list[Packed]] = field(default_factory=dict)
    prompt_logprobs: dict[Request, list[Packed]] = field(default_factory=dict)
    readouts: dict[Request, np.ndarray] = field(default_factory=dict)
    """A row for each position of the request's work."""
    drafts: Mapping[Request, list[int]] = field(default_factory=dict)
    errors: dict[Request, Exception] = field(default_factory=dict)
