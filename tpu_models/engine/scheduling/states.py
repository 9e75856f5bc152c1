"""Who holds which state of the recurrent layers, and at which prefixes a snapshot of it was kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import PagePool, PageTables
from tpu_models.engine.scheduling.plans import StateWork, StepPlan, Work

SNAPSHOTS_EACH = 4
"""What a conversation's turn leaves: two near the end of its prompt, and two near the end of its answer."""
_TAIL = 16
"""A chat template may write so many of a prompt's last tokens differently in the next turn."""
_RECENT = 2


@dataclass(slots=True)
class _Holding:
    marks: set[int]
    """The positions in the prompt whose snapshots others are likely to need."""
    source: int = 0
    """The state after the computed tokens: `own`, or a snapshot."""
    own: int = 0
    """The one that it may write over."""
    written: list[tuple[int, int]] = field(default_factory=list)
    """The position and the id of each state that the running step keeps."""
    unnamed: list[tuple[int, int]] = field(default_factory=list)
    """Snapshots whose hash needs a token that is not known yet."""
    recent: list[bytes] = field(default_factory=list)


class StateTables(PageTables):
    """Page tables for a model that also has states. An id stands for one state of every recurrent layer.

    A state cannot be cut back to an earlier token. So a prefix hits only where a snapshot was kept, which is
    at the end of a page, and a step keeps the state after each draft. Both take ids only if some are free.
    """

    def __init__(self, *arguments: Any, states: int) -> None:
        super().__init__(*arguments)
        self.states = PagePool(states)
        self._max_running = max_running(states, self.caching)
        self._holdings: dict[int, _Holding] = {}
        self._provisional: set[bytes] = set()
        """Recent snapshots that nobody has hit. Each goes when its request has moved on."""

    def cached_prefix(self, request: Request, limit: int) -> int:
        kept = (n for n in self.prefixes(request, limit)[::-1] if self.states.find(request.hashes[n - 1]))
        return next(kept, 0) * self.size

    def open(self, request: Request) -> int:
        last = request.prompt_length - 1
        # Pages that hit beyond the snapshot show where prompts part, as after a system prompt.
        shared = super().cached_prefix(request, request.cacheable)
        held = _Holding({shared, last // self.size * self.size, (last - _TAIL) // self.size * self.size})
        if request.computed:
            name = request.hashes[request.computed // self.size - 1]
            held.source = self.states.share(self.states.find(name) or 0)
            self._provisional.discard(name)
        self._holdings[request.slot] = held
        return super().open(request)

    def grow(self, request: Request, length: int) -> bool:
        held = self._holdings[request.slot]
        if not held.own and (not self.states.free or len(self._holdings) > self._max_running):
            return False
        if not super().grow(request, length):
            return False
        held.own = held.own or self.states.take()
        return True

    def plan(self, work: Sequence[Work]) -> StepPlan:
        planned = [self._plan(*each) for each in work]
        changes = self.take_changes() if work else None
        return StepPlan([each for each, _ in planned], changes, [each for _, each in planned])

    def advance(self, request: Request) -> None:
        super().advance(request)
        held = self._holdings[request.slot]
        if not request.drafts:  # Else the commit comes back, when it knows how many were accepted.
            self._settle(held, request.computed)
            self._publish(held, request)

    def close(self, request: Request) -> None:
        held = self._holdings.pop(request.slot)
        others = [state for _, state in held.written + held.unnamed if state != held.own]
        for state in filter(None, (held.source, held.own, *others)):
            self.states.release(state)
        self._provisional.difference_update(held.recent)
        super().close(request)

    def _plan(self, request: Request, start: int, end: int) -> tuple[Work, StateWork]:
        held = self._holdings[request.slot]
        states = self.states
        request.next_page_event = 0  # Every step then ends in `advance`.
        certain = min(end, len(request.tokens)) if request.drafts else end
        kept = {certain: held.own}
        boundary = certain // self.size * self.size
        if self.caching and boundary > start:
            for position in sorted({boundary, *held.marks}, key=lambda each: (each not in held.marks, -each)):
                if start < position <= certain and states.free:
                    kept[position] = states.take()
        end = min(end, certain + states.free)
        kept.update((position, states.take()) for position in range(certain + 1, end + 1))
        held.written = sorted(kept.items())
        return (request, start, end), (held.source, held.written)

    def _settle(self, held: _Holding, computed: int) -> None:
        """Go on from the state after the computed tokens, and keep those at the ends of pages."""
        own = held.own
        for position, state in held.written:
            if position == computed:
                if held.source:
                    self.states.release(held.source)
                held.source = self.states.share(state)
            if state == own:
                continue
            if self.caching and position <= computed and position % self.size == 0:
                held.unnamed.append((position, state))
            elif position == computed:
                self.states.release(own)
                held.own = state
            else:
                self.states.release(state)
        held.written = []

    def _publish(self, held: _Holding, request: Request) -> None:
        while held.unnamed and held.unnamed[0][0] <= self.hashable_length(request):
            position, state = held.unnamed.pop(0)
            name = self.hashes(request, position)[position // self.size - 1]
            if position in held.marks:
                self._provisional.discard(name)
            elif not self.states.find(name):
                self._provisional.add(name)
                held.recent.append(name)
            self.states.publish(state, name)
            self.states.release(state)
            if len(held.recent) > _RECENT and (oldest := held.recent.pop(0)) in self._provisional:
                self._provisional.remove(oldest)
                self.states.forget(oldest)


def max_running(states: int, caching: bool) -> int:
    """Running requests leave half of the states to the snapshots."""
    return states // 2 if caching else states
