"""One sequence on its way through the engine."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from tpu_models.engine.frontend.detokenizer import Detokenizer
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments
from tpu_models.engine.requests.outputs import CompletionOutput, Logprobs
from tpu_models.engine.requests.params import SamplingParams
from weight_mapping.errors import Error

FILTERS = struct.Struct("=fffiQ")
"""A request's temperature, top_p, min_p, top_k and seed."""


class Constraint(Protocol):
    """One completion's place in a grammar. Its methods may raise an `Error`, which fails that request."""

    def allowed(self, drafts: Sequence[int]) -> np.ndarray:
        """Which tokens may follow those taken and `drafts`: bit `t % 32` of the uint32 at `t // 32`."""

    def take(self, token: int) -> bool:
        """Move on by a token. True if the text is complete, and not even an end token may follow."""


class Request:
    """There is no prefill mode: a request has tokens not yet computed, and samples when none is left."""

    # Slots halve the time of the loops that read these for every request in every step.
    __slots__ = (
        *("tokens", "prompt_length", "params", "seed", "index", "attachments", "adapter", "constraint"),
        *("max_length", "end_tokens", "logprobs", "prompt_logprobs", "finish_reason", "stop_reason", "error"),
        *("filters", "penalized", "plain", "rank", "slot", "computed", "room", "due", "drafts", "cached"),
        *("hashes", "_named_ends"),
        *("_parse", "_detokenizer", "_decoded", "_sent_tokens", "_sent_text", "__weakref__"),
    )

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_length: int,
        end_tokens: Iterable[int] = (),
        named_ends: Iterable[int] | None = None,
        seed: int = 0,
        index: int = 0,
        detokenizer: Detokenizer | None = None,
        attachments: Attachments | None = None,
        constraint: Constraint | None = None,
        parse: Callable[[CompletionOutput], CompletionOutput] | None = None,
    ) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.seed, self.index = params, seed, index
        self.attachments, self.constraint, self._parse = attachments, constraint, parse
        self.max_length = min(max_length, len(prompt) + (params.max_tokens or max_length))
        self.end_tokens = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else end_tokens)}
        self._named_ends = tuple((params.stop_token_ids or ()) if named_ends is None else named_ends)
        """Those that `stop_reason` reports: the user's, and not those that a format of tool calls adds."""
        self.logprobs: list[Logprobs] = []
        scored = params.prompt_logprobs is not None and index == 0
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if scored else None
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: Exception | None = None
        self.adapter: Adapter | None = None

        # The sampler's part, worked out once: it is read in every step.
        self.filters = FILTERS.pack(
            min(params.temperature, 1e30),
            params.top_p,
            params.min_p,
            min(max(params.top_k, 0), 2**31 - 1),
            seed % 2**64,
        )
        self.penalized = params.repetition_penalty != 1 or bool(
            params.logit_bias or params.presence_penalty or params.frequency_penalty
        )
        self.plain = not (self.penalized or params.min_tokens or constraint or params.logprobs is not None)

        # The scheduler's part.
        self.rank, self.slot = 0, -1
        self.computed = 0
        """Equal to the number of tokens while the next one is still on the device."""
        self.room = self.due = 0
        """The length that its pages hold, and that at which one is next published or released."""
        self.drafts: list[int] = []
        """Guesses at the tokens after `tokens`, which the next step verifies. Negative while they are on the
        device. Before the commit they are cut to those that the step has verified."""
        self.cached: int | None = None
        """The prompt tokens that the prefix cache had when the request first ran."""
        self.hashes: list[bytes] = []

        self._detokenizer = detokenizer
        self._decoded = self._sent_tokens = len(prompt)
        self._sent_text = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, self.prompt_length - 1)

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Take a sampled token, and finish if it ends the completion."""
        params = self.params
        self.tokens.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        try:
            complete = self.constraint is not None and self.constraint.take(token)
        except Error as error:
            return self.fail(error)
        if token in self.end_tokens:
            self.stop_reason = token if token in self._named_ends else None
            self._decode(len(self.tokens) - (not params.include_stop_str_in_output), "stop")
        elif complete or len(self.tokens) >= self.max_length:
            self._decode(len(self.tokens), "stop" if complete else "length")
        elif params.stop:
            self._catch_up()

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def take_output(self) -> CompletionOutput | None:
        """What is new since the last call, or None if nothing is."""
        start, end, detokenizer, text = self._sent_tokens, len(self.tokens), self._detokenizer, ""
        if start == end:
            return None
        if detokenizer is not None:
            if self.finish_reason is None and self._decoded < end:
                self._catch_up()
            text = detokenizer.text[self._sent_text : detokenizer.settled]
            self._sent_text += len(text)
        self._sent_tokens = end
        logprobs = None if self.params.logprobs is None else self.logprobs[start - self.prompt_length :]
        output = CompletionOutput(
            self.index, text, self.tokens[start:], self.finish_reason, self.stop_reason, logprobs, text
        )
        return self._parse(output) if self._parse else output

    def _catch_up(self) -> None:
        tokens, detokenizer = self.tokens, self._detokenizer
        if detokenizer and self._decoded + 1 == len(tokens) and detokenizer.add_plain(tokens[-1]):
            self._decoded += 1
        else:
            self._decode(len(tokens))

    def _decode(self, end: int, finish_reason: str | None = None) -> None:
        detokenizer, start, self._decoded = self._detokenizer, self._decoded, end
        if detokenizer is not None and (end > start or finish_reason):
            final, may_stop = finish_reason is not None, self.generated > self.params.min_tokens
            if stop := detokenizer.add(self.tokens[start:end], final=final, may_stop=may_stop):
                finish_reason, self.stop_reason = "stop", stop
        self.finish_reason = finish_reason
