"""Drafting with a model in the manner of Eagle (arXiv 2503.01840), on the device and on pages of its own.

The draft's position i pairs the target's taps at i with token i + 1. Its pools use a page table of the
target, so they follow every prefix hit and preemption.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_models.cache import CacheSpec, Full
from tpu_models.engine.device.batches import Buckets, Computed, Placed, assemble, bucket
from tpu_models.engine.device.pending_tokens import PendingTokens
from tpu_models.engine.device.programs import (
    PENDING,
    Batch,
    abstract_pools,
    paged_pass,
    replicated,
    take_rows,
    without_layers,
)
from tpu_models.engine.device.sampling import greedy
from tpu_models.engine.device.speculation.proposer import Proposer, Tokens
from tpu_models.engine.device.tables import DeviceTables
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.plans import StepPlan
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend, Pages
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import Pass
from tpu_models.sharding import constrain


class DraftModel(Protocol):
    """A module that guesses a target's next tokens: Eagle3, or a multi-token prediction layer."""

    embed_tokens: Any
    """None where it borrows the target's."""
    lm_head: Any
    """None where it borrows the target's. With one of its own, it also has `logits`."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's streams that it reads."""

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]: ...

    def fuse(self, taps: jax.Array) -> jax.Array:
        """The joined taps, as a hidden state of the draft."""

    def step(self, embedded: jax.Array, hidden: jax.Array, pass_: Pass) -> tuple[jax.Array, jax.Array]:
        """The state that the head takes, and the `hidden` of the next step."""

    def target_ids(self, draft_ids: jax.Array) -> jax.Array: ...


class DraftPrograms(NamedTuple):
    """Each takes the two models' flat weights and the draft's pools, and returns new pools last."""

    extend: Any
    """Run over a step's tokens. Gives the states that `chain` starts from."""
    keep_up: Any
    """The same for the pages alone, which costs a fraction, for steps that draft nothing."""
    chain: Any
    """From one row of states for each sequence, draft `count` tokens: `[max_drafts, rows]`."""


