"""A live model's arrays as lazy weights, wherever their shards are."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import qwix
from jax.experimental import multihost_utils

from quantization.tensor import Stored, Weight
from tpu_models.distributed import hosts
from tpu_models.kernels.memory import shares_host_memory
from weight_mapping import arrays
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.tensor import Index

_DONE = "done"
_FAILED = "failed"


def with_weights(values: Mapping[str, Any], use: Callable[[dict[str, Weight]], None]) -> None:
    """Call `use` with these arrays as weights, of which no more is gathered than is read.

    If they span hosts, every host calls this. The first runs `use`, and the others answer its reads.
    """
    reads = _Reads()
    weights = {path: reads.weight(path, value) for path, value in values.items()}
    if not reads.spread:
        use(weights)
    elif jax.process_index():
        reads.follow()
    else:
        outcome = _FAILED
        try:
            use(weights)
            outcome = _DONE
        finally:
            reads.end(outcome)


class _Reads:
    """The first host announces each read of an array that spans hosts, and then how it all ended."""

    def __init__(self) -> None:
        self.spread: list[jax.Array] = []
        self._turn = threading.Lock()  # Every host must see the collectives in one order.
        self._ended = False

    def weight(self, path: str, value: Any) -> Any:
        if isinstance(value, qwix.QArray):
            return Stored(*(self.weight(path, part) for part in jax.tree.leaves(value)))
        if isinstance(value, np.ndarray):
            value = jax.device_put(value)
        if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer) or value.is_deleted():
            raise ConfigError(
                f"{path} holds no values that can be saved: the model is abstract, packed for an engine, "
                "being traced, or was donated to a jitted function."
            )
        if value.is_fully_addressable:
            return _Lazy(value.shape, value.dtype, lambda index: _held_here(value, index))
        number = len(self.spread)
        self.spread.append(value)
        return _Lazy(value.shape, value.dtype, lambda index: self._ask(number, index))

    def end(self, outcome: str) -> None:
        with self._turn:
            self._ended = True
            hosts.broadcast(outcome)

    def follow(self) -> None:
        order: Any
        while (order := hosts.broadcast(None)) not in (_DONE, _FAILED):
            number, index = order
            _gather(self.spread[number], index)
        if order == _FAILED:
            raise CheckpointError("The first host could not save the model. Its own error says why.")

    def _ask(self, number: int, index: Index) -> np.ndarray:
        with self._turn:
            if self._ended:  # A thread that was reading ahead of a failure would wait for ever.
                raise CheckpointError("The other hosts no longer answer reads.")
            hosts.broadcast((number, index))
            return _gather(self.spread[number], index)


@dataclass(frozen=True, eq=False)
class _Lazy:
    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[Index], np.ndarray]

    def read(self, index: Index) -> np.ndarray:
        return self.fetch(arrays.bounded(index, self.shape))


def _gather(array: jax.Array, index: Index) -> np.ndarray:
    shares = multihost_utils.process_allgather(arrays.as_bytes(_held_here(array, index)))
    return np.bitwise_or.reduce(shares).view(array.dtype).reshape(arrays.extent(index))


def _held_here(array: jax.Array, index: Index) -> np.ndarray:
    """A part of an array, with zero bits wherever another host answers for it."""
    result = np.zeros(arrays.extent(index), array.dtype)
    for shard in array.addressable_shards:
        held = arrays.bounded(shard.index, array.shape)
        part = arrays.overlap(held, index)
        if shard.replica_id == 0 and all(size > 0 for size in arrays.extent(part)):
            # On a CPU this is a view. Elsewhere JAX would keep the host's copy of the whole shard.
            data = np.asarray(shard.data) if shares_host_memory(shard.device) else shard.data
            piece = np.asarray(data[arrays.relative(part, held)])
            arrays.copy(arrays.view(result, arrays.relative(part, index)), piece)
    return result
