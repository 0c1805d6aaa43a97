"""Which of a pool's replicas serve at each time of the day."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Timetable(NamedTuple):
    """It repeats every day. Times count from the start of the log, and periods from midnight."""

    period_s: float
    clock_s: float  # the time of day at which the log starts
    resting: tuple[int, ...]  # how many replicas are off in each period

    def periods_at(self, times_s: NDArray) -> NDArray:
        return ((times_s + self.clock_s) // self.period_s).astype(int) % len(self.resting)

    def starts_s(self, from_s: float, until_s: float) -> NDArray:
        """Of every period that overlaps this time."""
        first, last = ((each + self.clock_s) // self.period_s for each in (from_s, until_s))
        return np.arange(first, last + 1) * self.period_s - self.clock_s

    def shifts_s(self, replicas: int, from_s: float, until_s: float) -> list[tuple[float, float]]:
        """Counted from `from_s`. A replica that comes back is a new one, with cold caches."""
        starts_s = self.starts_s(from_s, until_s)
        counts = replicas - np.array(self.resting)[self.periods_at(starts_s + self.period_s / 2)]
        edges_s = np.array([0, *(starts_s[1:] - from_s), np.inf])
        changes = [
            edges_s[np.flatnonzero(np.diff(counts > level, prepend=False, append=False))].tolist()
            for level in range(counts.max())
        ]
        return [shift for own in changes for shift in zip(own[::2], own[1::2], strict=True)]
