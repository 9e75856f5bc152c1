"""Runs plans on the device: the model's step, then logits for only the rows that need them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.distributed import hosts
from tpu_models.engine.device.batches import Buckets, Computed, Placed, assemble, bucket, column
from tpu_models.engine.device.encoder import Encoder
from tpu_models.engine.device.lora import Slots
from tpu_models.engine.device.memory import allocate, cache_budget
from tpu_models.engine.device.pending_tokens import Latest
from tpu_models.engine.device.programs import Batch, abstract_pools, programs, take_rows, without_layers
from tpu_models.engine.device.sampler import Row, Sampler
from tpu_models.engine.device.speculation.proposer import Proposer
from tpu_models.engine.requests.outputs import Logprobs
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.scheduler import StepPlan, StepResult
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend, Pages
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import attention_ranks
from weight_mapping.errors import Error

if TYPE_CHECKING:
    from tpu_models.engine.device.speculation.speculator import Speculator

T = TypeVar("T")
_DONATED = (
    "Arrays that the engine shares with your model are gone, as after a training step that donates them. "
    "Call `llm.update_weights(model)` first."
)


class Sampled(NamedTuple):
    wait: Callable[[], StepResult]
    urgent: bool
    """Whether to wait for it before the next step is planned."""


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
        slots: Slots | None = None,
    ) -> None:
        self.backend, self.mesh, self._spell = backend, mesh, spell
        self.encoder, self.speculator, self.slots = encoder, speculator, slots
        self.proposer = speculator.proposer if speculator else Proposer()
        self.layout = self.proposer.layout(Layout.of(model.cache_specs))
        self.ranks, self.vocab_size = attention_ranks(mesh), model.config.vocab_size
        if slots:
            slots.reset()  # Before the cache takes what memory is left.
        budget = cache_budget(jax.local_devices()[:1] if mesh is None else mesh.local_devices)
        page = self._abstract_pools(1, settings)
        self.settings = settings.fitted(model.config, self.layout, page, hosts.lead(budget, mesh))
        self.buckets = Buckets.of(self.settings, backend)
        self.most_overlapped = 8 if backend.platform == "cpu" and backend.packs else math.inf
        """Sequences. With more, CPU kernels need every core, and lose more to the host than it saves."""
        self._taps = self.proposer.taps
        self._watcher: Callable[[Computed], None] | None = None
        self.take(model)
        self.reset()

    def take(self, model: CausalLM) -> None:
        """Run this model, which is in serving form. Its programs are compiled already if its shapes are."""
        self.weights, self.structure = jax.tree.flatten(model)
        self._ends = without_layers(model)
        self.programs = programs(self.structure, self.backend, self.layout, self.mesh, self._taps)
        self.proposer.follow(model)
        if self.encoder:
            self.encoder.follow(model)

    @property
    def model(self) -> CausalLM:
        return jax.tree.unflatten(self.structure, self.weights)

    def watch(self, taps: tuple[int, ...], watcher: Callable[[Computed], None]) -> None:
        """Show `watcher` every step's states, with the inputs of the layers in `taps`."""
        self._taps, self._watcher = taps, watcher
        self.take(self.model)

    def reset(self) -> None:
        """Start from new pools: an interrupted step may have taken the old ones with it."""
        settings, self.pools = self.settings, []
        self._latest = Latest(settings, self.ranks, self.mesh)
        self.sampler = Sampler(settings, self._latest, self.vocab_size, self.mesh, self._spell)
        count = settings.num_blocks * len(self.layout.groups) + 1
        self.pools, draft_pools = jax.tree.map(allocate, self._abstract_pools(count, settings))
        self.proposer.start(draft_pools, settings, self.buckets, self._latest)
        if self.encoder:
            self.encoder.forget()
        if self.slots:
            self.slots.reset()

    def forward(self, plans: Sequence[StepPlan]) -> Computed:
        """Start the model's step. Neither this nor `sample` waits for the device."""
        size = bucket(self.buckets.tokens, max(plan.size for plan in plans))
        plain, placed = assemble(plans, size, self.settings.max_num_seqs)
        batch = self.encoder.fill(self.weights, plain, placed) if self.encoder else plain
        if self.slots:
            batch = self.slots.fill(batch, placed)
        computed = Computed(*self._forward(batch), plain, placed)
        if self._watcher:
            self._watcher(computed)
        return computed

    def sample(self, plans: Sequence[StepPlan], computed: Computed) -> Sampled:
        """Sample after each request's last token, and after each of its drafts."""
        result, rows, waits = StepResult(), [], []
        self._score_prompts(computed.hidden, computed.placed, result)
        for request, drafts in self.proposer.reveal().items():
            request.drafts = drafts[: len(request.drafts)]
        for first, (request, start, end) in computed.placed:
            known = len(request.tokens)
            if end >= known and request.slot >= 0:  # It may have ended with the step before.
                rows.append((last := first + known - 1 - start, (request, 0)))
                if request.drafts:
                    del request.drafts[end - known :]
                    rows += [(last + n, (request, n)) for n in range(1, len(request.drafts) + 1)]
        for logits, some in self.logits(computed.hidden, rows):
            tokens = self.sampler.sample(logits, some)
            tokens.copy_to_host_async()
            wanted = [None if request.plain else request.params.logprobs for request, _ in some]
            report = self.sampler.report(logits, tokens, wanted) if set(wanted) != {None} else None
            waits.append((some, tokens, report))
        speculator = self.speculator
        count = speculator.choose(computed) if speculator else 0

        def wait() -> StepResult:
            for some, tokens, report in waits:
                _accept(result, some, np.asarray(tokens).tolist(), report() if report else ())
            if speculator:
                result.drafts = speculator.draft(plans, computed, result, count)
            return result

        verifies = speculator is not None and any(request.drafts for _, (request, _) in rows)
        return Sampled(wait, urgent=verifies or count > 0 or len(rows) > self.most_overlapped)

    def logits(self, hidden: jax.Array, rows: Sequence[tuple[int, T]]) -> Iterator[tuple[jax.Array, list[T]]]:
        """A bucket at a time: the logits of these rows of `hidden`, with what the caller paired them with."""
        sizes = self.buckets.rows
        for first in range(0, len(rows), sizes[-1]):
            indices, items = zip(*rows[first : first + sizes[-1]], strict=True)
            size, picked = bucket(sizes, len(indices)), hidden
            # A step of nothing but decoding has its rows in place, unless a mesh has split them.
            if self.mesh is not None or size != len(hidden) or indices[-1] >= len(indices):
                picked = take_rows(hidden, column(indices, size, np.int32, len(hidden)))
            yield self.programs.head(self._ends, picked), list(items)

    def warmup(self, idle: Sequence[StepPlan]) -> None:
        """Compile every bucket, by steps of nothing but padding."""
        sizes = self.buckets.rows
        if self.encoder:
            self.encoder.warmup(self.weights, self.settings.max_model_len)
        if self.slots:
            self.slots.warmup()
        for size in self.buckets.tokens:
            batches = [assemble(idle, size, self.settings.max_num_seqs)[0]]
            for part in (self.encoder, self.slots):
                batches += [part.blank(batch) for batch in batches if part]
            for batch in batches:
                hidden, tapped = self._forward(batch)
            self.proposer.warmup(idle, tapped)
            for rows in sizes[: sizes.index(bucket(sizes, min(len(hidden), sizes[-1]))) + 1]:
                picked = take_rows(hidden, np.full(rows, len(hidden), np.int32))
                if size == self.buckets.tokens[-1]:
                    self.sampler.warmup(self.programs.head(self._ends, picked))

    def _forward(self, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
        batch = batch._replace(latest=self._latest.tokens)
        try:
            states, self.pools = self.programs.forward(self.weights, self.pools, batch)
        except (RuntimeError, ValueError):
            if any(weight.is_deleted() for weight in self.weights):
                raise Error(_DONATED) from None
            raise
        return states

    def _abstract_pools(self, count: int, settings: Settings) -> tuple[list[Pages], list[Pages]]:
        own = abstract_pools(self.backend, self.layout, count, settings, self.mesh)
        return own, self.proposer.abstract_pools(count, settings)

    def _score_prompts(self, hidden: jax.Array, placed: Placed, result: StepResult) -> None:
        """This waits for each bucket, so that a long prompt's logits are never all held."""
        rows = [
            (row + position - start, (request, request.tokens[position + 1]))
            for row, (request, start, end) in placed
            if request.prompt_logprobs is not None and (wanted := request.unscored)
            for position in range(max(start, wanted.start), min(end, wanted.stop))
        ]
        for logits, targets in self.logits(hidden, rows):
            counts = [request.params.prompt_logprobs for request, _ in targets]
            tokens = column([token for _, token in targets], len(logits), np.int32)
            for (request, _), report in zip(
                targets, self.sampler.report(logits, tokens, counts)(), strict=True
            ):
                result.prompt_logprobs.setdefault(request, []).append(report)


def _accept(result: StepResult, rows: Sequence[Row], tokens: list[int], reports: Sequence[Logprobs]) -> None:
    """A token counts if the drafts before it are those that were sampled."""
    for index, (request, depth) in enumerate(rows):
        if not depth:
            result.tokens[request] = [tokens[index]]
        elif result.tokens[request] == request.drafts[:depth]:
            result.tokens[request].append(tokens[index])
        else:
            continue
        if reports and request.params.logprobs is not None:
            result.logprobs.setdefault(request, []).append(reports[index])
