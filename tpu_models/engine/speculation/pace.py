"""How many tokens to draft: as many as pay, by measured times and acceptance."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

_MEMORY = 0.95
"""What remains of the evidence on acceptance after each step that adds to it."""
_PROBE_SHARE = 0.01
"""Of the time, spent on trying a length that does not look the best."""


class _Times:
    """Recent seconds by the count of drafts. The least counts, as compiling and other programs only add."""

    def __init__(self) -> None:
        self.seen: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=4))

    def known(self, count: int) -> bool:
        return len(self.seen[count]) >= 2

    def of(self, count: int) -> float:
        """A count that is not known yet gets the time of a lower one, so that it is tried if it may pay."""
        return next((min(self.seen[lower]) for lower in range(count, -1, -1) if self.known(lower)), 0.0)


@dataclass
class _Costs:
    verifying: _Times = field(default_factory=_Times)
    proposing: _Times = field(default_factory=_Times)


class Pace:
    def __init__(self, most: int, fixed: bool) -> None:
        self.most, self.fixed = most, fixed
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        """By the batch's size, in powers of two: spare arithmetic makes drafts cheap only in small ones."""
        self._accepted = self._rejected = 0.0
        self._last, self._steady, self._upwards = 0, 0, True

    def choose(self, batch: int) -> int:
        if self.fixed:
            return self.most
        costs = self._costs[batch.bit_length()]
        if not costs.verifying.known(0):
            return 0
        rate, counts = (self._accepted + 0.5) / (self._accepted + self._rejected + 1), range(self.most + 1)
        seconds = [costs.verifying.of(count) + costs.proposing.of(count) for count in counts]
        speeds = [
            sum(rate**n for n in range(count + 1)) / (seconds[count] * (1 + 0.02 * count)) for count in counts
        ]
        best = speeds.index(max(speeds))
        other = best + 1 if best == 0 or (self._upwards and best < self.most) else best - 1
        if self._steady >= max(8, (speeds[best] / speeds[other] - 1) / _PROBE_SHARE):
            self._upwards = not self._upwards
            return other
        return best

    def verified(self, batch: int, drafted: int, accepted: int, rejected: int, seconds: float | None) -> None:
        """`rejected` counts the sequences that refused a draft. A step with prefill has no `seconds`."""
        if drafted:
            self._accepted = self._accepted * _MEMORY + accepted
            self._rejected = self._rejected * _MEMORY + rejected
        count = -(-drafted // batch)
        self._last, self._steady = count, self._steady + 1 if count == self._last else 0
        if seconds is not None:
            self._costs[batch.bit_length()].verifying.seen[count].append(seconds)

    def proposed(self, batch: int, count: int, seconds: float) -> None:
        self._costs[batch.bit_length()].proposing.seen[count].append(seconds)
