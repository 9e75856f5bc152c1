"""Continuous batching: which tokens of which requests go into the next step."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from tpu_models.engine.requests.handle import Handle
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import PageTables
from tpu_models.engine.scheduling.plans import NO_TOKEN, StepPlan, StepResult, Work
from tpu_models.engine.scheduling.waiting import WaitingQueue
from weight_mapping.errors import Error

_NO_TOKEN_MESSAGE = (
    "The logits are not finite, so no token can be sampled. Weights may be damaged or overflow in float16 "
    "(try dtype='bfloat16'), or `logit_bias` and `min_tokens` rule out every token."
)


class Scheduler:
    """First come, first served, except that no handle may keep the others waiting.

    - A free slot goes to the handle that has the fewest. If none is free, the handle that has the most gives
      one up.
    - A short prompt passes a long one that is in progress.
    - While several handles are present, prompts get at most `shared_prompt_tokens` in a step, beside one that
      passes.
    - A prompt that needs several steps gets at most `max_chunk` tokens in each, so a newcomer waits less.
    - An image whose tokens see each other both ways is never cut. It may take more than those shares, and
      while it waits for a step with enough room, no request is admitted.
    - When pages run out, the newest request is preempted and later computed again.

    A step is `schedule`, `settle_drafts`, `advance` and `commit`. The commit may come after the next
    `schedule`, so that the device need not wait for the host.
    """

    def __init__(
        self,
        pages: PageTables,
        counts: Counter[str],
        *,
        max_sequences: int,
        max_tokens: int,
        max_adapters: int,
        shared_prompt_tokens: int | None = None,
        max_chunk: int | None = None,
    ) -> None:
        self.pages = pages
        self.counts = counts
        self.max_tokens = max_tokens
        self.waiting = WaitingQueue()
        self.running: dict[Request, None] = {}
        self._max_adapters = max_adapters
        self._shared_prompt_tokens = shared_prompt_tokens or max_tokens
        self._max_chunk = max_chunk or max_tokens
        self._free_slots = list(range(max_sequences))[::-1]
        self._slots_held = Counter[Handle]()
        self._prompt_in_progress = False
        self._image_waits = False

    def add(self, request: Request) -> None:
        """The request may have run on a scheduler whose pages are gone."""
        request.slot = -1
        request.drafts = []
        if request.completion.index and request.max_length == request.prompt_length:
            # It samples nothing, and the prompt's first completion has all else that was asked for.
            request.completion.finish_reason = "length"
            self._finish(request)
        else:
            self.waiting.add(request)

    def cost(self, request: Request) -> tuple[int, int]:
        """Least for the scheduler that should take the request: by load, and then by its cached prefix."""
        load = len(self.waiting) + len(self.running)
        return load, -self.pages.cached_prefix(request, len(request.tokens) - 1)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        if request in self.running:
            del self.running[request]
            self._slots_held[request.handle] -= 1
            if not self._slots_held[request.handle]:
                del self._slots_held[request.handle]
            self._vacate(request)

    def schedule(self) -> StepPlan:
        longest = (self.max_tokens - len(self.running)) // 2 if self._prompt_in_progress else math.inf
        newcomer = self._next_waiting(longest)
        skipped = self._free_slot_for(newcomer) if newcomer and not self._free_slots else set()
        passing = newcomer and self._prompt_in_progress and newcomer.handle not in self._slots_held
        reserved = len(newcomer.tokens) if newcomer and passing and self._free_slots else 0
        budget = self.max_tokens
        if self._is_shared():
            budget = min(budget, len(self.running) + self._shared_prompt_tokens + reserved)
        preemptions = self.counts["preemptions"]
        work, size = self._continue_running(budget - reserved)
        if preemptions == self.counts["preemptions"] and not self._image_waits:
            self._admit_waiting(work, budget - size, skipped, self.max_tokens - size)
        return self.pages.plan(work)

    def settle_drafts(self, plan: StepPlan, revealed: Mapping[Request, list[int]]) -> None:
        """Put in the values of drafts that were on the device, and keep only those that the plan verifies."""
        for request, drafts in revealed.items():
            request.drafts = drafts[: len(request.drafts)]
        for request, _, end in plan.work:
            if request.drafts:
                del request.drafts[max(end - len(request.tokens), 0) :]

    def advance(self, plan: StepPlan) -> None:
        """The device has the plan. It runs steps in order, so later ones may count on these pages."""
        for request, _, end in plan.work:
            if request.slot >= 0:
                request.computed = min(end, len(request.tokens)) if request.drafts else end
                if request.computed >= request.next_page_event:
                    self.pages.advance(request)

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        """Give each request its part of the result."""
        generated = 0
        for request, start, end in plan.work:
            completion = request.completion
            if completion.finish_reason is not None:  # It ended with the step before.
                continue
            handle = request.handle
            tokens = result.tokens.get(request)
            if tokens and request.plain and not request.drafts and tokens[0] != NO_TOKEN:
                request.tokens.append(tokens[0])
                completion.append(tokens[0])
                count = 1
            else:
                count = self._commit_special(request, start, end, result)
            generated += count
            handle.generated += count
            if completion.finish_reason is not None:
                self._finish(request)
                continue
            if handle.streams and (count or completion.readouts):
                handle.changed[completion] = request.prompt
            if result.drafts and count:
                max_drafts = max(0, request.max_length - len(request.tokens) - 1)
                request.drafts = result.drafts.get(request, [])[:max_drafts]
        self.counts["generated_tokens"] += generated

    def _commit_special(self, request: Request, start: int, end: int, result: StepResult) -> int:
        """Returns how many tokens the request has gained."""
        completion = request.completion
        length = len(request.tokens)
        if completion.prompt_logprobs is not None:
            completion.prompt_logprobs += result.prompt_logprobs.get(request, ())
        if request in result.readouts:
            completion.readouts.append((start, result.readouts[request]))
        if request in result.errors:
            completion.fail(result.errors[request])
        elif end >= length >= request.max_length:  # It only wanted its prompt computed.
            completion.finish_reason = "length"
        tokens = result.tokens.get(request, ())
        for token in tokens:
            if completion.finish_reason is None and token == NO_TOKEN:
                completion.fail(Error(_NO_TOKEN_MESSAGE))
            elif completion.finish_reason is None:
                request.tokens.append(token)
                completion.append(token)
        count = len(request.tokens) - length
        completion.logprobs += result.logprobs.get(request, [])[:count]
        if tokens and request.drafts:
            self.counts.update(
                verifications=1, drafted_tokens=len(request.drafts), accepted_tokens=len(tokens) - 1
            )
            request.drafts = []
            if count:  # What was computed for rejected drafts is written over later.
                request.computed = len(request.tokens) - 1
                self.pages.advance(request)
        return count

    def _finish(self, request: Request) -> None:
        self.remove(request)
        request.handle.unfinished -= 1
        request.handle.changed[request.completion] = request.prompt

    def _is_shared(self) -> bool:
        running = self._slots_held.keys()
        waiting = self.waiting.queues.keys()
        return len(running) > 1 or len(waiting) > 1 or len(running | waiting) > 1

    def _continue_running(self, budget: int) -> tuple[list[Work], int]:
        """Every running request gets a token. Prompts and drafts share the rest in order of arrival."""
        work = []
        size = 0
        spare = max(budget - len(self.running), 0)
        self._prompt_in_progress = False
        self._image_waits = False
        for later, request in zip(range(len(self.running))[::-1], list(self.running), strict=True):
            start = request.computed
            end = len(request.tokens)
            if start == end:  # Its next token is on the device, and needs no step if it is the last.
                end += end + 1 < request.max_length
            elif request.drafts or end - start > 1:
                extra = min(end + len(request.drafts) - start - 1, spare, self._max_chunk - 1)
                stop = self._uncut(request, start, start + 1 + extra, self.max_tokens - size - later)
                spare = max(spare - (stop - start - 1), 0)
                self._prompt_in_progress |= stop < end
                self._image_waits |= stop == start
                end = stop
            while end > request.capacity and request.slot >= 0 and not self.pages.grow(request, end):
                self._preempt(next(reversed(self.running)))
            if request.slot >= 0 and end > start:
                work.append((request, start, end))
                size += end - start
        return work, size

    def _uncut(self, request: Request, start: int, end: int, capacity: int) -> int:
        """A chunk's end, moved out of an image that must stay whole. `capacity` is what the step has left."""
        image = self.pages.image_across(request, end)
        if image is None:
            return end
        return image.end if image.start == start and image.end - start <= capacity else image.start

    def _admit_waiting(self, work: list[Work], budget: int, skipped: set[Handle], capacity: int) -> None:
        while self._free_slots and budget > 0:
            request = self._next_waiting(budget if self._prompt_in_progress else math.inf, skipped)
            if request is None or not self._adapter_fits(request):
                return
            cached = self.pages.cached_prefix(request, request.cacheable)
            if self._is_being_computed(request, cached, work):
                skipped.add(request.handle)
                continue
            end = len(request.tokens)
            if end > cached + budget:
                end = self._uncut(request, cached, cached + min(budget, self._max_chunk), capacity)
            if end == cached or not self._admit(request, cached, end):
                return
            work.append((request, cached, end))
            budget -= end - cached
            capacity -= end - cached
            self._prompt_in_progress |= end < len(request.tokens)

    def _next_waiting(self, longest: float, skipped: Container[Handle] = ()) -> Request | None:
        """The next request, of at most `longest` tokens, of the earliest handle with the fewest slots."""
        best = None
        for request in self.waiting.heads():
            if len(request.tokens) <= longest and request.handle not in skipped:
                if request.handle not in self._slots_held:
                    return request
                if best is None or self._slots_held[request.handle] < self._slots_held[best.handle]:
                    best = request
        return best

    def _free_slot_for(self, newcomer: Request) -> set[Handle]:
        """Take a slot from a handle that has two or more above the newcomer's, and return that handle."""
        largest = max(self._slots_held, key=self._slots_held.__getitem__)
        if self._slots_held[largest] < self._slots_held[newcomer.handle] + 2:
            return set()
        self._preempt(next(request for request in reversed(self.running) if request.handle is largest))
        return {largest}

    def _adapter_fits(self, request: Request) -> bool:
        if request.submission.adapter is None:
            return True
        adapters = {other.submission.adapter for other in (request, *self.running)} - {None}
        return len(adapters) <= self._max_adapters

    def _is_being_computed(self, request: Request, cached: int, work: Sequence[Work]) -> bool:
        """Whether this step computes the prefix's next page anyway, so that waiting a step saves it."""
        page = cached // self.pages.size
        end = cached + self.pages.size
        return (
            self.pages.caching
            and end <= request.cacheable
            and any(
                first < end <= min(last, self.pages.hashable_length(other))
                and self.pages.hashes(other, end)[page] == request.hashes[page]
                for other, first, last in work
            )
        )

    def _admit(self, request: Request, cached: int, end: int) -> bool:
        length = len(request.tokens)
        request.slot = self._free_slots.pop()
        request.computed = cached
        held = self.pages.open(request)
        # The whole prompt must fit, or it would be preempted halfway.
        fits = self.pages.max_pages(length, self.max_tokens) - held <= self.pages.pool.free
        if not fits or not self.pages.grow(request, end):
            self._vacate(request)
            return False
        self.waiting.discard(request)
        self.running[request] = None
        self._slots_held[request.handle] += 1
        if request.completion.cached_tokens is None:
            request.tokens = list(request.tokens)
            request.completion.cached_tokens = cached
            self.counts.update(prompt_tokens=length, cached_tokens=cached)
        return True

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.add(request, first=True)
        self.counts["preemptions"] += 1

    def _vacate(self, request: Request) -> None:
        self.pages.close(request)
        self._free_slots.append(request.slot)
        request.slot = -1
        request.computed = 0
        request.drafts = []
