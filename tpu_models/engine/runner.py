"""Runs plans on the device: the model's step, then logits for only the rows that need them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models import hosts
from tpu_models.engine.batches import Buckets, Placed, assemble, bucket, column
from tpu_models.engine.memory import allocate, cache_budget
from tpu_models.engine.pages import Layout
from tpu_models.engine.sampler import Sampler
from tpu_models.engine.scheduler import StepPlan, StepResult
from tpu_models.engine.settings import Settings
from tpu_models.engine.step import abstract_pools, programs, take_rows
from tpu_models.kernels.base import Backend
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import attention_ranks

T = TypeVar("T")


class Runner:
    """Takes one plan for each rank of data-parallel attention, which is usually one plan."""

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
        self.ranks = attention_ranks(mesh)
        page = abstract_pools(backend, self.layout, 1, settings, mesh)
        budget = cache_budget(jax.local_devices()[:1] if mesh is None else mesh.local_devices)
        self.settings = settings.fitted(model.config, self.layout, page, hosts.lead(budget, mesh))
        self.buckets = Buckets.of(self.settings, backend.name)
        self.weights, structure = jax.tree.flatten(model)
        self.programs = programs(structure, backend, self.layout, mesh)
        self.reset()

    def reset(self) -> None:
        """Start from new pools: an interrupted step may have taken the old ones with it."""
        settings, self.pools = self.settings, []
        self.sampler = Sampler(self.ranks, settings.max_num_seqs, self.vocab_size, self.mesh, self._spell)
        count = settings.num_blocks * len(self.layout.groups) + 1
        pools = abstract_pools(self.backend, self.layout, count, settings, self.mesh)
        self.pools = jax.tree.map(allocate, pools)

    def run(self, plans: Sequence[StepPlan]) -> StepResult:
        (hidden, placed), result = self.forward(plans), StepResult()
        self._score_prompts(hidden, placed, result)
        last_rows = [(row + work.end - work.start - 1, work.request) for row, work in placed if work.samples]
        for logits, requests in self.logits(hidden, last_rows):
            tokens = self.sampler.sample(logits, requests).tolist()
            result.tokens.update(zip(requests, tokens, strict=True))
            counts = [request.params.logprobs for request in requests]
            if any(count is not None for count in counts):
                reports = self.sampler.report(logits, tokens, counts)
                result.logprobs.update(zip(requests, reports, strict=True))
        return result

    def forward(self, plans: Sequence[StepPlan], at_least: int = 0) -> tuple[jax.Array, Placed]:
        """The final hidden state of each token."""
        size = bucket(self.buckets.tokens, max(at_least, *(plan.size for plan in plans)))
        batch, placed = assemble(plans, size, self.settings.max_num_seqs)
        hidden, self.pools = self.programs.forward(self.weights, self.pools, batch)
        return hidden, placed

    def logits(self, hidden: jax.Array, rows: Sequence[tuple[int, T]]) -> Iterator[tuple[jax.Array, list[T]]]:
        """A bucket at a time: the logits of these rows of `hidden`, with what the caller paired them with."""
        sizes = self.buckets.rows
        for first in range(0, len(rows), sizes[-1]):
            indices, items = zip(*rows[first : first + sizes[-1]], strict=True)
            padded = column(indices, bucket(sizes, len(indices)), np.int32, len(hidden))
            yield self.programs.head(self.weights, take_rows(hidden, padded)), list(items)

    def warmup(self, idle: Sequence[StepPlan]) -> None:
        """Compile every bucket, by steps of nothing but padding."""
        sizes = self.buckets.rows
        for size in self.buckets.tokens:
            hidden, _ = self.forward(idle, at_least=size)
            for rows in sizes[: sizes.index(bucket(sizes, min(len(hidden), sizes[-1]))) + 1]:
                picked = take_rows(hidden, np.full(rows, len(hidden), np.int32))
                if size == self.buckets.tokens[-1]:
                    self.sampler.warmup(self.programs.head(self.weights, picked))

    def _score_prompts(self, hidden: jax.Array, placed: Placed, result: StepResult) -> None:
        rows = [
            (row + position - start, (request, request.tokens[position + 1]))
            for row, (request, start, end) in placed
            if (wanted := request.unscored)
            for position in range(max(start, wanted.start), min(end, wanted.stop))
        ]
        for logits, targets in self.logits(hidden, rows):
            counts = [request.params.prompt_logprobs for request, _ in targets]
            reports = self.sampler.report(logits, [token for _, token in targets], counts)
            for (request, _), report in zip(targets, reports, strict=True):
                result.prompt_logprobs.setdefault(request, []).append(report)
