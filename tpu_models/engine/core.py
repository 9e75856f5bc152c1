"""The engine's loop: schedule, run, commit."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tpu_models.engine.pages import PageTables
from tpu_models.engine.requests import Request
from tpu_models.engine.runner import Runner
from tpu_models.engine.scheduler import Scheduler

_COUNTS = (
    "steps",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "preemptions",
    "drafted_tokens",
    "accepted_tokens",
)


class Engine:
    """Any thread may add requests and step; they then share batches."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.scheduler = runner, new_scheduler(runner)
        self._open: dict[Request, None] = {}
        self._lock = threading.RLock()
        self._interrupted = False

    def add(self, requests: Iterable[Request]) -> None:
        with self.exclusive():
            for request in requests:
                self._open[request] = None
                self.scheduler.add(request)

    def drop(self, requests: Iterable[Request]) -> None:
        """Forget these requests and free their pages, whether or not they have finished."""
        with self.exclusive():
            for request in requests:
                self._open.pop(request, None)
                self.scheduler.remove(request)

    def step(self) -> None:
        with self.exclusive():
            plan = self.scheduler.schedule()
            if plan.work:
                self.scheduler.commit(plan, self.runner.run(plan))

    def warmup(self) -> None:
        with self.exclusive():
            self.runner.warmup(self.scheduler.pages.tables)

    def stats(self) -> dict[str, int]:
        scheduler, pool = self.scheduler, self.scheduler.pages.pool
        return {name: scheduler.counts[name] for name in _COUNTS} | {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "used_pages": pool.used,
            "peak_used_pages": pool.peak,
            "total_pages": pool.count,
        }

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """An exception, such as Ctrl-C, can leave pages half updated. The next user then starts them anew."""
        with self._lock:
            if self._interrupted:
                self.restart()
            self._interrupted = True
            yield
            self._interrupted = False

    def restart(self) -> None:
        """Empty the cache. Open requests keep their tokens and compute them again."""
        self.runner.reset()
        scheduler = new_scheduler(self.runner)
        scheduler.counts = self.scheduler.counts
        for request in self._open:
            if request.finish_reason is None:
                scheduler.add(request)
        self.scheduler = scheduler


def new_scheduler(runner: Runner) -> Scheduler:
    settings, layout = runner.settings, runner.layout
    pages = PageTables(
        layout,
        settings.num_blocks * len(layout.groups),
        settings.block_size,
        settings.max_num_seqs,
        settings.max_model_len,
        settings.enable_prefix_caching,
    )
    return Scheduler(pages, settings.max_num_seqs, settings.max_num_batched_tokens)
