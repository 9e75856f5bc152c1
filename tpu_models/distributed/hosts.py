"""Many hosts, on JAX's multi-process runtime. Each runs the same script, and the first one decides.

`lead` and `broadcast` are collective: all hosts must call them, in the same order.
"""

import functools
import os
import sys
from numbers import Integral, Real
from typing import Any, TypeVar

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from weight_mapping.errors import ConfigError

T = TypeVar("T")
_ARRAY, _SLICE = range(2)


def spans_hosts(mesh: Mesh | None) -> bool:
    if mesh is None or not mesh.is_multi_process:
        return False
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise ConfigError("A mesh over several hosts must have devices of every host.")
    return True


def is_first() -> bool:
    return jax.process_index() == 0


def lead(value: T, mesh: Mesh | None) -> T:
    """The first host's value, on every host of the mesh."""
    return broadcast(value) if spans_hosts(mesh) else value


def broadcast(value: T) -> T:
    """The first host's value, which `encode` must take."""
    _end_together()
    data = encode(value) if is_first() else b""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    # Padded to a power of two, so that few sizes compile.
    words = np.frombuffer(data.ljust(1 << max(10, size.bit_length()), b"\0"), np.uint32)
    received = multihost_utils.broadcast_one_to_all(words)
    return value if data else decode(np.asarray(received).tobytes()[:size])


def encode(value: Any) -> bytes:
    """Numbers, strings, bytes, NumPy arrays, slices, lists and dicts as MessagePack, which holds no code."""
    return msgpack.packb(value, default=_extension, unicode_errors="surrogatepass")


def decode(data: bytes) -> Any:
    """Lists come back as tuples."""
    return msgpack.unpackb(
        data, ext_hook=_from_extension, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _extension(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, encode([value.dtype.name, value.shape, value.tobytes()]))
    if isinstance(value, slice):
        return msgpack.ExtType(_SLICE, encode([value.start, value.stop, value.step]))
    if isinstance(value, Integral):  # One beyond 64 bits is a count that stands for no limit.
        return min(int(value), 2**64 - 1)
    if isinstance(value, Real | np.bool_):
        return float(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent to other hosts.")


def _from_extension(code: int, data: bytes) -> Any:
    if code == _SLICE:
        return slice(*decode(data))
    dtype, shape, values = decode(data)
    return np.frombuffer(values, dtype).reshape(shape)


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
