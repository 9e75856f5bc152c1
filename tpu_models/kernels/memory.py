"""How much memory is free, and arrays that take none of it until they are written."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.experimental.buffer_callback import buffer_callback

CACHE_SHARE = 0.8
"""Of the memory that the weights leave on an accelerator."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cache_budget(devices: Sequence[Any]) -> int:
    """The bytes of each device that pages may take. A host keeps half of what is free for other programs."""
    if devices[0].platform != "cpu":
        stats = [device.memory_stats() for device in devices]
        free = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
        return _rounded(int(CACHE_SHARE * free), bits=7)
    free = psutil.virtual_memory().available
    for path in map(Path, _CGROUP_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return _rounded(free // 2 // len(devices), bits=2)


def shares_host_memory(device: Any) -> bool:
    """Whether NumPy can view this device's arrays without a copy."""
    return device.platform == "cpu"


def _rounded(size: int, bits: int) -> int:
    """Down to so many leading bits. The pool's size is part of every compiled step, which must be found in
    the compilation cache again when a little more or less memory is free."""
    spare = max(size.bit_length() - bits, 0)
    return size >> spare << spare


def allocate(like: jax.ShapeDtypeStruct) -> jax.Array:
    """An array of arbitrary bytes."""
    return _allocator(like)()


@functools.lru_cache(maxsize=16)
def _allocator(like: jax.ShapeDtypeStruct) -> Callable[[], jax.Array]:
    devices = like.sharding.device_set
    if len(devices) == 1 and next(iter(devices)).platform == "cpu":
        # Zeros would make the whole array resident; the result of a call that writes nothing is not.
        make = buffer_callback(lambda context, out: None, jax.ShapeDtypeStruct(like.shape, like.dtype))
    else:
        make = functools.partial(jnp.zeros, like.shape, like.dtype)
    return jax.jit(make, out_shardings=like.sharding)
