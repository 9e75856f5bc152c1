"""One sequence on its way through the engine."""

from collections.abc import Iterable

from tpu_models.engine.attachments import Attachments
from tpu_models.engine.detokenizer import Detokenizer
from tpu_models.engine.outputs import CompletionOutput, Logprobs
from tpu_models.engine.params import SamplingParams


class Request:
    """There is no prefill mode: a request has tokens not yet computed, and samples when none is left."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_length: int,
        end_tokens: Iterable[int] = (),
        seed: int = 0,
        index: int = 0,
        detokenizer: Detokenizer | None = None,
        attachments: Attachments | None = None,
    ) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.seed, self.index = params, seed, index
        self.attachments = attachments
        self.max_length = min(max_length, len(prompt) + (params.max_tokens or max_length))
        self.end_tokens = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else end_tokens)}
        self.logprobs: list[Logprobs] = []
        scored = params.prompt_logprobs is not None and index == 0
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if scored else None
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: Exception | None = None

        # The scheduler's part.
        self.rank, self.slot = 0, -1
        self.computed = 0
        self.drafts: list[int] = []
        """Guesses at the tokens after `tokens`, which the next step verifies."""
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
        if token in self.end_tokens:
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
            self._decode(len(self.tokens) - (not params.include_stop_str_in_output), "stop")
        elif len(self.tokens) >= self.max_length:
            self._decode(len(self.tokens), "length")
        elif params.stop:
            self._decode(len(self.tokens))

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def take_output(self) -> CompletionOutput | None:
        """What is new since the last call, or None if nothing is."""
        start = self._sent_tokens
        if start == len(self.tokens):
            return None
        text = ""
        if self._detokenizer is not None:
            if self.finish_reason is None:
                self._decode(len(self.tokens))
            end = len(self._detokenizer.text) if self.finish_reason else self._detokenizer.settled
            text, self._sent_text = self._detokenizer.text[self._sent_text : end], max(end, self._sent_text)
        self._sent_tokens = len(self.tokens)
        logprobs = None if self.params.logprobs is None else self.logprobs[start - self.prompt_length :]
        return CompletionOutput(
            self.index, text, self.tokens[start:], self.finish_reason, self.stop_reason, logprobs
        )

    def _decode(self, end: int, finish_reason: str | None = None) -> None:
        if self._detokenizer is not None and (end > self._decoded or finish_reason):
            fresh, self._decoded = self.tokens[self._decoded : end], end
            may_stop = self.generated > self.params.min_tokens
            if stop := self._detokenizer.add(fresh, final=finish_reason is not None, may_stop=may_stop):
                finish_reason, self.stop_reason = "stop", stop
        self.finish_reason = finish_reason
