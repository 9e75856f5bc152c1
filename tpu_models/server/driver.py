"""The one thread that steps the engine, and the event loop's way to it."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator

from tpu_models.engine.llm import LLM
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job, News
from tpu_models.server.lockstep import HEARTBEAT_SECONDS, Leader
from tpu_models.server.metrics import Metrics

_log = logging.getLogger("tpu_models")
_STOP_SECONDS = 30
"""A step that hangs must not keep the process alive."""
_DEAD = "The engine has failed. The server's log has the cause."


class Driver:
    """Public methods belong to the event loop. The thread wakes it at most once a step."""

    def __init__(self, llm: LLM, max_queue: int, leader: Leader | None) -> None:
        self.metrics = Metrics(llm.stats)
        self.failure: BaseException | None = None
        self._engine, self._leader = llm._engine, leader
        self._capacity = max_queue + llm._engine.runner.ranks * llm._engine.runner.settings.max_num_seqs
        self._open: set[Job] = set()
        self._places = 0
        self._closed: str | None = None
        self._changes = queue.SimpleQueue[tuple[Job, bool] | None]()
        """A job and whether it is wanted. None ends the thread."""

    def start(self, on_failure: Callable[[], None]) -> None:
        self._loop, self._on_failure = asyncio.get_running_loop(), on_failure
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        self._changes.put(None)
        await asyncio.to_thread(self._thread.join, _STOP_SECONDS)

    def check(self) -> None:
        if self._closed:
            raise ApiError(self._closed, 503)

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue while sequences are prepared. An empty queue takes any request."""
        self.check()
        if self._places and self._places + count > self._capacity:
            raise ApiError("The queue is full.", 429, code="queue_full", headers={"Retry-After": "1"})
        self._places += count
        try:
            yield
        finally:
            self._places -= count

    def submit(self, job: Job) -> Job:
        """The job lives no longer than the calling task."""
        self.check()
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._end(job, "abandoned"))
        self._open.add(job)
        self._places += len(job.requests)
        self._changes.put((job, True))
        return job

    def close(self, reason: str) -> None:
        """Fail the open requests and all later ones."""
        self._closed = self._closed or reason
        self._deliver({job: News([], True, ApiError(reason, 503)) for job in self._open})

    def _deliver(self, news: dict[Job, News]) -> None:
        for job, item in news.items():
            job.inbox.put_nowait(item)
            if item.is_last:
                self._end(job, "failed" if item.error else "finished")

    def _end(self, job: Job, outcome: str) -> None:
        if job in self._open:
            self._open.remove(job)
            self._places -= len(job.requests)
            self._changes.put((job, False))
            self.metrics.requests.labels(outcome).inc()

    def _run(self) -> None:
        jobs: dict[Job, None] = {}
        try:
            while (changes := self._take_changes(wait=not jobs)) is not None:
                steps = self._leader.tell(changes) if self._leader else 1
                for job, wanted in changes:
                    if wanted:
                        jobs[job] = None
                        self._engine.add(job.requests)
                    else:
                        jobs.pop(job, None)
                        self._engine.drop(job.requests)
                for _ in range(steps):
                    self._engine.step()
                    self._hand_out(jobs)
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

    def _hand_out(self, jobs: dict[Job, None]) -> None:
        news = {}
        for job in list(jobs):
            try:
                item = job.poll(self.metrics)
            except Exception as error:
                _log.exception("A request has failed.")
                item = News([], True, ApiError.of(error))
            if item is not None:
                news[job] = item
                if item.is_last:
                    del jobs[job]
        if news:
            self._loop.call_soon_threadsafe(self._deliver, news)
