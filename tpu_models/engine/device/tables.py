"""The page tables on the device. A step sends only the entries that have changed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.scheduling.plans import StepPlan
from tpu_models.engine.settings import Settings
from tpu_models.sharding import attention_ranks, named

_CHANGES = 512
"""Entries sent in one call. With one size, the program compiles only once for each bucket."""


class DeviceTables:
    """A copy of every rank's `PageTables.tables`."""

    def __init__(self, groups: int, settings: Settings, mesh: Mesh | None) -> None:
        self.max_sequences = settings.max_num_seqs
        shape = (attention_ranks(mesh), groups, settings.max_num_seqs + 1, settings.pages_per_sequence)
        sharding = named(mesh, (), ())
        self._tables = jnp.zeros(shape, jnp.int32, device=sharding)
        self._refresh = _program(sharding)
        self._slots = b""
        self._rows: Sequence[jax.Array] = ()

    def rows(self, plans: Sequence[StepPlan], slots: np.ndarray) -> Sequence[jax.Array]:
        """Apply the plans' changes, and give each group's rows for `slots [ranks, sequences]`."""
        rank_size = self._tables.size // len(plans)
        changes = [
            np.stack([plan.table_changes[0] + rank * rank_size, plan.table_changes[1]])
            for rank, plan in enumerate(plans)
            if plan.table_changes is not None
        ]
        if changes or slots.tobytes() != self._slots:
            count = sum(each.shape[1] for each in changes)
            padding = np.full((2, -count % _CHANGES if count else _CHANGES), self._tables.size)
            entries = np.concatenate([*changes, padding], axis=1).astype(np.int32)
            for first in range(0, entries.shape[1], _CHANGES):
                some = entries[:, first : first + _CHANGES]
                self._tables, self._rows = self._refresh(self._tables, some, slots)
            self._slots = slots.tobytes()
        return self._rows


@functools.lru_cache(maxsize=16)
def _program(sharding: jax.sharding.Sharding) -> Callable[..., Any]:
    def refresh(tables: jax.Array, entries: jax.Array, slots: jax.Array) -> Any:
        tables = tables.ravel().at[entries[0]].set(entries[1], mode="drop").reshape(tables.shape)
        rows = jax.vmap(lambda own, chosen: own[:, chosen], out_axes=1)(tables, slots)
        return tables, [group.reshape(slots.size, -1) for group in rows]

    return jax.jit(refresh, donate_argnums=0, out_shardings=sharding)
