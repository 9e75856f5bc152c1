"""Which replica gets a request: the one that stores its response, has seen its prefix, or is least busy."""

import itertools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jiter
from cachetools import LRUCache

TAG_LENGTH = 8
_READ_BYTES = 256 * 2**10
"""Of a body. What follows does not count towards its prefix."""
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")
_CACHED_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_SHORTEST = 32
_LONG = 1024
"""A shared prefix of this many characters is worth following, however long the rest is."""
_SLACK = 2
"""Loads that differ by this many requests count as equal."""
_REMEMBERED = 2**17
_turns = itertools.count()
_STORED_ID = rb"([0-9a-f]{%d})[0-9a-f]{%d}" % (TAG_LENGTH, 32 - TAG_LENGTH)
_IN_PATH = re.compile(rb"/v1/responses/resp_" + _STORED_ID)
_IN_BODY = [
    re.compile(rb'"previous_response_id"\s*:\s*"resp_' + _STORED_ID),
    re.compile(rb'"id"\s*:\s*"[a-z]{2,3}_' + _STORED_ID + rb'_\d+"'),
]


class Hint(NamedTuple):
    owner: str | None
    """The tag of the replica that made a response which the request names."""
    prefixes: list[tuple[int, int]]
    """The lengths and hashes of ever longer beginnings of the prompt."""
    length: int


@dataclass(eq=False)
class Target:
    tag: str
    """The ids of its responses begin with this."""
    capacity: int
    """How many sequences it runs at once."""
    load: int = 0
    last_turn: int = -1
    seen: LRUCache[int, None] = field(default_factory=lambda: LRUCache(_REMEMBERED))
    """The hashes of the prefixes that it was sent."""


T = TypeVar("T", bound=Target)


def hint_of(path: str, body: bytes) -> Hint:
    found = _IN_PATH.match(path.encode())
    if path == "/v1/responses":
        found = next(filter(None, (pattern.search(body) for pattern in _IN_BODY)), None)
    text = _prompt(body) if path in _CACHED_ROUTES else ""
    prefixes = []
    start, stop, digest = 0, _SHORTEST, 0
    while stop <= len(text):
        digest = hash((digest, text[start:stop]))
        prefixes.append((stop, digest))
        start, stop = stop, stop + max(_SHORTEST, stop // 4)
    return Hint(found[1].decode() if found else None, prefixes, len(text))


def _prompt(body: bytes) -> str:
    """Text that begins alike where the tokens do. The front has no tokenizer."""
    try:
        given = jiter.from_json(body[:_READ_BYTES], partial_mode="trailing-strings")
    except ValueError:  # The replica explains it.
        return ""
    return "".join(str(given.get(name) or "") for name in _PROMPT_FIELDS) if isinstance(given, dict) else ""


def choose(hint: Hint, targets: Sequence[T], policy: str) -> T:
    """Among at least one. The choice remembers the request's prefixes."""
    chosen = next((target for target in targets if target.tag == hint.owner), None)
    if chosen is None and policy == "random":
        return random.choice(targets)
    if chosen is None:
        least = min(target.load for target in targets)
        # Waiting in a long queue costs more than computing the prefix again.
        free = [target for target in targets if target.load < max(target.capacity, 2 * least + 1)]
        # New prefixes go round in turn, so that the caches fill evenly though one replica is a bit slower.
        chosen = min(free, key=lambda x: (-_shared(hint, x), x.load > least + _SLACK, x.last_turn))
        if not _shared(hint, chosen):
            chosen.last_turn = next(_turns)
    for _, digest in reversed(hint.prefixes):
        chosen.seen[digest] = None
    return chosen


def _shared(hint: Hint, target: Target) -> int:
    """Zero for a few common words, or every request would follow the first."""
    length = next((length for length, digest in reversed(hint.prefixes) if digest in target.seen), 0)
    return length if length >= min(_LONG, hint.length / 3) else 0
