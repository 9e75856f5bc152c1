"""Runs plans on the device: the model's step, then logits for only the rows that need them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.distributed import hosts
from tpu_models.engine.device.batches import Buckets, Computed, Placed, assemble, bucket, column, with_states
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.pending_tokens import PendingTokens
from tpu_models.engine.device.programs import (
    Batch,
    abstract_pools,
    programs,
    replicated,
    take_rows,
    without_layers,
)
from tpu_models.engine.device.sampler import Row, Sampler
from tpu_models.engine.device.speculation.proposer import Proposer, Tokens
from tpu_models.engine.device.speculation.speculator import Speculator
from tpu_models.engine.device.tables import DeviceTables
from tpu_models.engine.requests.logprobs import Packed
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.plans import StepPlan, StepResult
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend, Pages
from tpu_models.kernels.memory import allocate, cache_budget
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import attention_ranks
from weight_mapping.errors import Error

T = TypeVar("T")
_DONATED = (
    "Arrays that the engine shares with your model are gone, as after a training step that donates them. "
    "Call `llm.update_weights(model)` first."
)


class Sampled(NamedTuple):
    wait: Callable[[], StepResult]
    commit_now: bool
    """Whether the result is needed before the next step is planned."""


class Runner:
    """Takes a plan for each rank of data-parallel attention. It changes neither plans nor requests."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        mesh: Mesh | None,
        settings: Settings,
        inputs: Sequence[StepInput] = (),
        speculator: Speculator | None = None,
    ) -> None:
        """The cache takes what memory is left, so the inputs must hold theirs already."""
        self.backend = backend
        self.mesh = mesh
        self.inputs = list(inputs)
        self.speculator = speculator
        self.proposer = speculator.proposer if speculator else Proposer()
        self.layout = self.proposer.layout(Layout.of(model.cache_specs))
        self.ranks = attention_ranks(mesh)
        self.vocab_size = model.config.vocab_size
        budget = cache_budget(jax.local_devices()[:1] if mesh is None else mesh.local_devices)
        own, drafts = self._abstract_pools(1, settings)
        self.settings = settings.fitted(model.config, self.layout, drafts + own, hosts.lead(budget, mesh))
        self.buckets = Buckets.of(self.settings, backend)
        self.max_overlapped_tokens = backend.policy.max_overlapped_tokens
        self._taps = self.proposer.taps
        self.set_model(model)
        self._allocate()

    @property
    def model(self) -> CausalLM:
        return jax.tree.unflatten(self.structure, self.weights)

    def set_model(self, model: CausalLM) -> None:
        """Run this model, which is in serving form. Its programs are compiled already if its shapes are."""
        self.weights, self.structure = jax.tree.flatten(model)
        self._head_weights = without_layers(model)
        self.programs = programs(self.structure, self.backend, self.layout, self.mesh, self._taps)
        self.proposer.set_model(model)
        for step_input in self.inputs:
            step_input.set_model(model, self.weights)

    def add_input(self, step_input: StepInput) -> None:
        step_input.set_model(self.model, self.weights)
        self.inputs.append(step_input)

    def set_taps(self, taps: tuple[int, ...]) -> None:
        if self.proposer.taps:
            raise Error("An engine that drafts with a model cannot give the states of other layers.")
        self._taps = taps
        self.set_model(self.model)

    def reset(self) -> None:
        """Start from new pools, since an interrupted step may have taken the old ones with it."""
        self.pools: list[Pages] = []
        self._allocate()
        for step_input in self.inputs:
            step_input.reset()

    def forward(self, plans: Sequence[StepPlan]) -> Computed:
        """Start the model's step. Neither this nor `sample` waits for the device."""
        size = bucket(self.buckets.tokens, max(plan.size for plan in plans))
        plain, placed = self._assemble(plans, size)
        batch = plain
        for step_input in self.inputs:
            batch = step_input.fill(batch, placed)
        return Computed(*self._forward(batch), plain, placed)

    def reveal_drafts(self) -> Tokens:
        """Wait for the drafts that the running step took from the device."""
        return self.proposer.reveal()

    def sample(self, plans: Sequence[StepPlan], computed: Computed) -> Sampled:
        """Sample after each request's last token, and after each of its drafts."""
        result = StepResult()
        special = [each for each in computed.placed if not each[1][0].plain]
        if special:
            self._score_prompts(computed.hidden, special, result)
            self._read_out(computed, special, result)
        indices, rows = _sampled_rows(computed.placed)
        waits = []
        for logits, some in self._logits(computed.hidden, indices, rows):
            tokens, reported = self.sampler.sample(logits, some, result.errors)
            tokens.copy_to_host_async()
            counts = [request.params.logprobs for request, _ in some] if special else []
            wanted = any(count is not None for count in counts)
            waits.append((some, tokens, self.sampler.report(reported(), tokens, counts) if wanted else None))
        speculator = self.speculator
        draft_count = speculator.choose(computed) if speculator else 0

        def wait() -> StepResult:
            if not waits:  # Otherwise all of a long prompt would be queued ahead of later requests.
                computed.hidden.block_until_ready()
            for some, tokens, report in waits:
                _accept(result, some, np.asarray(tokens).tolist(), report() if report else ())
            if speculator:
                result.drafts = speculator.draft(plans, computed, result, draft_count)
            return result

        verifies = speculator is not None and any(request.drafts for request, _ in rows)
        is_large = int(computed.batch.starts[-1]) > self.max_overlapped_tokens
        return Sampled(wait, verifies or draft_count > 0 or is_large)

    def warmup(self) -> None:
        """Compile every bucket, by steps of nothing but padding."""
        idle = [StepPlan()] * self.ranks
        row_sizes = self.buckets.rows
        generates = self.model.task == "generate"
        for step_input in self.inputs:
            step_input.warmup(self.settings.max_model_len)
        for size in self.buckets.tokens:
            batches = [self._assemble(idle, size)[0]]
            for step_input in self.inputs:
                batches += [step_input.blank(batch) for batch in batches]
            for batch in batches:
                hidden, tapped = self._forward(batch)
            self.proposer.warmup(idle, tapped)
            largest = bucket(row_sizes, min(len(hidden), row_sizes[-1]))
            for rows in row_sizes[: row_sizes.index(largest) + 1]:
                picked = take_rows(hidden, np.full(rows, len(hidden), np.int32))
                if size == self.buckets.tokens[-1] and generates:
                    self.sampler.warmup(self.programs.head(self._head_weights, picked))

    def _assemble(self, plans: Sequence[StepPlan], size: int) -> tuple[Batch, Placed]:
        batch, placed = assemble(plans, size, self._tables)
        return with_states(batch, plans) if self.layout.states else batch, placed

    def _allocate(self) -> None:
        settings = self.settings
        self._pending = PendingTokens(settings, self.mesh)
        self._tables = DeviceTables(len(self.layout.groups), settings, self.mesh)
        self.sampler = Sampler(settings, self._pending, self.vocab_size, self.mesh)
        count = settings.num_blocks * len(self.layout.groups) + 1
        self.pools, draft_pools = jax.tree.map(allocate, self._abstract_pools(count, settings))
        self.proposer.start(draft_pools, settings, self._pending, self._tables)

    def _abstract_pools(self, count: int, settings: Settings) -> tuple[list[Pages], list[Pages]]:
        own = abstract_pools(self.backend, self.layout, count, settings, self.mesh)
        return own, self.proposer.abstract_pools(count, settings)

    def _forward(self, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
        batch = batch._replace(pending=self._pending.tokens)
        try:
            states, self.pools = self.programs.forward(self.weights, self.pools, batch)
        except (RuntimeError, ValueError):
            if any(weight.is_deleted() for weight in self.weights):
                raise Error(_DONATED) from None
            raise
        return states

    def _logits(
        self, hidden: jax.Array, rows: Sequence[int], items: Sequence[T]
    ) -> Iterator[tuple[jax.Array, Sequence[T]]]:
        """A bucket at a time: the logits of these rising rows of `hidden`, with the item of each."""
        sizes = self.buckets.rows
        for first in range(0, len(rows), sizes[-1]):
            indices = rows[first : first + sizes[-1]]
            size = bucket(sizes, len(indices))
            picked = hidden
            # A step of nothing but decoding has its rows in place, unless a mesh has split them.
            if self.mesh is not None or size != len(hidden) or indices[-1] >= len(indices):
                picked = take_rows(hidden, column(indices, size, np.int32, len(hidden)))
            yield self.programs.head(self._head_weights, picked), items[first : first + sizes[-1]]

    def _score_prompts(self, hidden: jax.Array, placed: Placed, result: StepResult) -> None:
        """This waits for each bucket, so that a long prompt's logits are never all held."""
        scored = {
            row + position - start: (request, request.tokens[position + 1])
            for row, (request, start, end) in placed
            if (wanted := request.unscored)
            for position in range(max(start, wanted.start), min(end, wanted.stop))
        }
        for logits, targets in self._logits(hidden, list(scored), list(scored.values())):
            counts = [request.params.prompt_logprobs for request, _ in targets]
            tokens = column([token for _, token in targets], len(logits), np.int32)
            reports = self.sampler.report(logits, tokens, counts)()
            for (request, _), report in zip(targets, reports, strict=True):
                result.prompt_logprobs.setdefault(request, []).append(report)

    def _read_out(self, computed: Computed, placed: Placed, result: StepResult) -> None:
        @functools.cache
        def states() -> np.ndarray:
            arrays = [each for each in (computed.tapped, computed.hidden) if each is not None]
            joined = np.concatenate([replicated(each, self.mesh) for each in arrays], axis=-1)
            return joined.reshape(len(joined), -1, computed.hidden.shape[-1])

        def logits(rows: range) -> np.ndarray:
            buckets = self._logits(computed.hidden, rows, rows)
            return np.concatenate([np.asarray(x)[: len(some)] for x, some in buckets])

        for first, (request, start, end) in placed:
            rows = range(first, first + end - start)
            match request.submission.readout:
                case "logits":
                    result.readouts[request] = logits(rows)
                case "states":
                    result.readouts[request] = states()[rows]
                case "sum":
                    result.readouts[request] = states()[rows, -1].astype(np.float32).sum(0, keepdims=True)
                case "last" if end == request.prompt_length:
                    result.readouts[request] = states()[rows[-1:], -1].astype(np.float32)
                case "scores" if end == request.prompt_length:
                    result.readouts[request] = logits(rows[-1:])


def _sampled_rows(placed: Placed) -> tuple[list[int], list[Row]]:
    """The batch's rows to sample from, and whose each is."""
    indices = []
    rows = []
    for first, (request, start, end) in placed:
        known = len(request.tokens)
        # A request without a slot has ended with the step before.
        if end >= known and request.slot >= 0 and known < request.max_length:
            last = first + known - 1 - start
            indices.append(last)
            rows.append((request, 0))
            if request.drafts:
                depths = range(1, len(request.drafts) + 1)
                indices += [last + depth for depth in depths]
                rows += [(request, depth) for depth in depths]
    return indices, rows


def _accept(result: StepResult, rows: Sequence[Row], tokens: list[int], reports: Sequence[Packed]) -> None:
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
