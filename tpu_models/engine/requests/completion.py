"""The output of one sequence, as it is built."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from tpu_models.engine.requests.activations import Activations
from tpu_models.engine.requests.logprobs import Packed
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.submission import Submission
from weight_mapping.errors import Error


class Constraint(Protocol):
    """One completion's place in a grammar. Its methods may raise an `Error`, which fails that completion."""

    def allowed(self, drafts: Sequence[int]) -> np.ndarray:
        """Which tokens may follow those taken and `drafts`: bit `t % 32` of the uint32 at `t // 32`."""

    def take(self, token: int) -> bool:
        """Move on by a token. True if the text is complete, and not even an end token may follow."""


class TextBuilder(Protocol):
    """Turns tokens into text and finds stop strings. The frontend's `Detokenizer` describes each member."""

    text: str
    settled: int

    def add_plain(self, token: int) -> str | None: ...

    def add(self, tokens: Sequence[int], *, final: bool, may_stop: bool) -> str | None: ...


class Completion:
    """The scheduler appends to it, and its reader takes what is new.

    Text is decoded when it is read, unless a stop string must be looked for after each token.
    """

    # Slots halve the time of the loops that read these for every sequence in every step.
    __slots__ = (
        *("index", "constraint", "token_ids", "logprobs", "prompt_logprobs", "readouts", "cached_tokens"),
        *("finish_reason", "stop_reason", "error", "_params", "_end_tokens", "_max_tokens", "_text"),
        *("_parse", "_decoded_tokens", "_taken_tokens", "_taken_characters", "activations"),
    )

    def __init__(
        self,
        submission: Submission,
        index: int = 0,
        text: TextBuilder | None = None,
        constraint: Constraint | None = None,
        parse: Callable[[CompletionOutput], CompletionOutput] | None = None,
    ) -> None:
        self.index = index
        self.constraint = constraint
        self.token_ids: list[int] = []
        self.logprobs: list[Packed] = []
        self.prompt_logprobs: list[Packed | None] | None = None
        """Only a prompt's first completion has them."""
        if submission.params.prompt_logprobs is not None and index == 0:
            self.prompt_logprobs = [None] * submission.first_scored
        self.readouts: list[tuple[int, np.ndarray]] = []
        """Rows for consecutive positions, each run with its first position."""
        self.activations: Activations | None = None
        self.cached_tokens: int | None = None
        """The prompt tokens that the prefix cache had when the sequence first ran."""
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: Exception | None = None
        self._params = submission.params
        self._end_tokens = submission.end_tokens
        self._max_tokens = submission.max_length - len(submission.tokens)
        self._text = text
        self._parse = parse
        self._decoded_tokens = self._taken_tokens = self._taken_characters = 0

    def append(self, token: int) -> None:
        """Take a sampled token, and finish if it ends the completion."""
        tokens = self.token_ids
        tokens.append(token)
        try:
            complete = self.constraint is not None and self.constraint.take(token)
        except Error as error:
            return self.fail(error)
        if token in self._end_tokens:
            self.stop_reason = token if token in (self._params.stop_token_ids or ()) else None
            self._decode(len(tokens) - (not self._params.include_stop_str_in_output), "stop")
        elif complete or len(tokens) >= self._max_tokens:
            self._decode(len(tokens), "stop" if complete else "length")
        elif self._params.stop:
            if self._text is not None and self._text.add_plain(token):
                self._decoded_tokens += 1
            else:
                self._decode(len(tokens))

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    def take_output(self) -> CompletionOutput:
        """What is new since the last call, without log-probabilities."""
        tokens = self.token_ids
        end = len(tokens)
        builder = self._text
        fresh = tokens[self._taken_tokens :]
        if builder is None:
            text = ""
        elif (
            self._taken_tokens == self._decoded_tokens == end - 1
            and not self.finish_reason
            and (plain := builder.add_plain(fresh[0]))
        ):
            self._decoded_tokens = end
            text = plain
        else:
            if self._decoded_tokens < end and self.finish_reason is None:
                self._decode(end)
            text = builder.text[self._taken_characters : builder.settled]
        self._taken_tokens = end
        self._taken_characters += len(text)
        output = CompletionOutput(
            self.index, text, fresh, self.finish_reason, self.stop_reason, None, text, "", []
        )
        return self._parse(output) if self._parse else output

    def _decode(self, end: int, finish_reason: str | None = None) -> None:
        fresh = self.token_ids[self._decoded_tokens : end]
        self._decoded_tokens = end
        if self._text is not None and (fresh or finish_reason):
            may_stop = len(self.token_ids) > self._params.min_tokens
            if stop := self._text.add(fresh, final=finish_reason is not None, may_stop=may_stop):
                finish_reason = "stop"
                self.stop_reason = stop
        self.finish_reason = finish_reason
