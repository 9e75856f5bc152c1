"""One sequence's progress through the scheduler."""

import struct

from tpu_models.engine.requests.handle import Handle

FILTERS = struct.Struct("=fffiQ")
"""A request's temperature, top_p, min_p, top_k and seed."""


class Request:
    """Only the scheduler and its page tables change a request.

    There is no prefill mode. A request has tokens that are not yet computed, and samples when none is left.
    """

    # Slots halve the time of the loops that read these for every request in every step.
    __slots__ = (
        *("handle", "prompt", "submission", "completion", "params", "prompt_length", "max_length", "rank"),
        *("filters", "penalized", "plain", "tokens", "slot", "computed", "capacity", "next_page_event"),
        *("drafts", "hashes", "__weakref__"),
    )

    def __init__(self, handle: Handle, prompt: int = 0, index: int = 0) -> None:
        self.handle = handle
        self.prompt = prompt
        self.submission = submission = handle.submissions[prompt]
        self.completion = handle.completions[prompt][index]
        self.params = params = submission.params
        self.prompt_length = len(submission.tokens)
        self.max_length = submission.max_length

        self.filters = FILTERS.pack(
            min(params.temperature, 1e30) if params.top_p else 0,
            params.top_p,
            params.min_p,
            min(max(params.top_k, 0), 2**31 - 1),
            submission.seeds[index] % 2**64,
        )
        self.penalized = params.repetition_penalty != 1 or bool(
            params.logit_bias or params.presence_penalty or params.frequency_penalty
        )
        self.plain = not (
            self.penalized
            or params.min_tokens
            or params.logprobs is not None
            or self.completion.constraint
            or self.completion.prompt_logprobs
            or submission.readout
        )
        """Whether a step gives it nothing but a token, sampled by its filters alone."""

        self.tokens = submission.tokens
        """The prompt and what has been generated. It is copied when the request first runs."""
        self.rank = 0
        self.slot = -1
        """Its row in the page tables while it runs."""
        self.computed = 0
        """Equal to the number of tokens while the next one is still on the device."""
        self.capacity = 0
        """The length that its pages hold."""
        self.next_page_event = 0
        """The length at which a page is next published or released."""
        self.drafts: list[int] = []
        """Guesses at the next tokens, which a step verifies. They are negative while still on the device."""
        self.hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def horizon(self) -> int:
        """The last position that it can need computed."""
        return max(self.prompt_length, self.max_length - 1) - 1

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        scores = self.completion.prompt_logprobs
        return range(0) if scores is None else range(len(scores) - 1, self.prompt_length - 1)

    @property
    def cacheable(self) -> int:
        """How many tokens may come from the prefix cache. The others must be computed for their results."""
        if self.submission.readout in ("logits", "sum") or self.params.capture:
            return 0
        return self.unscored.start if self.unscored else len(self.tokens) - 1
