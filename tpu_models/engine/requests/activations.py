"""What `capture` gives: one row for each position, out of the rows that steps have read out."""

from collections.abc import Mapping, Sequence

import numpy as np


class Activations:
    def __init__(self, columns: Mapping[str, int], prompt_length: int, width: int) -> None:
        self._columns = columns
        self._prompt_length = prompt_length
        self._width = width
        self._taken = 0

    def take(self, readouts: Sequence[tuple[int, np.ndarray]], generated: int) -> dict[str, np.ndarray]:
        """The new rows. A position that was computed again, after a rejected draft, has its later value."""
        first = self._taken
        computed = max((start + len(rows) for start, rows in readouts), default=0)
        self._taken = max(first, min(computed, self._prompt_length + max(generated - 1, 0)))
        found = {name: np.zeros((self._taken - first, self._width), np.float32) for name in self._columns}
        for start, rows in readouts:
            begin = max(start, first)
            end = max(begin, min(start + len(rows), self._taken))
            for name, column in self._columns.items():
                found[name][begin - first : end - first] = rows[begin - start : end - start, column]
        return found
