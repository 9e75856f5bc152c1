"""Tokens that stay on the device, so that a step can start before the host has read them."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.device.memory import allocate
from tpu_models.engine.requests.request import Request
from tpu_models.engine.settings import Settings
from tpu_models.sharding import named


class Latest:
    """For each slot of each rank, the token that it sampled last. Then its first draft, and so on."""

    def __init__(self, settings: Settings, ranks: int, mesh: Mesh | None) -> None:
        self._per_rank, self.slots = settings.max_num_seqs, ranks * settings.max_num_seqs
        self.nowhere = self.slots * (1 + settings.max_drafts)
        sharding = named(mesh, (), ())
        self.tokens = allocate(jax.ShapeDtypeStruct((self.nowhere,), np.int32, sharding=sharding))
        self._write = _writer(sharding)

    def place(self, request: Request) -> int:
        return request.rank * self._per_rank + request.slot

    def write(self, places: np.ndarray, tokens: jax.Array) -> None:
        """Places from `nowhere` on are padding."""
        self.tokens = self._write(self.tokens, places, tokens)


@functools.lru_cache(maxsize=16)
def _writer(sharding: jax.sharding.Sharding) -> Callable[..., jax.Array]:
    """Its result has one sharding, as another would compile the step anew."""

    def remember(latest: jax.Array, places: jax.Array, tokens: jax.Array) -> jax.Array:
        return latest.at[places].set(tokens, mode="drop")

    return jax.jit(remember, out_shardings=sharding)
