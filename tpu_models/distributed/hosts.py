"""Many hosts, on JAX's multi-process runtime. Each runs the same script, and the first one decides.

`lead` and `broadcast` are collective: all hosts must call them, in the same order.
"""

import functools
import os
import pickle
import sys
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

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
    _end_together()
    data = pickle.dumps(value) if jax.process_index() == 0 else b""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    # Padded to a power of two, so that few sizes compile.
    words = np.frombuffer(data.ljust(1 << max(10, size.bit_length()), b"\0"), np.uint32)
    received = multihost_utils.broadcast_one_to_all(words)
    return value if data else pickle.loads(np.asarray(received).tobytes())


@functools.cache
def _end_together() -> None:
    """On its way out JAX waits minutes for the other hosts, which are waiting for this one. So a host that
    fails leaves at once, and the others then fail too."""
    report = sys.excepthook

    def leave(*exception: Any) -> None:
        report(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    sys.excepthook = leave
