"""Timing a function on a device, and the device's memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from weight_mapping.parallel import CORES

T = TypeVar("T")


def seconds(make: Callable[[T], Any], choices: Sequence[T], arguments: Sequence[Any]) -> dict[T, float]:
    """How long `make(choice)(*arguments)` takes, for each choice that the device has the resources for."""
    found = {}
    for choice in choices:
        try:
            function = jax.jit(make(choice)).lower(*arguments).compile()
            found[choice] = statistics.median(_times(function, *arguments))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
    return found


def device_bandwidth() -> float:
    """The bytes a second at which the default device reads 1 GiB, which no cache holds."""
    data = jnp.ones((2**14, 2**14), jnp.float32)
    return data.nbytes / min(_times(jax.jit(jnp.max), data))


def host_bandwidth() -> float:
    """The bytes a second at which a thread for each core reads 512 MiB."""
    data = np.ones((CORES, 2**27 // CORES), np.int32)
    with ThreadPoolExecutor(CORES) as pool:
        return data.nbytes / min(_times(lambda: list(pool.map(np.max, data))))


def _times(function: Callable[..., Any], *arguments: Any) -> list[float]:
    """Of five calls, after one that is not timed."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return times[1:]
