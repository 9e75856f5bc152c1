"""Memory for packed weights."""

import contextlib
import math
import mmap
import threading

import numpy as np

_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20


class Arena:
    """Zeroed arrays, aligned so that JAX adopts them, and side by side so that small ones share huge pages.

    Only what is written becomes resident. A slab goes back to the system with the last of its arrays.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        with self._lock:
            if size > len(self._free):
                self._free = _slab(max(size, _SLAB))
            result, self._free = self._free[:size], self._free[size + -size % _LINE :]
        return result.reshape(shape)


def _slab(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
        memory.madvise(mmap.MADV_HUGEPAGE)
    slab = np.frombuffer(memory, np.uint8)
    return slab[-slab.ctypes.data % _HUGE_PAGE :]
