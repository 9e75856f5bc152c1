"""A prompt as the engine takes it: checked, tokenized and frozen."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments
from tpu_models.engine.requests.params import SamplingParams

Opening = Literal["free", "thinking", "answer"]
"""Where a chat's prompt leaves the model: free to think or not, inside its thinking, or past that."""


@dataclass(frozen=True)
class Markup:
    """How to split a chat's answer into thinking, content and tool calls."""

    format: str
    opening: Opening
    tools: Mapping[str, Mapping[str, bool]]
    """The tools that may be called, each with its parameters that may be strings: True for plain text."""
    parallel_calls: bool


@dataclass(frozen=True, eq=False)
class Submission:
    """Plain data, so that another host can run it without reading templates or images again."""

    tokens: list[int]
    params: SamplingParams
    """With the model's defaults filled in. Its `structured_outputs` has become `grammar`."""
    max_length: int
    """Of the prompt and a completion together. If it is the prompt's length, nothing is sampled."""
    seeds: Sequence[int] = (0,)
    """One for each completion."""
    end_tokens: frozenset[int] = frozenset()
    text: str | None = None
    attachments: Attachments | None = None
    adapter: Adapter | None = None
    grammar: str | None = None
    """In the form that llguidance compiles."""
    markup: Markup | None = None
    first_scored: int = 1
    """The first position that `prompt_logprobs` reports. Earlier tokens may come from the prefix cache."""
    readout: Literal["logits", "states", "sum", "last", "scores"] | None = None
    """What to return for each computed position, in `Delta.readouts`. `states` are the engine's taps followed
    by the final hidden state, and skip positions that the prefix cache had. The others pool a prompt:
    `sum` gives one row for each chunk, `last` the last final hidden state, and `scores` its logits."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays for a `StepInput`, by a name that it chooses."""

    @functools.cached_property
    def cache_key(self) -> bytes:
        """All but the tokens and images that the pages depend on. Only equal keys share pages."""
        digest = hashlib.sha256(self.adapter.key if self.adapter else b"")
        for name, array in sorted(self.extras.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
        return digest.digest()
