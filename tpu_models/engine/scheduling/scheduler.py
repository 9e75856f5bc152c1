"""Continuous batching: which tokens of which requests go into the next step."""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from tpu_models.engine.requests.outputs import Logprobs
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import PageTables
from weight_mapping.errors import Error

NO_TOKEN = -1
"""Sampled from logits that are not finite."""

Work = tuple[Request, int, int]
"""A request's positions from a start to an end. Past its tokens they are drafts, or one token that is still
on the device. A named tuple would cost ten times as much to make and to unpack."""


@dataclass(frozen=True)
class StepPlan:
    work: Sequence[Work]
    tables: np.ndarray
    """`[groups, slots + 1, pages]`. It is the scheduler's own, and valid until the scheduler advances."""

    @property
    def size(self) -> int:
        return sum([end - start for _, start, end in self.work])


@dataclass
class StepResult:
    tokens: dict[Request, list[int]] = field(default_factory=dict)
    """The drafts that were accepted, and one token more."""
    logprobs: dict[Request, list[Logprobs]] = field(default_factory=dict)
    drafts: Mapping[Request, list[int]] = field(default_factory=dict)
    prompt_logprobs: dict[Request, list[Logprobs]] = field(default_factory=dict)


class Scheduler:
    """First come, first served. When pages run out the newest request gives way, and later computes again.

    A step is `schedule`, `advance` and `commit`. The commit may wait until after the next `schedule`, so
    that the device need not wait for the host. These loops run for every request in every step.
    """

    def __init__(
        self,
        pages: PageTables,
        max_sequences: int,
        max_tokens: int,
        counts: Counter[str],
        max_adapters: int,
    ) -> None:
        self.pages, self.max_tokens, self.max_adapters = pages, max_tokens, max_adapters
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        self.counts = counts
        self._slots = list(range(max_sequences))[::-1]

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def cost(self, request: Request) -> tuple[int, int]:
        """Least for the scheduler that should take the request: by load, and then by its cached prefix."""
        return len(self.waiting) + len(self.running), -self.pages.cached_prefix(
            request, len(request.tokens) - 1
        )

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if request in self.running:
            del self.running[request]
            self._vacate(request)

    def schedule(self) -> StepPlan:
        work, budget, preemptions = [], self.max_tokens, self.counts["preemptions"]
        spare = budget - len(self.running)  # Drafts never take the place of another request's token.
        for request in list(self.running):
            start, end = request.computed, len(request.tokens)
            if start == end:  # Its next token is on the device, and needs no step if it is the last.
                end += end + 1 < request.max_length
            elif request.drafts:
                drafts = min(len(request.drafts), spare)
                end, spare = end + drafts, spare - drafts
            if end > start + budget:
                end = start + budget
            while end > request.room and request.slot >= 0 and not self.pages.grow(request, end):
                self._preempt(next(reversed(self.running)))
            if request.slot >= 0 and end > start:
                work.append((request, start, end))
                budget -= end - start
        while self.waiting and self._slots and budget and preemptions == self.counts["preemptions"]:
            request = next(iter(self.waiting))
            if not self._admit(request, budget, work):
                break
            end = min(len(request.tokens), request.computed + budget)
            work.append((request, request.computed, end))
            budget -= end - request.computed
        return StepPlan(work, self.pages.tables)

    def advance(self, plan: StepPlan) -> None:
        """The device has the plan. It runs steps in order, so later ones may count on these pages."""
        for request, _, end in plan.work:
            if request.slot >= 0:
                request.computed = min(end, len(request.tokens)) if request.drafts else end
                if request.computed >= request.due:
                    self.pages.advance(request)

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        generated = 0
        for request, _, _ in plan.work:
            if request.prompt_logprobs is not None:
                request.prompt_logprobs += result.prompt_logprobs.get(request, ())
            if tokens := result.tokens.get(request):
                if request.plain and not request.drafts and tokens[0] != NO_TOKEN:
                    request.append(tokens[0])
                    generated += 1
                else:
                    self._append(request, tokens, result.logprobs.get(request, ()))
                if result.drafts:
                    room = max(0, request.max_length - len(request.tokens) - 1)
                    request.drafts = result.drafts.get(request, [])[:room]
            if request.finish_reason is not None:
                self.remove(request)
        self.counts["generated_tokens"] += generated

    def _append(self, request: Request, tokens: list[int], reports: Sequence[Logprobs]) -> None:
        for token, logprobs in zip_longest(tokens, reports):
            if request.finish_reason is None and token == NO_TOKEN:
                request.fail(Error(_NO_TOKEN_MESSAGE))
            elif request.finish_reason is None:
                request.append(token, logprobs)
                self.counts["generated_tokens"] += 1
        drafted, request.drafts = len(request.drafts), []
        if drafted:
            self.counts.update(verifications=1, drafted_tokens=drafted, accepted_tokens=len(tokens) - 1)
            # What was computed for rejected drafts is written over later.
            request.computed = len(request.tokens) - 1
            self.pages.advance(request)

    def _admit(self, request: Request, budget: int, work: Sequence[Work]) -> bool:
        pages, length = self.pages, len(request.tokens)
        if request.adapter:
            adapters = {request.adapter, *(other.adapter for other in self.running if other.adapter)}
            if len(adapters) > self.max_adapters:
                return False
        # The last token is always computed, since its logits are needed.
        limit = request.unscored.start if request.unscored else length - 1
        cached = pages.cached_prefix(request, limit)
        if self._is_coming(request, cached, limit, work):
            return False
        request.slot, request.computed = self._slots.pop(), cached
        held = pages.open(request)
        # Room for the whole prompt, or it would be preempted halfway.
        fits = pages.most_for(length, self.max_tokens) - held <= pages.pool.free
        if not fits or not pages.grow(request, min(length, cached + budget)):
            self._vacate(request)
            return False
        del self.waiting[request]
        self.running[request] = None
        if request.cached is None:
            request.cached = cached
            self.counts.update(prompt_tokens=length, cached_tokens=cached)
        return True

    def _is_coming(self, request: Request, cached: int, limit: int, work: Sequence[Work]) -> bool:
        """Whether this step computes the prefix's next page anyway, so that waiting a step saves it."""
        page, end = cached // self.pages.size, cached + self.pages.size
        return (
            self.pages.caching
            and end <= limit
            and any(
                first < end <= min(last, self.pages.named(other))
                and self.pages.hashes(other, end)[page] == request.hashes[page]
                for other, first, last in work
            )
        )

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.counts["preemptions"] += 1

    def _vacate(self, request: Request) -> None:
        self.pages.close(request)
        self._slots.append(request.slot)
        request.slot, request.computed, request.drafts = -1, 0, []


_NO_TOKEN_MESSAGE = (
    "The logits are not finite, so no token can be sampled. Weights may be damaged or overflow in float16 "
    "(try dtype='bfloat16'), or `logit_bias` and `min_tokens` rule out every token."
)
