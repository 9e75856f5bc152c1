"""Runs plans on the device: the model's step, then logits for only the rows that need them."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models import hosts
from tpu_models.engine.batches import Buckets, Placed, assemble, bucket, column
from tpu_models.engine.encoder import Encoder
from tpu_models.engine.memory import allocate, cache_budget
from tpu_models.engine.pages import Layout
from tpu_models.engine.sampler import Row, Sampler
from tpu_models.engine.scheduler import StepPlan, StepResult
from tpu_models.engine.settings import Settings
from tpu_models.engine.speculation.proposer import Proposer
from tpu_models.engine.step import abstract_pools, programs, take_rows, without_layers
from tpu_models.kernels.base import Backend, Pages
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import attention_ranks

if TYPE_CHECKING:
    from tpu_models.engine.speculation.speculator import Speculator

T = TypeVar("T")


class Computed(NamedTuple):
    hidden: jax.Array
    """The final state of each token."""
    tapped: jax.Array | None
    placed: Placed


class Runner:
    """Takes one plan for each rank of data-parallel attention, which is usually one plan."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        mesh: Mesh | None,
        settings: Settings,
        spell: Callable[[int], str | None],
        encoder: Encoder | None = None,
        speculator: "Speculator | None" = None,
    ) -> None:
        self.backend, self.mesh, self._spell = backend, mesh, spell
        self.encoder, self.speculator = encoder, speculator
        self.proposer = speculator.proposer if speculator else Proposer()
        self.layout = self.proposer.layout(Layout.of(model.cache_specs))
        self.ranks, self.vocab_size = attention_ranks(mesh), model.config.vocab_size
        budget = cache_budget(jax.local_devices()[:1] if mesh is None else mesh.local_devices)
        page = self._abstract_pools(1, settings)
        self.settings = settings.fitted(model.config, self.layout, page, hosts.lead(budget, mesh))
        self.buckets = Buckets.of(self.settings, backend.name)
        self.weights, self.structure = jax.tree.flatten(model)
        self._ends = without_layers(model)
        self.programs = programs(self.structure, backend, self.layout, mesh, self.proposer.taps)
        self.reset()

    def reset(self) -> None:
        """Start from new pools: an interrupted step may have taken the old ones with it."""
        settings, self.pools = self.settings, []
        self.sampler = Sampler(settings, self.ranks, self.vocab_size, self.mesh, self._spell)
        count = settings.num_blocks * len(self.layout.groups) + 1
        self.pools, draft_pools = jax.tree.map(allocate, self._abstract_pools(count, settings))
        self.proposer.start(draft_pools, settings, self.buckets)
        if self.encoder:
            self.encoder.forget()

    def run(self, plans: Sequence[StepPlan]) -> StepResult:
        start, result = time.perf_counter(), StepResult()
        hidden, tapped, placed = self.forward(plans)
        self._score_prompts(hidden, placed, result)
        self._sample(hidden, placed, result)
        if self.speculator:
            result.drafts = self.speculator.draft(plans, tapped, result, time.perf_counter() - start)
        return result

    def forward(self, plans: Sequence[StepPlan], at_least: int = 0, *, attached: bool = False) -> Computed:
        size = bucket(self.buckets.tokens, max(at_least, *(plan.size for plan in plans)))
        batch, placed = assemble(plans, size, self.settings.max_num_seqs)
        if self.encoder:
            batch = self.encoder.blank(batch) if attached else self.encoder.fill(self.weights, batch, placed)
        (hidden, tapped), self.pools = self.programs.forward(self.weights, self.pools, batch)
        return Computed(hidden, tapped, placed)

    def logits(self, hidden: jax.Array, rows: Sequence[tuple[int, T]]) -> Iterator[tuple[jax.Array, list[T]]]:
        """A bucket at a time: the logits of these rows of `hidden`, with what the caller paired them with."""
        sizes = self.buckets.rows
        for first in range(0, len(rows), sizes[-1]):
            indices, items = zip(*rows[first : first + sizes[-1]], strict=True)
            padded = column(indices, bucket(sizes, len(indices)), np.int32, len(hidden))
            yield self.programs.head(self._ends, take_rows(hidden, padded)), list(items)

    def warmup(self, idle: Sequence[StepPlan]) -> None:
        """Compile every bucket, by steps of nothing but padding."""
        sizes = self.buckets.rows
        if self.encoder:
            self.encoder.warmup(self.weights, self.settings.max_model_len)
        for size in self.buckets.tokens:
            if self.encoder:
                self.forward(idle, at_least=size, attached=True)
            hidden, tapped, _ = self.forward(idle, at_least=size)
            self.proposer.warmup(idle, tapped)
            for rows in sizes[: sizes.index(bucket(sizes, min(len(hidden), sizes[-1]))) + 1]:
                picked = take_rows(hidden, np.full(rows, len(hidden), np.int32))
                if size == self.buckets.tokens[-1]:
                    self.sampler.warmup(self.programs.head(self._ends, picked))

    def _abstract_pools(self, count: int, settings: Settings) -> tuple[list[Pages], list[Pages]]:
        own = abstract_pools(self.backend, self.layout, count, settings, self.mesh)
        return own, self.proposer.abstract_pools(count, settings)

    def _sample(self, hidden: jax.Array, placed: Placed, result: StepResult) -> None:
        """After a request's last token, and after each of its drafts for as long as they prove right."""
        wanted = [
            (row + known - 1 - start + depth, Row(request, depth))
            for row, (request, start, end) in placed
            for known in [len(request.tokens)]
            for depth in range(end - known + 1)
        ]
        for logits, rows in self.logits(hidden, wanted):
            tokens, counts = self.sampler.sample(logits, rows), [row.request.params.logprobs for row in rows]
            reported = any(count is not None for count in counts)
            reports = self.sampler.report(logits, tokens, counts) if reported else []
            for index, (request, depth) in enumerate(rows):
                accepted = result.tokens.setdefault(request, [])
                if accepted == request.drafts[:depth]:
                    accepted.append(tokens[index])
                    if counts[index] is not None:
                        result.logprobs.setdefault(request, []).append(reports[index])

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
