"""One HTTP request's submissions, shared by the engine's thread and the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from tpu_models.engine.requests.handle import Delta, Handle
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.errors import ApiError
from tpu_models.server.metrics import Metrics
from weight_mapping.errors import Error

_log = logging.getLogger("tpu_models")


class Update(NamedTuple):
    deltas: list[Delta]
    is_last: bool
    error: Exception | None = None


class Job:
    """Output stays in the engine until the reader asks for it.

    So a whole answer is decoded once, and a slow reader gets fewer and longer deltas, with nothing queued.
    """

    handle: Handle
    """Set on the engine's thread, before the first update."""

    def __init__(self, submissions: Sequence[Submission], *, streams: bool, arrived: float) -> None:
        self.submissions = submissions
        self.streams = streams
        self.sequences = sum(len(submission.seeds) for submission in submissions)
        self.inbox = asyncio.Queue[Update]()
        self._arrived = self._last_token_time = arrived
        self._generated = 0
        self._ended = False

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while True:
            deltas, is_last, error = await self.inbox.get()
            if error is not None:
                raise error
            yield deltas
            if is_last:
                return
            self.handle.paused = False

    async def whole(self) -> list[Delta]:
        """One for each completion, in order."""
        deltas = [delta async for some in self for delta in some]
        return sorted(deltas, key=lambda delta: (delta.prompt, delta.output.index))

    def after_step(self, deltas: list[Delta], metrics: Metrics) -> Update | None:
        """What to tell the reader. This runs on the engine's thread."""
        handle = self.handle
        if handle.generated > self._generated:
            now = time.perf_counter()
            (metrics.between if self._generated else metrics.first_token).observe(now - self._last_token_time)
            self._generated = handle.generated
            self._last_token_time = now
        if not deltas or self._ended:
            return None
        for delta in deltas:
            if delta.error is not None:
                self._ended = True
                return Update([], True, self._told(delta, delta.error))
        if handle.done:
            metrics.duration.observe(time.perf_counter() - self._arrived)
        handle.paused = self.streams
        return Update(deltas, handle.done)

    def _told(self, delta: Delta, error: Exception) -> ApiError:
        if not isinstance(error, Error):
            _log.error("A request has failed.", exc_info=error)
            return ApiError.of(error)
        # A grammar that leads nowhere, or a `min_tokens` that rules out all that is left.
        generated = len(self.handle.completions[delta.prompt][delta.output.index].token_ids)
        too_short = generated < self.submissions[delta.prompt].params.min_tokens
        return ApiError(str(error), 400 if isinstance(error, ValueError) or too_short else 500)
