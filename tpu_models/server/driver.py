"""The one thread that steps the engine, and the event loop's way to it."""

import asyncio
import contextlib
import gc
import logging
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from tpu_models.engine.engine import Engine
from tpu_models.engine.requests.handle import Delta, Handle
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job, Update
from tpu_models.server.lockstep import HEARTBEAT_SECONDS, Leader
from tpu_models.server.metrics import Metrics
from tpu_models.server.options import Options

_log = logging.getLogger("tpu_models")
_STOP_SECONDS = 30
"""A step that hangs must not keep the process alive."""
_DEAD = "The engine has failed. The server's log has the cause."


def favor_steps() -> None:
    """Set up the interpreter of a process that drives an engine. Call this once all is loaded."""
    gc.freeze()  # A full collection would walk all that is loaded, and stall every stream meanwhile.
    # A step gives up the GIL dozens of times, and each time waits this long for a thread that writes a reply.
    sys.setswitchinterval(0.0005)


class Driver:
    """Public methods belong to the event loop. The thread wakes it at most once a step."""

    def __init__(self, engine: Engine, options: Options, leader: Leader | None) -> None:
        self.metrics = Metrics(engine.stats)
        self.failure: BaseException | None = None
        self._engine = engine
        self._leader = leader
        self._capacity = options.max_queue + engine.max_running
        self._step_timeout = options.step_timeout
        self._busy_since: float | None = None
        self._open: set[Job] = set()
        self._queued = 0
        self._closed: str | None = None
        self._changes = queue.SimpleQueue[tuple[Job, bool] | None]()
        """A job and whether it is added or dropped. None ends the thread."""

    def start(self, on_failure: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_failure = on_failure
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        self._changes.put(None)
        await asyncio.to_thread(self._thread.join, _STOP_SECONDS)

    def check(self) -> None:
        if self._closed:
            raise ApiError(self._closed, 503)

    def check_health(self) -> None:
        """A slow step may yet end, so requests are still taken meanwhile."""
        self.check()
        if (since := self._busy_since) is not None and time.monotonic() - since > self._step_timeout:
            raise ApiError(f"A step has been running for more than {self._step_timeout:g} seconds.", 503)

    @contextlib.contextmanager
    def reserve(self, count: int) -> Iterator[None]:
        """Hold places in the queue while sequences are prepared. An empty queue takes any request."""
        self.check()
        if self._queued and self._queued + count > self._capacity:
            raise ApiError("The queue is full.", 429, code="queue_full", headers={"Retry-After": "1"})
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    def submit(self, job: Job) -> Job:
        """The job lives no longer than the calling task."""
        self.check()
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._end(job, "abandoned"))
        self._open.add(job)
        self._queued += job.sequences
        self._changes.put((job, True))
        return job

    def close(self, reason: str) -> None:
        """Fail the open requests and all later ones."""
        self._closed = self._closed or reason
        self._deliver({job: Update([], True, ApiError(reason, 503)) for job in self._open})

    def _deliver(self, updates: dict[Job, Update]) -> None:
        for job, update in updates.items():
            job.inbox.put_nowait(update)
            if update.is_last:
                self._end(job, "failed" if update.error else "finished")

    def _end(self, job: Job, outcome: str) -> None:
        if job in self._open:
            self._open.remove(job)
            self._queued -= job.sequences
            self._changes.put((job, False))
            self.metrics.requests.labels(outcome).inc()

    def _run(self) -> None:
        jobs: dict[Handle, Job] = {}
        try:
            while (changes := self._take_changes(wait=all(handle.done for handle in jobs))) is not None:
                self._busy_since = time.monotonic()
                steps = self._leader.announce(changes) if self._leader else 1
                for job, added in changes:
                    if added:
                        job.handle = self._engine.add(*job.submissions, stream=job.streams)
                        jobs[job.handle] = job
                    else:
                        del jobs[job.handle]
                        self._engine.drop([job.handle])
                for deltas in islice(self._engine.run(jobs), steps):
                    self._hand_out(jobs, deltas)
                    self._busy_since = time.monotonic()
                self._busy_since = None
            if self._leader:
                self._leader.dismiss()
        except BaseException as error:
            _log.exception("The engine has failed.")
            self.failure = error
            self._loop.call_soon_threadsafe(self.close, _DEAD)
            self._loop.call_soon_threadsafe(self._on_failure)

    def _take_changes(self, wait: bool) -> list[tuple[Job, bool]] | None:
        changes: list[tuple[Job, bool]] = []
        with contextlib.suppress(queue.Empty):
            while change := self._changes.get(wait and not changes, HEARTBEAT_SECONDS):
                changes.append(change)
            return None
        return changes

    def _hand_out(self, jobs: dict[Handle, Job], deltas: list[Delta]) -> None:
        by_handle = defaultdict(list)
        for delta in deltas:
            by_handle[delta.handle].append(delta)
        updates = {
            job: update
            for handle, job in jobs.items()
            if (update := job.after_step(by_handle.get(handle, []), self.metrics))
        }
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)
