"""A caller's view of what it has added to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_models.engine.requests.completion import Completion
from tpu_models.engine.requests.logprobs import Packed, expand
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.submission import Submission


@dataclass(slots=True)
class Delta:
    """What one completion has gained since its last delta."""

    handle: "Handle"
    prompt: int
    """The submission's place among those of the handle."""
    output: CompletionOutput
    logprobs: Sequence[Packed] | None = None
    readouts: Sequence[tuple[int, np.ndarray]] = ()
    error: Exception | None = None

    def expanded(self, spell: Callable[[int], str | None]) -> CompletionOutput:
        """The output with its log-probabilities, as users get it."""
        if self.logprobs is not None:
            self.output.logprobs = expand(self.logprobs, spell)
        return self.output


class Handle:
    """The submissions of one call. The scheduler shares the batch fairly between handles.

    A completion gives one delta when it finishes or, if the handle `streams`, one after each step.
    """

    __slots__ = (
        *("submissions", "completions", "streams", "paused", "generated", "unfinished", "changed"),
        *("_scored", "_has_details"),
    )

    def __init__(
        self, submissions: Sequence[Submission], completions: Sequence[Sequence[Completion]], streams: bool
    ) -> None:
        self.submissions = submissions
        self.completions = completions
        self.streams = streams
        self.paused = False
        """Set by a slow reader. Output then collects in the completions until it resumes or all finish."""
        self.generated = 0
        self.unfinished = sum(map(len, completions))
        self.changed: dict[Completion, int] = {}
        """Those with something new, each with its prompt's number."""
        self._scored = not streams
        self._has_details = any(each.readout or each.params.logprobs is not None for each in submissions)

    @property
    def done(self) -> bool:
        """Whether every delta has been taken."""
        return not (self.unfinished or self.changed)

    def prompt_logprobs(self, prompt: int) -> Sequence[Packed | None] | None:
        return self.completions[prompt][0].prompt_logprobs

    def cached_tokens(self, prompt: int) -> int:
        return self.completions[prompt][0].cached_tokens or 0

    def take_deltas(self, deltas: list[Delta]) -> None:
        """Append what is new."""
        changed = self.changed
        if not changed or ((self.paused or not self._scored) and self.unfinished and self._must_wait()):
            return
        for completion, prompt in changed.items():
            try:
                delta = Delta(self, prompt, completion.take_output(), None, (), completion.error)
            except Exception as error:  # One reader's trouble must not end the step loop for all.
                failed = CompletionOutput(completion.index, "", [], "error", None, None)
                delta = Delta(self, prompt, failed, error=error)
            if self._has_details:
                self._add_details(delta, completion)
            deltas.append(delta)
        changed.clear()

    def _add_details(self, delta: Delta, completion: Completion) -> None:
        if self.submissions[delta.prompt].params.logprobs is not None:
            delta.logprobs = completion.logprobs
            completion.logprobs = []
        if completion.activations:
            delta.output.activations = completion.activations.take(
                completion.readouts, len(completion.token_ids)
            )
        else:
            delta.readouts = completion.readouts
        completion.readouts = []

    def _must_wait(self) -> bool:
        """A stream begins once its prompts are scored, since their scores come first. Errors never wait."""
        self._scored = self._scored or all(
            (scores := self.prompt_logprobs(prompt)) is None or len(scores) == len(submission.tokens)
            for prompt, submission in enumerate(self.submissions)
        )
        return (self.paused or not self._scored) and not any(each.error for each in self.changed)
