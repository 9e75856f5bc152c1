"""The last sampled tokens stay on the device, so that a step can start before the host has read them."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.requests.request import Request
from tpu_models.engine.settings import Settings
from tpu_models.kernels.memory import allocate
from tpu_models.sharding import attention_ranks, named


def pending_index(rank: int, slot: int, max_sequences: int) -> int:
    return rank * max_sequences + slot


class PendingTokens:
    """The token that each slot of each rank sampled last, then each slot's first draft, and so on."""

    def __init__(self, settings: Settings, mesh: Mesh | None) -> None:
        self._max_sequences = settings.max_num_seqs
        self.slots = attention_ranks(mesh) * settings.max_num_seqs
        self.size = self.slots * (1 + settings.max_drafts)
        sharding = named(mesh, (), ())
        self.tokens = allocate(jax.ShapeDtypeStruct((self.size,), np.int32, sharding=sharding))
        self._write = _writer(sharding)

    def index(self, request: Request) -> int:
        return pending_index(request.rank, request.slot, self._max_sequences)

    def indices(self, rows: Sequence[tuple[Request, int]]) -> list[int]:
        """`index` of each row's request, without a call for each."""
        stride = self._max_sequences
        return [request.rank * stride + request.slot for request, _ in rows]

    def write(self, indices: np.ndarray, tokens: jax.Array) -> None:
        """Indices from `size` on are padding."""
        self.tokens = self._write(self.tokens, indices, tokens)


@functools.lru_cache(maxsize=16)
def _writer(sharding: jax.sharding.Sharding) -> Callable[..., jax.Array]:
    """Its result has one sharding, as another would compile the step anew."""

    def write(pending: jax.Array, indices: jax.Array, tokens: jax.Array) -> jax.Array:
        return pending.at[indices].set(tokens, mode="drop")

    return jax.jit(write, out_shardings=sharding)
