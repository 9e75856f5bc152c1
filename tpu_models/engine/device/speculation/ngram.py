"""Guesses that a text goes on as it did the last time that it had the same few tokens."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from tpu_models.engine.device.batches import Computed
from tpu_models.engine.device.speculation.proposer import Proposer, Tokens
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.plans import StepPlan


class NgramProposer(Proposer):
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()
        """A character for each token, so that the search runs in C."""

    def propose(self, plans: Sequence[StepPlan], step: Computed, sampled: Tokens, count: int) -> Tokens:
        return {request: self._guess(request, fresh, count) for request, fresh in sampled.items() if count}

    def _guess(self, request: Request, fresh: list[int], count: int) -> list[int]:
        text = self._texts.get(request, "")
        text += "".join(chr(token % sys.maxunicode) for token in request.tokens[len(text) :] + fresh)
        self._texts[request] = text
        for size in self._sizes:
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                # A match near the end is a loop, which goes round again.
                return [
                    ord(token) for token in islice(cycle(text[start + size : start + size + count]), count)
                ]
        return []
