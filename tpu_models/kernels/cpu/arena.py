"""Memory for packed weights."""

import contextlib
import mmap
import threading

import numpy as np

_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20


class Arena:
    """Zeroed bytes, aligned so that JAX adopts them, and side by side so that small arrays share huge pages.

    Only what is written becomes resident. A slab goes back to the system with the last of its arrays.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, size: int) -> np.ndarray:
        if size > _SLAB // 8:
            return _slab(size)
        with self._lock:
            if size > len(self._free):
                self._free = _slab(_SLAB)
            result = self._free[:size]
            self._free = self._free[size + -size % _LINE :]
        return result


def release(unused: np.ndarray) -> None:
    """Give the whole pages within a part of an arena's array back to the system."""
    slab = unused.base
    assert isinstance(slab, np.ndarray)
    start = unused.ctypes.data - slab.ctypes.data
    first = start + -start % mmap.PAGESIZE
    end = (start + unused.size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        slab.base.madvise(mmap.MADV_DONTNEED, first, end - first)  # type: ignore[union-attr]


def _slab(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return np.ndarray(len(memory), np.uint8, memory)[start : start + size]
