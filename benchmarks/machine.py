"""What the benchmarks measure speeds against."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

THREADS = len(os.sched_getaffinity(0))


def bandwidth() -> Callable[[], float]:
    """A function that gives the bytes a second of a plain read of 2 GiB, by a thread for each core."""
    data = np.ones((THREADS, 2**29 // THREADS), np.int32)
    pool = ThreadPoolExecutor(THREADS)

    def read() -> float:
        start = time.perf_counter()
        list(pool.map(np.max, data))
        return data.nbytes / (time.perf_counter() - start)

    return read
