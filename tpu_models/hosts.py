"""Many hosts, on JAX's multi-process runtime. Each runs the same script, and the first one decides.

Every function here is collective: all hosts must call it, in the same order. On one host none costs anything.
"""

import functools
import os
import pickle
import sys
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from weight_mapping.errors import ConfigError

T = TypeVar("T")


def spans_hosts(mesh: Mesh | None) -> bool:
    if mesh is None or not mesh.is_multi_process:
        return False
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise ConfigError("A mesh over several hosts must have devices of every host.")
    return True


def lead(value: T, mesh: Mesh | None) -> T:
    """The first host's value, on every host of the mesh."""
    return broadcast(value) if spans_hosts(mesh) else value


def broadcast(value: T) -> T:
    """The first host's value. It is pickled: the hosts of one job trust each other."""
    leads = jax.process_index() == 0
    data = np.frombuffer(pickle.dumps(value) if leads else b"", np.uint8)
    (size,) = merge(np.array([len(data)], np.int64))
    received = merge(data if leads else np.zeros(size, np.uint8))
    return value if leads else pickle.loads(received.tobytes())


def merge(part: np.ndarray) -> np.ndarray:
    """Lay the hosts' arrays over each other. Each byte must be zero on all hosts but one."""
    _end_together()
    # Powers of two, so that few sizes compile.
    words = np.zeros(1 << max(10, (part.nbytes // 4).bit_length()), np.uint32)
    words.view(np.uint8)[: part.nbytes] = part.ravel().view(np.uint8)
    firsts = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(np.array([firsts[host] for host in sorted(firsts)]), ("host",))
    stacked = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("host")), words[None])
    total = jax.jit(_add_up, out_shardings=NamedSharding(mesh, PartitionSpec()))(stacked)
    return np.asarray(total).view(np.uint8)[: part.nbytes].view(part.dtype).reshape(part.shape)


def _add_up(stacked: jax.Array) -> jax.Array:
    return stacked.sum(0, dtype=stacked.dtype)


@functools.cache
def _end_together() -> None:
    """On its way out JAX waits minutes for the other hosts, which are waiting for this one. So a host that
    fails leaves at once, and the others then fail too."""
    report = sys.excepthook

    def leave(*exception: Any) -> None:
        report(*exception)
        abandon(1)

    sys.excepthook = leave


def abandon(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
