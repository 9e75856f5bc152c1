"""One HTTP request's sequences, shared by the engine's thread and the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.request import Request
from tpu_models.server.errors import ApiError
from tpu_models.server.metrics import Metrics

Deltas = list[tuple[int, CompletionOutput]]
"""Each with the index of its choice."""


class News(NamedTuple):
    deltas: Deltas
    is_last: bool
    error: Exception | None = None


class Job:
    """Output stays in the requests until the reader asks for it.

    So a whole answer is decoded once, and a slow reader gets fewer and longer deltas, with nothing queued.
    """

    def __init__(self, families: Sequence[list[Request]], *, streams: bool, arrived: float) -> None:
        self.families = families
        """For each prompt, its `n` requests."""
        self.requests = [request for family in families for request in family]
        self.inbox = asyncio.Queue[News]()
        self._streams, self._asked = streams, False
        self._arrived = self._grew = arrived
        self._generated = 0

    async def __aiter__(self) -> AsyncIterator[Deltas]:
        is_last = False
        while not is_last:
            self._asked = self._streams
            deltas, is_last, error = await self.inbox.get()
            if error is not None:
                raise error
            yield deltas

    async def whole(self) -> list[CompletionOutput]:
        return [output async for deltas in self for _, output in deltas]

    def poll(self, metrics: Metrics) -> News | None:
        """On the engine's thread, after each step."""
        generated, is_last = 0, True
        for request in self.requests:
            if (error := request.error) is not None:
                # A grammar that leads nowhere, or a `min_tokens` that rules out all that is left.
                is_clients = isinstance(error, ValueError) or request.generated < request.params.min_tokens
                return News([], True, ApiError(str(error), 400 if is_clients else 500))
            generated += request.generated
            is_last &= request.finish_reason is not None
        if generated > self._generated:
            now = time.perf_counter()
            (metrics.between if self._generated else metrics.first_token).observe(now - self._grew)
            self._generated, self._grew = generated, now
        if is_last:
            metrics.duration.observe(self._grew - self._arrived)
        elif not self._asked or any(family[0].unscored for family in self.families):
            return None  # An echo comes first, with the scores that only a family's first request has.
        deltas = [(n, delta) for n, request in enumerate(self.requests) if (delta := request.take_output())]
        if not deltas and not is_last:
            return None
        self._asked = False
        return News(deltas, is_last)
