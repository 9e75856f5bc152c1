"""The engine's loop: schedule, run, commit."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tpu_models.engine.device.runner import Runner
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import PageTables
from tpu_models.engine.scheduling.scheduler import Scheduler, StepPlan, StepResult
from tpu_models.layers.decoder import CausalLM

_COUNTS = (
    "steps",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "preemptions",
    "verifications",
    "drafted_tokens",
    "accepted_tokens",
)


class Engine:
    """Any thread may add requests and step; they then share batches. There is a scheduler for each rank."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self._counts = runner, Counter[str]()
        self.schedulers = [self._new_scheduler() for _ in range(runner.ranks)]
        self._open: dict[Request, None] = {}
        self._lock = threading.RLock()
        self._dropped: list[Request] = []
        self._inside = self._interrupted = False
        self._uncommitted: tuple[list[StepPlan], Callable[[], StepResult]] | None = None

    def add(self, requests: Iterable[Request]) -> None:
        with self.exclusive():
            for request in requests:
                self._open[request] = None
                if self.runner.ranks > 1:
                    request.rank = min(
                        range(self.runner.ranks), key=lambda n: self.schedulers[n].cost(request)
                    )
                self.schedulers[request.rank].add(request)

    def drop(self, requests: Iterable[Request]) -> None:
        """Forget these requests and free their pages, whether or not they have finished."""
        with self._lock:
            self._dropped += requests
            # The garbage collector can close an abandoned stream in the middle of a step.
            if not self._inside:
                with self.exclusive():
                    pass

    def step(self) -> None:
        """Start a step. Unless they were urgent, requests meanwhile get the tokens of the step before."""
        with self.exclusive():
            plans = [scheduler.schedule() for scheduler in self.schedulers]
            computed = self.runner.forward(plans) if any(plan.work for plan in plans) else None
            self._commit()
            if computed is None:
                return
            wait, urgent = self.runner.sample(plans, computed)
            self._uncommitted = plans, wait
            for scheduler, plan in zip(self.schedulers, plans, strict=True):
                scheduler.advance(plan)
            self._counts["steps"] += 1
            if urgent:
                self._commit()

    def update(self, model: CausalLM) -> None:
        """Go on with these weights, in serving form, and with nothing that the old ones computed."""
        with self.exclusive():
            self.runner.take(model)
            self._restart()

    def warmup(self) -> None:
        with self.exclusive():
            self.runner.warmup([StepPlan([], scheduler.pages.tables) for scheduler in self.schedulers])

    def stats(self) -> dict[str, int]:
        pools = [scheduler.pages.pool for scheduler in self.schedulers]
        return {name: self._counts[name] for name in _COUNTS} | {
            "running": sum(len(scheduler.running) for scheduler in self.schedulers),
            "waiting": sum(len(scheduler.waiting) for scheduler in self.schedulers),
            "used_pages": sum(pool.used for pool in pools),
            "peak_used_pages": sum(pool.peak for pool in pools),
            "total_pages": sum(pool.count for pool in pools),
        }

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """An exception, such as Ctrl-C, can leave pages half updated. The next user then starts them anew."""
        with self._lock:
            try:
                self._inside = True
                if self._interrupted:
                    self._restart()
                self._interrupted = True
                yield
                while self._dropped:
                    self._open.pop(request := self._dropped.pop(), None)
                    self.schedulers[request.rank].remove(request)
                self._interrupted = False
            finally:
                self._inside = False

    def _commit(self) -> None:
        if self._uncommitted:
            (plans, wait), self._uncommitted = self._uncommitted, None
            result = wait()
            for scheduler, plan in zip(self.schedulers, plans, strict=True):
                scheduler.commit(plan, result)

    def _restart(self) -> None:
        """Empty the cache. Open requests keep their tokens and compute them again."""
        self._uncommitted = None
        self.runner.reset()
        self.schedulers = [self._new_scheduler() for _ in self.schedulers]
        for request in self._open:
            request.slot, request.drafts = -1, []
            if request.finish_reason is None:
                self.schedulers[request.rank].add(request)

    def _new_scheduler(self) -> Scheduler:
        settings, layout = self.runner.settings, self.runner.layout
        pages = PageTables(
            layout,
            settings.num_blocks * len(layout.groups),
            settings.block_size,
            settings.max_num_seqs,
            settings.max_model_len,
            settings.enable_prefix_caching,
            settings.lookahead,
        )
        return Scheduler(
            pages, settings.max_num_seqs, settings.max_num_batched_tokens, self._counts, settings.max_loras
        )
