"""The engine: submissions in, deltas out."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tpu_models.engine.device import weights
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.runner import Runner
from tpu_models.engine.requests.completion import Completion
from tpu_models.engine.requests.handle import Delta, Handle
from tpu_models.engine.requests.request import Request
from tpu_models.engine.requests.submission import Submission
from tpu_models.engine.scheduling.pages import PageTables
from tpu_models.engine.scheduling.plans import StepPlan, StepResult
from tpu_models.engine.scheduling.scheduler import Scheduler
from tpu_models.engine.scheduling.states import StateTables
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
    """Any thread may add submissions and run; they then share batches.

    There is a scheduler for each rank of data-parallel attention. `open_completions` is the frontend's.
    """

    def __init__(
        self, runner: Runner, open_completions: Callable[[Submission], Sequence[Completion]]
    ) -> None:
        self.settings = runner.settings
        self.mesh = runner.mesh
        self.backend = runner.backend
        self.max_running = runner.ranks * runner.settings.max_num_seqs
        self._runner = runner
        self._open_completions = open_completions
        self._counts = Counter[str]()
        self._schedulers = [self._new_scheduler() for _ in range(runner.ranks)]
        self._requests: dict[Handle, list[Request]] = {}
        self._uncommitted: tuple[list[StepPlan], Callable[[], StepResult]] | None = None
        self._lock = threading.RLock()
        self._dropped: list[Handle] = []
        self._locked = False
        self._interrupted = False

    @property
    def model(self) -> CausalLM:
        """In its serving form, so its weights may be packed."""
        return self._runner.model

    def add(self, *submissions: Submission, stream: bool = False) -> Handle:
        """Queue submissions. Call `drop` when done with the handle, whether or not it has finished."""
        handle = Handle(submissions, [self._open_completions(each) for each in submissions], stream)
        requests = [
            Request(handle, prompt, index)
            for prompt, submission in enumerate(submissions)
            for index in range(len(submission.seeds))
        ]
        with self._exclusive():
            self._requests[handle] = requests
            for request in requests:
                if len(self._schedulers) > 1:
                    costs = [scheduler.cost(request) for scheduler in self._schedulers]
                    request.rank = costs.index(min(costs))
                self._schedulers[request.rank].add(request)
        return handle

    def run(self, handles: Collection[Handle]) -> Iterator[list[Delta]]:
        """Step until these handles are done, and yield their deltas after each step.

        The caller may change `handles` between steps, and may stop early and call again.
        """
        while not all(handle.done for handle in handles):
            deltas: list[Delta] = []  # This frees the last step's, before a collection has to walk them.
            with self._exclusive():
                if any(handle.unfinished for handle in handles):
                    self._step()
                for handle in handles:
                    handle.take_deltas(deltas)
            yield deltas

    def drop(self, handles: Iterable[Handle]) -> None:
        """Forget these handles and free their pages."""
        with self._lock:
            self._dropped += handles
            # The garbage collector can close an abandoned stream in the middle of a step.
            if not self._locked:
                with self._exclusive():
                    pass

    def complete(
        self, submissions: Sequence[Submission], *, stream: bool = False
    ) -> Generator[Delta, None, None]:
        """Add, run and drop. The first failure is raised."""
        handle = self.add(*submissions, stream=stream)
        try:
            for deltas in self.run([handle]):
                for delta in deltas:
                    if delta.error is not None:
                        raise delta.error
                    yield delta
        finally:
            self.drop([handle])

    def update_weights(self, model: CausalLM) -> None:
        """Go on with a snapshot of this model, and with nothing that the old weights computed."""
        weights.check_successor(self.model, model)
        snapshot = weights.snapshot(model, self.backend, self.mesh)
        with self._exclusive():
            self._runner.set_model(snapshot)
            self._restart()

    def add_input(self, step_input: StepInput) -> None:
        with self._exclusive():
            self._runner.add_input(step_input)

    def set_taps(self, taps: tuple[int, ...]) -> None:
        """Choose the layers whose inputs a `states` readout gives."""
        with self._exclusive():
            self._runner.set_taps(taps)

    def warmup(self) -> None:
        with self._exclusive():
            self._runner.warmup()

    def stats(self) -> dict[str, int]:
        pools = [scheduler.pages.pool for scheduler in self._schedulers]
        return {name: self._counts[name] for name in _COUNTS} | {
            "running": sum(len(scheduler.running) for scheduler in self._schedulers),
            "waiting": sum(len(scheduler.waiting) for scheduler in self._schedulers),
            "used_pages": sum(pool.used for pool in pools),
            "peak_used_pages": sum(pool.peak for pool in pools),
            "total_pages": sum(pool.count for pool in pools),
        }

    def _step(self) -> None:
        """Start a step, and commit the previous one while it runs."""
        plans = [scheduler.schedule() for scheduler in self._schedulers]
        computed = self._runner.forward(plans) if any(plan.work for plan in plans) else None
        self._commit()
        if computed is None:
            return
        if self.settings.max_drafts:
            revealed = self._runner.reveal_drafts()
            for scheduler, plan in zip(self._schedulers, plans, strict=True):
                scheduler.settle_drafts(plan, revealed)
        wait, commit_now = self._runner.sample(plans, computed)
        self._uncommitted = plans, wait
        for scheduler, plan in zip(self._schedulers, plans, strict=True):
            scheduler.advance(plan)
        self._counts["steps"] += 1
        if commit_now:
            self._commit()

    def _commit(self) -> None:
        if self._uncommitted:
            plans, wait = self._uncommitted
            self._uncommitted = None
            result = wait()
            for scheduler, plan in zip(self._schedulers, plans, strict=True):
                scheduler.commit(plan, result)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """An exception, such as Ctrl-C, can leave pages half updated. The next user then starts them anew."""
        with self._lock:
            try:
                self._locked = True
                if self._interrupted:
                    self._restart()
                self._interrupted = True
                yield
                while self._dropped:
                    for request in self._requests.pop(self._dropped.pop(), ()):
                        self._schedulers[request.rank].remove(request)
                self._interrupted = False
            finally:
                self._locked = False

    def _restart(self) -> None:
        """Empty the cache. Open requests keep their tokens and compute them again."""
        self._uncommitted = None
        self._runner.reset()
        self._schedulers = [self._new_scheduler() for _ in self._schedulers]
        for requests in self._requests.values():
            for request in requests:
                if request.completion.finish_reason is None:
                    self._schedulers[request.rank].add(request)

    def _new_scheduler(self) -> Scheduler:
        settings = self.settings
        layout = self._runner.layout
        tables: Callable[..., PageTables] = PageTables
        if layout.states:
            tables = partial(StateTables, states=settings.num_states)
        pages = tables(
            layout,
            settings.num_blocks * len(layout.groups),
            settings.block_size,
            settings.max_num_seqs,
            settings.max_model_len,
            settings.enable_prefix_caching,
            settings.lookahead,
            settings.short_length,
        )
        return Scheduler(
            pages,
            self._counts,
            max_sequences=settings.max_num_seqs,
            max_tokens=settings.max_num_batched_tokens,
            max_adapters=settings.max_loras,
            shared_prompt_tokens=self.backend.policy.shared_prompt_tokens,
            max_chunk=self.backend.policy.max_chunk,
        )
