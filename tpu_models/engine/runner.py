"""Runs a plan on the device: the model's step, then logits for only the rows that need them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.memory import allocate, cache_budget
from tpu_models.engine.pages import Layout
from tpu_models.engine.params import SamplingParams
from tpu_models.engine.requests import Request
from tpu_models.engine.sampler import Sampler, column
from tpu_models.engine.scheduler import StepPlan, StepResult
from tpu_models.engine.settings import Settings, buckets
from tpu_models.engine.step import Batch, abstract_pools, programs, take_rows
from tpu_models.kernels.base import Backend
from tpu_models.layers.decoder import CausalLM

T = TypeVar("T")


class Runner:
    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        mesh: Mesh | None,
        settings: Settings,
        spell: Callable[[int], str | None],
    ) -> None:
        self.backend, self.mesh, self._spell = backend, mesh, spell
        self.layout, self.vocab_size = Layout.of(model.cache_specs), model.config.vocab_size
        page = abstract_pools(backend, self.layout, 1, settings, mesh)
        budget = cache_budget(jax.local_devices()[0] if mesh is None else mesh.local_devices[0])
        self.settings = settings = settings.fitted(model.config, self.layout, page, budget)
        self.weights, structure = jax.tree.flatten(model)
        self.programs = programs(structure, backend, self.layout, mesh)
        tokens = settings.max_num_batched_tokens
        rows = min(tokens, max(64, settings.max_num_seqs))
        if backend.name == "cpu":
            # These kernels skip padding, so buckets can be far apart.
            self.token_buckets, self.row_buckets = (1, *buckets(min(16, tokens), tokens)), buckets(1, rows)
        else:
            # XLA would widen every weight to float32 for a single row.
            self.token_buckets, self.row_buckets = (
                buckets(4, tokens, powers_of_two_from=256),
                buckets(4, rows),
            )
        self.reset()

    def reset(self) -> None:
        """Start from new pools: an interrupted step may have taken the old ones with it."""
        settings, self.pools = self.settings, []
        count = settings.num_blocks * len(self.layout.groups) + 1
        self.pools = jax.tree.map(
            allocate, abstract_pools(self.backend, self.layout, count, settings, self.mesh)
        )
        self.sampler = Sampler(settings.max_num_seqs, self.vocab_size, self.mesh, self._spell)

    def run(self, plan: StepPlan) -> StepResult:
        hidden, result = self.forward(plan), StepResult()
        sampled, scored = [], []
        row = 0
        for work in plan.work:
            request, start, end = work
            if unscored := request.unscored:
                positions = range(max(start, unscored.start), min(end, unscored.stop))
                scored += [(row + p - start, (request, request.tokens[p + 1])) for p in positions]
            row += end - start
            if work.samples:
                sampled.append((row - 1, request))
        for logits, targets in self.logits(hidden, scored):
            counts = [request.params.prompt_logprobs for request, _ in targets]
            reports = self.sampler.report(logits, [token for _, token in targets], counts)
            for (request, _), report in zip(targets, reports, strict=True):
                result.prompt_logprobs.setdefault(request, []).append(report)
        for logits, requests in self.logits(hidden, sampled):
            tokens = self.sampler.sample(logits, requests).tolist()
            result.tokens.update(zip(requests, tokens, strict=True))
            counts = [request.params.logprobs for request in requests]
            if any(count is not None for count in counts):
                result.logprobs.update(
                    zip(requests, self.sampler.report(logits, tokens, counts), strict=True)
                )
        return result

    def forward(self, plan: StepPlan, at_least: int = 0) -> jax.Array:
        """The final hidden state of each of the plan's tokens, in order, and then padding."""
        work = plan.work
        starts = [0, *accumulate(end - start for _, start, end in work)]
        size = _bucket(self.token_buckets, max(starts[-1], at_least))
        sequences = min(size, self.settings.max_num_seqs)
        batch = Batch(
            column(
                [*chain.from_iterable(request.tokens[start:end] for request, start, end in work)],
                size,
                np.int32,
            ),
            column([*chain.from_iterable(range(start, end) for _, start, end in work)], size, np.int32),
            np.arange(size) < starts[-1],
            column(starts, sequences + 1, np.int32, starts[-1]),
            column([end for _, _, end in work], sequences, np.int32),
            list(
                plan.tables.take(
                    column([request.slot for request, _, _ in work], sequences, np.intp, -1), axis=1
                )
            ),
        )
        hidden, self.pools = self.programs.forward(self.weights, self.pools, batch)
        return hidden

    def logits(self, hidden: jax.Array, rows: Sequence[tuple[int, T]]) -> Iterator[tuple[jax.Array, list[T]]]:
        """A bucket at a time: the logits of these rows of `hidden`, with what the caller paired them with."""
        for first in range(0, len(rows), self.row_buckets[-1]):
            indices, items = zip(*rows[first : first + self.row_buckets[-1]], strict=True)
            padded = column(indices, _bucket(self.row_buckets, len(indices)), np.int32, len(hidden))
            yield self.programs.head(self.weights, take_rows(hidden, padded)), list(items)

    def warmup(self, tables: np.ndarray) -> None:
        """Compile every bucket, by steps of nothing but padding."""
        requests = [
            Request([0], SamplingParams(temperature=temperature, presence_penalty=1), max_length=2)
            for temperature in (0, 1)
        ]
        for size in self.token_buckets:
            hidden = self.forward(StepPlan([], tables), at_least=size)
            for rows in self.row_buckets[: bisect_left(self.row_buckets, size) + 1]:
                picked = take_rows(hidden, np.full(rows, size, np.int32))
                if size == self.token_buckets[-1]:
                    logits = self.programs.head(self.weights, picked)
                    self.sampler.report(logits, [0], [0])
                    for request in requests:
                        request.slot = 0
                        self.sampler.sample(logits, [request])


def _bucket(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect_left(sizes, needed)]