@functools.lru_cache(maxsize=8)
def draft_programs(
    structure: Any, backend: Backend, layout: Layout, mesh: Mesh | None, max_drafts: int
) -> DraftPrograms:
    def step(
        models: Any, pools: list[Pages], batch: Batch, hidden: jax.Array
    ) -> tuple[jax.Array, list[Pages]]:
        target, draft = models
        embedded = (target.embed_tokens if draft.embed_tokens is None else draft.embed_tokens)(batch.tokens)
        pass_ = paged_pass(batch, backend, mesh, pools, layout)
        inputs = (jnp.where(batch.live[:, None], x, 0).astype(hidden.dtype) for x in (embedded, hidden))
        return constrain(jnp.stack(draft.step(*inputs, pass_), axis=1), ("batch",)), pass_.pools

    def extend(weights: list[Any], pools: list[Pages], batch: Batch, tapped: jax.Array) -> Any:
        models = jax.tree.unflatten(structure, weights)
        return step(models, pools, batch, models[1].fuse(tapped))

    def keep_up(weights: list[Any], pools: list[Pages], batch: Batch, tapped: jax.Array) -> list[Pages]:
        return extend(weights, pools, batch, tapped)[1]

    def chain(weights: list[Any], pools: list[Pages], batch: Batch, states: jax.Array, count: int) -> Any:
        target, draft = models = jax.tree.unflatten(structure, weights)

        def guess(states: jax.Array) -> jax.Array:
            logits = (target if draft.lm_head is None else draft).logits(states[:, 0])
            return draft.target_ids(jnp.maximum(greedy(logits), 0)).astype(jnp.int32)

        def advance(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            tokens, states, pools = carry
            moved = batch._replace(
                tokens=tokens[index],
                positions=batch.positions + index,
                lengths=batch.lengths + index * (batch.lengths > 0),
            )
            states, pools = step(models, pools, moved, states[:, 1])
            return tokens.at[index + 1].set(guess(states)), states, pools

        tokens = jnp.zeros((max_drafts, len(states)), jnp.int32).at[0].set(guess(states))
        tokens, _, pools = jax.lax.fori_loop(0, count - 1, advance, (tokens, states, pools))
        return replicated(tokens, mesh), pools

    return DraftPrograms(*(jax.jit(program, donate_argnums=1) for program in (extend, keep_up, chain)))


class EagleProposer(Proposer):
    def __init__(
        self, target: CausalLM, draft: DraftModel, backend: Backend, mesh: Mesh | None, max_drafts: int
    ) -> None:
        self.taps = draft.taps
        self._backend = backend
        self._mesh = mesh
        self._draft = draft
        self._max_drafts = max_drafts
        groups = Layout.of(target.cache_specs).groups
        if not any(spec.reach == Full() for spec in groups):
            groups += (replace(draft.cache_specs[0], reach=Full()),)
        table = [spec.reach for spec in groups].index(Full())
        self._layout = Layout(
            groups, draft.cache_specs, tuple((table, n) for n in range(len(draft.cache_specs)))
        )
        self.set_model(target)

    def set_model(self, target: CausalLM) -> None:
        self.weights = without_layers(target) + jax.tree.leaves(self._draft)
        structure = jax.tree.structure((target, self._draft))
        self.programs = draft_programs(structure, self._backend, self._layout, self._mesh, self._max_drafts)

    def layout(self, target: Layout) -> Layout:
        return replace(target, groups=self._layout.groups)

    def abstract_pools(self, count: int, settings: Settings) -> list[Pages]:
        return abstract_pools(self._backend, self._layout, count, settings, self._mesh)

    def start(
        self, pools: list[Pages], settings: Settings, pending: PendingTokens, tables: DeviceTables
    ) -> None:
        self._pools = pools
        self._settings = settings
        self._buckets = Buckets.of(settings, self._backend)
        self._pending = pending
        self._tables = tables
        self._proposed: tuple[Any, Placed, int] = (None, [], 0)

    def warmup(self, idle: Sequence[StepPlan], tapped: jax.Array) -> None:
        size = len(tapped) // len(idle)
        batch, _ = assemble(idle, size, self._tables)
        self._pools = self.programs.keep_up(self.weights, self._pools, batch, tapped)
        states, self._pools = self.programs.extend(self.weights, self._pools, batch, tapped)
        for rows in self._buckets.tokens:
            if rows <= bucket(self._buckets.tokens, min(size, self._settings.max_num_seqs)):
                self._chain(idle, rows, states, {}, 1)

    def propose(self, plans: Sequence[StepPlan], step: Computed, sampled: Tokens, count: int) -> Tokens:
        tokens = np.zeros(len(step.batch.tokens), np.int32)
        last_rows = {}
        for row, (request, start, end) in step.placed:
            # Rows after a rejection get any token. Nothing sees them before they are written again.
            following = request.tokens[start + 1 : end + 1] + sampled.get(request, [])
            tokens[row : row + len(following)] = following
            if request in sampled and end + count <= self._settings.max_model_len:
                last_rows[request] = row + len(following) - 1
        batch = step.batch._replace(tokens=tokens)
        if not count or not last_rows:
            self._pools = self.programs.keep_up(self.weights, self._pools, batch, step.tapped)
            return {}
        states, self._pools = self.programs.extend(self.weights, self._pools, batch, step.tapped)
        ends = {request: len(request.tokens) + len(sampled[request]) for request in last_rows}
        nexts = [
            StepPlan([(r, ends[r] - 1, ends[r]) for r, _, _ in plan.work if r in ends]) for plan in plans
        ]
        rows = bucket(self._buckets.tokens, max(plan.size for plan in nexts))
        return self._chain(nexts, rows, states, last_rows, count)

    def reveal(self) -> Tokens:
        tokens, placed, count = self._proposed
        self._proposed = (None, [], 0)
        guesses = np.asarray(tokens)[:count].T.tolist() if placed else []
        return {request: guesses[row] for row, (request, _, _) in placed}

    def _chain(self, plans: Sequence[StepPlan], size: int, states: Any, last_rows: Any, count: int) -> Tokens:
        batch, placed = assemble(plans, size, self._tables)
        rows = np.full(len(batch.tokens), len(states), np.int32)
        places = np.full((self._max_drafts, len(rows)), self._pending.size, np.int32)
        for row, (request, _, _) in placed:
            rows[row] = last_rows[request]
            places[:, row] = self._pending.index(request) + self._pending.slots * np.arange(
                1, self._max_drafts + 1
            )
        tokens, self._pools = self.programs.chain(
            self.weights, self._pools, batch, take_rows(states, rows), count
        )
        self._pending.write(places, tokens)
        if placed:
            self._proposed = tokens, placed, count
        return {request: (PENDING - places[:count, row]).tolist() for row, (request, _, _) in placed}
