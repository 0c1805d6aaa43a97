"""The most adapters that each number of slots carries in the twin, and the best of those cells."""

import math
from bisect import bisect_left
from collections.abc import Callable
from copy import copy

import numpy as np

from loratwin.core.search.bisection import lowest_count
from loratwin.core.search.optimum import Optimum
from loratwin.core.search.steady_state import MOST_ADAPTERS, Case
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.workload import Replay
from loratwin.core.workload.requests import Requests
from loratwin.paper.general.formula import Formula, slot_ladder

# Counts are exact up to 1 / this, and within this share beyond.
PRECISION = 0.015
_COUNTS = [0]
while _COUNTS[-1] < MOST_ADAPTERS:
    _COUNTS.append(_COUNTS[-1] + max(1, int(PRECISION * _COUNTS[-1])))
# Requests are drawn for this many times the most adapters that the formula expects.
_DRAWN_TIMES = 3
# The walk over slots goes on until the adapters have fallen to this share of the most.
_FALLEN_SHARE = 0.93
_SLOTS_STRIDE = 1.45


class Frontier:
    """An adapter's requests are the same whichever others are served, so cells share their noise.

    `reshape` may change the requests once they are drawn, as into conversations.
    """

    def __init__(
        self, case: Case, seed: int, reshape: Callable[[Requests], Requests] = lambda same: same
    ) -> None:
        self.case, self._reshape = case, reshape
        self.formula = formula = Formula(case, slot_ladder(case))
        self._ladder, self._guesses = formula.slots, np.maximum(formula.adapters, 1)
        self._drawn_adapters = min(MOST_ADAPTERS, _DRAWN_TIMES * int(self._guesses.max()))
        self._draw(seed)

    def on_seed(self, seed: int) -> "Frontier":
        """With other requests of the same kind."""
        other = copy(self)
        other._draw(seed)
        return other

    def _draw(self, seed: int) -> None:
        case = self.case
        workload = case.scenario.workload(
            self._drawn_adapters, case.lengths, case.duration_s, seed, case.gap_cv
        )
        self._requests = self._reshape(workload.to_replay().requests)
        self._served_tok_s: dict[tuple[int, int], float] = {}
        self.adapters_by_slots: dict[int, int] = {}

    def requests(self, adapters: int) -> Requests:
        if adapters > self._drawn_adapters:
            raise ValueError(f"Requests were drawn for only {self._drawn_adapters} adapters.")
        return self._requests.take(np.flatnonzero(self._requests.adapter < adapters))

    def run(self, adapters: int, slots: int) -> Outcome:
        case = self.case
        traffic = Replay.of(self.requests(adapters), np.full(adapters, case.rank), case.duration_s)
        return simulate(case.profile, traffic, ServerConfig(slots, cold_start=False))

    def served_tok_s(self, adapters: int, slots: int) -> float:
        """0 if the cell misses its criterion."""
        cell = adapters, min(slots, adapters)
        if cell not in self._served_tok_s:
            outcome = self.run(*cell)
            self._served_tok_s[cell] = outcome.total_tok_s * self.case.criterion.is_met_by(outcome)
        return self._served_tok_s[cell]

    def most_adapters(self, slots: int) -> int:
        if slots not in self.adapters_by_slots:
            known = {other: most for other, most in self.adapters_by_slots.items() if most}
            guess = self._guess(slots)
            if known:
                nearest = min(known, key=lambda other: abs(math.log(other / slots)))
                guess *= known[nearest] / self._guess(nearest)
            self.adapters_by_slots[slots] = highest_count(
                lambda adapters: self.served_tok_s(adapters, slots) > 0, guess, self._drawn_adapters
            )
        return self.adapters_by_slots[slots]

    def best(self) -> Optimum | None:
        """Walk from the formula's best slots to both sides, then halve the gaps beside the best."""
        tried, most_slots = self.adapters_by_slots, self.case.most_slots
        start = int(self._ladder[self._guesses.argmax()])
        self.most_adapters(start)
        for stride in (_SLOTS_STRIDE, 1 / _SLOTS_STRIDE):
            slots = start
            while (following := _next_slots(slots, stride, most_slots)) != slots:
                if following > slots >= tried[slots]:
                    break  # every adapter has a slot already
                slots = following
                if self.most_adapters(slots) < _FALLEN_SHARE * max(tried.values()):
                    break
        peak = max(sorted(tried), key=tried.__getitem__)
        for stride in (_SLOTS_STRIDE**0.5, _SLOTS_STRIDE**-0.5):
            self.most_adapters(_next_slots(peak, stride, most_slots))
        cells = [(most, min(slots, most)) for slots, most in sorted(tried.items()) if most]
        if not cells:
            return None
        cell = max(cells, key=lambda cell: self._served_tok_s[cell])
        return Optimum(*cell, self.run(*cell))

    def _guess(self, slots: int) -> float:
        return float(np.interp(slots, self._ladder, self._guesses))


def _next_slots(slots: int, stride: float, most: int) -> int:
    rounded = math.ceil(slots * stride) if stride > 1 else math.floor(slots * stride)
    return min(max(rounded, 1), most)


def highest_count(fits: Callable[[int], bool], guess: float, most: int) -> int:
    """To `PRECISION`, and 0 if even 1 does not fit."""
    counts = [*_COUNTS[: bisect_left(_COUNTS, most)], most]
    start = bisect_left(counts, min(guess, most))
    # Places are counted from the guess, so that the search begins with short strides.
    last = len(counts) - 1 - start
    failing = lowest_count(lambda place: not fits(counts[start + place]), 1 - start, 0, last)
    return most if failing is None else counts[start + failing - 1]
