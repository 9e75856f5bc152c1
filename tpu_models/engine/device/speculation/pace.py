"""Choosing how many tokens to draft, from measured step times and the acceptance rate."""

from collections import defaultdict, deque
from statistics import median_low

_MEMORY = 0.98
"""What remains of the evidence on acceptance after each step that adds to it."""
_PROBE_SHARE = 0.01
"""Of the time, spent on trying a length that does not look the best."""
_LEAST_COST = 0.05
"""Of drafting at all, beside a plain step: the next step must then wait for the host."""


class _Times:
    """Recent seconds from one step's tokens to the next's, by the count of drafts that were made between."""

    def __init__(self) -> None:
        self.seen: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))

    def known(self, count: int) -> bool:
        return len(self.seen[count]) >= 3

    def of(self, count: int) -> float:
        """A count that is not known yet gets the time of a lower one, so that it is tried if it may pay."""
        return median_low(self.seen[next(lower for lower in range(count, -1, -1) if self.known(lower))])


class Pace:
    def __init__(self, max_drafts: int, fixed: bool) -> None:
        self.max_drafts = max_drafts
        self.fixed = fixed
        self._times: defaultdict[int, _Times] = defaultdict(_Times)
        """By the batch's size, in powers of two: spare arithmetic makes drafts cheap only in small ones."""
        self._accepted = self._rejected = 0.0
        self._last = 0
        self._steady = 0
        self._upwards = True

    def choose(self, batch: int) -> int:
        if self.fixed:
            return self.max_drafts
        times = self._times[batch.bit_length()]
        if not times.known(0):
            return 0
        rate = (self._accepted + 0.5) / (self._accepted + self._rejected + 1)
        counts = range(self.max_drafts + 1)
        # Times are from different moments, and a lucky one must not make a draft look cheaper than none.
        plain = times.of(0)
        seconds = [plain, *(max(times.of(count), plain * (1 + _LEAST_COST)) for count in counts[1:])]
        speeds = [
            sum(rate**n for n in range(count + 1)) / (seconds[count] * (1 + 0.01 * count)) for count in counts
        ]
        best = speeds.index(max(speeds))
        other = best + 1 if best == 0 or (self._upwards and best < self.max_drafts) else best - 1
        if self._steady >= max(8, (speeds[best] / speeds[other] - 1) / _PROBE_SHARE):
            self._upwards = not self._upwards
            self._steady = 0
            return other
        return best

    def verified(self, batch: int, drafted: int, accepted: int, rejected: int, seconds: float | None) -> None:
        """`rejected` counts the sequences that refused a draft. A step with prefill has no `seconds`."""
        if drafted:
            self._accepted = self._accepted * _MEMORY + accepted
            self._rejected = self._rejected * _MEMORY + rejected
        count = -(-drafted // batch)
        self._steady = self._steady + 1 if count == self._last else 0
        self._last = count
        if seconds is not None:
            self._times[batch.bit_length()].seen[count].append(seconds)
