"""Who holds which page of the cache, and which prefixes can be found in it again."""

import hashlib
import math
from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_models.cache import KV, CacheSpec, Full, LayerSpec, StateSpec
from tpu_models.engine.requests.attachments import Piece
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.plans import StepPlan, Work

_FEW_TABLES = 6


@dataclass(frozen=True)
class Layout:
    """How layers share page tables and pools.

    Layers with equal specs form groups of one size, each with its own table. The n-th layers of all groups
    share a pool, so a page id is the same memory whichever group takes it: what a window frees, full
    attention can use. A kind's last group may have empty places. A layer with a `source` shares its place.

    Each recurrent layer has a pool of states, after the pools of pages. Its group is -1.
    """

    groups: tuple[CacheSpec, ...]
    pools: tuple[CacheSpec, ...]
    places: tuple[tuple[int, int], ...]
    """The group and the pool of each layer."""
    states: tuple[StateSpec, ...] = ()

    @classmethod
    def of(cls, specs: Sequence[LayerSpec]) -> "Layout":
        paged = [spec for spec in specs if isinstance(spec, CacheSpec)]
        size = _group_size(Counter(spec for spec in paged if spec.source is None).values())
        states: list[StateSpec] = []
        seen = Counter[CacheSpec]()
        places: list[tuple[int, int]] = []
        groups: dict[Hashable, tuple[int, CacheSpec]] = {}
        pools: dict[Hashable, tuple[int, CacheSpec]] = {}
        for spec in specs:
            if isinstance(spec, StateSpec):
                places.append((-1, len(states)))
                states.append(spec)
                continue
            if spec.source is not None:
                places.append(places[spec.source])
                continue
            turn, member = divmod(seen[spec], size)
            seen[spec] += 1
            group, _ = groups.setdefault((spec, turn), (len(groups), spec))
            pool, _ = pools.setdefault((spec.stores, member), (len(pools), spec))
            places.append((group, pool))
        group_specs, pool_specs = (tuple(spec for _, spec in found.values()) for found in (groups, pools))
        places = [(group, pool + len(pools) * (group < 0)) for group, pool in places]
        # Without attention, pages that hold nothing still name the prefixes.
        return cls(group_specs or (CacheSpec(KV(1, 1), Full()),), pool_specs, tuple(places), tuple(states))

    def max_pages(self, length: int, page_size: int, chunk: int) -> int:
        """The most that a sequence of this length ever holds, when it grows by `chunk` tokens a step."""
        spans = (spec.reach.span(length) - 1 + chunk for spec in self.groups)
        return sum(min(-(-length // page_size), -(-span // page_size) + 1) for span in spans)

    def longest(self, pages: int, page_size: int, chunk: int, limit: int) -> int:
        """The longest sequence, up to `limit`, that so many pages can serve."""
        return bisect_right(range(1, limit + 1), pages, key=lambda n: self.max_pages(n, page_size, chunk))


def _group_size(counts: Collection[int]) -> int:
    """One that divides every kind's count if that makes few tables, and else the count that pads least."""
    even = math.gcd(*counts)
    if sum(counts) <= _FEW_TABLES * even:
        return even
    return min(counts, key=lambda size: (sum(-count % size for count in counts), -size))


class PagePool:
    """Page ids from 1 to `count`. A page with a key stays findable after its release, until it is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.peak = 0
        self._users: dict[int, int] = {}
        self._spare: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.count - self.used

    def take(self) -> int:
        """A page that was used before if there is one, so that the rest of the pool stays untouched."""
        if self._spare:
            page = self._spare.pop()
        elif self._touched < self.count:
            page = self._touched = self._touched + 1
        else:
            page = next(iter(self._idle))
            del self._page_of[self._key_of.pop(page)]
        return self.share(page)

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1
        self.peak = max(self.peak, self.used)
        return page

    def release(self, page: int) -> None:
        if users := self._users.pop(page) - 1:
            self._users[page] = users
        elif page in self._key_of:
            self._idle[page] = None
        else:
            self._spare.append(page)

    def publish(self, page: int, key: Hashable) -> None:
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def forget(self, key: Hashable) -> None:
        """Make a page that nobody holds the first to be taken again."""
        if self._page_of.get(key) in self._idle:
            page = self._page_of.pop(key)
            del self._idle[page], self._key_of[page]
            self._spare.append(page)


@dataclass(slots=True)
class _Holding:
    """A sequence has the pages from `firsts[group]` to `end`. Those before `published` have keys."""

    firsts: list[int]
    end: int
    published: int


class PageTables:
    """One table per group and slot, over one pool. The last row stays empty, for padding.

    `lookahead` is for a draft model that shares the tables. It writes up to that many positions beyond a
    step, and what it writes at a position depends on the token after it. Requests that can pass
    `short_length` share no pages with those that cannot.
    """

    def __init__(
        self,
        layout: Layout,
        count: int,
        size: int,
        slots: int,
        max_length: int,
        caching: bool,
        lookahead: int = 0,
        short_length: int = 0,
    ) -> None:
        self.layout = layout
        self.size = size
        self.caching = caching
        self.pool = PagePool(count)
        self.tables = np.zeros((len(layout.groups), slots + 1, -(-max_length // size)), np.int32)
        self._max_length = max_length
        self._lookahead = lookahead
        self._short_length = short_length
        self._two_way = any(spec.two_way for spec in layout.groups)
        self._peek = min(lookahead, 1)
        self._held: dict[int, _Holding] = {}
        self._changed: list[tuple[int, int, int]] = []
        """A slot, and the columns from a first to an end."""

    def plan(self, work: Sequence[Work]) -> StepPlan:
        return StepPlan(work, self.take_changes() if work else None)

    def take_changes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The flat indices and the values of the entries that have been written since the last call."""
        if not self._changed:
            return None
        groups, slots, width = self.tables.shape
        runs = [
            np.arange(slot * width + first, slot * width + end) for slot, first, end in set(self._changed)
        ]
        self._changed = []
        indices = (np.arange(groups)[:, None] * slots * width + np.concatenate(runs)).ravel()
        return indices, self.tables.ravel()[indices]

    def max_pages(self, length: int, chunk: int) -> int:
        length = min(length + self._lookahead, self._max_length)
        return self.layout.max_pages(length, self.size, chunk + self._lookahead)

    def hashable_length(self, request: Request) -> int:
        """How many positions have contents that the request's tokens so far decide."""
        return len(request.tokens) - self._peek

    def hashes(self, request: Request, end: int) -> list[bytes]:
        """One for each full page before `end`, at least. They are chained, so each names a whole prefix."""
        hashes = request.hashes
        root = request.submission.cache_key + b"long" * (0 < self._short_length <= request.horizon)
        attachments = request.submission.attachments
        for page in range(len(hashes), end // self.size if self.caching else 0):
            first = page * self.size
            last = (page + 1) * self.size + self._peek
            tokens = array("i", request.tokens[first:last])
            seen = attachments.identity(first, last) if attachments else b""
            hashes.append(hashlib.sha256((hashes[-1] if hashes else root) + tokens.tobytes() + seen).digest())
        return hashes

    def image_across(self, request: Request, position: int) -> Piece | None:
        """The image that would be cut before this position, if its tokens see each other both ways."""
        attachments = request.submission.attachments if self._two_way else None
        return next(iter(attachments.within(position, position)), None) if attachments else None

    def cached_prefix(self, request: Request, limit: int) -> int:
        """The longest prefix, up to `limit` tokens, from which the request can go on."""
        return max(self.prefixes(request, limit), default=0) * self.size

    def prefixes(self, request: Request, limit: int) -> list[int]:
        """Each count of pages, within `limit` tokens, after which every group has all that it still sees."""
        runs = [0] * len(self.layout.groups)
        found = []
        for count, name in enumerate(self.hashes(request, limit)[: limit // self.size], 1):
            runs = [run + 1 if self.pool.find((group, name)) else 0 for group, run in enumerate(runs)]
            if all(
                count - run <= first for run, first in zip(runs, self._firsts(count * self.size), strict=True)
            ) and not self.image_across(request, count * self.size):
                found.append(count)
        return found

    def open(self, request: Request) -> int:
        """Take hold of the cached pages that lead to `request.computed`, and say how many they are."""
        end = request.computed // self.size
        firsts = self._firsts(request.computed)
        self._held[request.slot] = _Holding(firsts, end, end)
        request.capacity = request.next_page_event = 0
        for group, first in enumerate(firsts):
            found = (self.pool.find((group, name)) for name in request.hashes[first:end])
            self.tables[group, request.slot, first:end] = [self.pool.share(page) for page in found if page]
        self._changed.append((request.slot, min(firsts), end))
        return sum(end - first for first in firsts)

    def grow(self, request: Request, length: int) -> bool:
        """Make room for `length` tokens in every group, or change nothing and return False."""
        held = self._held[request.slot]
        end = -(-min(length + self._lookahead, self._max_length) // self.size)
        if end > held.end:
            if (end - held.end) * len(held.firsts) > self.pool.free:
                return False
            for table in self.tables:
                table[request.slot, held.end : end] = [self.pool.take() for _ in range(held.end, end)]
            self._changed.append((request.slot, held.end, end))
            held.end = end
        request.capacity = held.end * self.size - self._lookahead
        return True

    def advance(self, request: Request) -> None:
        """After a step: publish the pages that are now full, and release those that are out of reach."""
        held = self._held[request.slot]
        full = min(request.computed, self.hashable_length(request)) // self.size
        if self.caching and full > held.published:
            names = self.hashes(request, full * self.size)[held.published : full]
            for group, pages in enumerate(self.tables[:, request.slot, held.published : full].tolist()):
                for page, name in zip(pages, names, strict=True):
                    if page:  # With `lookahead`, a page can be out of reach before it has a name.
                        self.pool.publish(page, (group, name))
            held.published = full
        for group, first in enumerate(self._firsts(request.computed)):
            if first > held.firsts[group]:
                self._release(self.tables[group, request.slot, held.firsts[group] : first])
                self._changed.append((request.slot, held.firsts[group], first))
                held.firsts[group] = first
        request.next_page_event = (full + 1) * self.size
        if self._firsts(request.next_page_event) != held.firsts:
            ahead = range(request.computed, request.next_page_event)
            request.next_page_event = ahead.start + bisect_right(ahead, held.firsts, key=self._firsts)

    def close(self, request: Request) -> None:
        held = self._held.pop(request.slot)
        self._changed.append((request.slot, min(held.firsts), held.end))
        # Last pages first, so that eviction shortens a prefix from its end.
        self._release(self.tables[:, request.slot, min(held.firsts) : held.end].T[::-1])

    def _firsts(self, position: int) -> list[int]:
        return [spec.reach.first(position) // self.size for spec in self.layout.groups]

    def _release(self, entries: np.ndarray) -> None:
        for page in entries[entries > 0].tolist():
            self.pool.release(page)
        entries[...] = 0
