"""What the engine returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    """Its place among the calls of one answer."""
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    index: int
    """Its place among the calls that one answer has begun."""
    id: str
    name: str
    arguments: str
    """The next piece of them."""
    complete: bool
    """Whether this is the last. A call that is malformed or cut short never gets one."""


@dataclass
class CompletionOutput:
    """One of a prompt's `n` completions or, in a stream, what it has gained since the last delta."""

    index: int
    text: str
    token_ids: list[int]
    """The end token is here, but not in the text."""
    finish_reason: str | None
    """`stop` or `length`; None while a stream goes on."""
    stop_reason: int | str | None
    """The stop string or id from `SamplingParams` that ended it."""
    logprobs: list[Logprobs] | None
    content: str = ""
    """In a chat, the text without the thinking, the calls and their markup. Otherwise the text."""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: Sequence[ToolCallDelta] = field(default=(), repr=False, compare=False)
    """In a stream, the calls as they are written."""
    activations: Mapping[str, np.ndarray] | None = field(default=None, repr=False, compare=False)
    """For each block in `capture`, float32 rows for the prompt and for all generated tokens but the last."""

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(found[token].logprob for token, found in zip(self.token_ids, self.logprobs, strict=True))


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    """None for the first token, which nothing predicts."""
    num_cached_tokens: int
    outputs: list[CompletionOutput]


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]
    """A softmax over the labels, or a sigmoid of each if there is one or if several may apply."""
    logits: list[float]
    """A reward model has one: its raw score."""
    label: str
    """The name of the highest."""


@dataclass
class PoolingOutput(Generic[T]):
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: T
