"""One server's flags, held against its share of the whole log.

The search sees only each server's busiest stretch. Another stretch can have less work and still
need more slots or more KV cache.
"""

import math
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from loratwin.plan.demand import Group
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.search.slo import Slo, tail_ms
from loratwin.twin import Outcome

# A stretch with fewer requests has no p99 to speak of, so it is joined to the next.
LEAST_STRETCH_REQUESTS = 300
_SLOT_RATIO, _SAFER = 1.25, 1.12


class WholeLog:
    def __init__(self, evaluator: GpuEvaluator) -> None:
        self._evaluator = evaluator
        self.slo_ratio = cache(self.slo_ratio)  # type: ignore[method-assign]

    def slo_ratio(self, group: Group, slots: int, load: float) -> float:
        """The largest ratio of a figure to its target, in any stretch."""
        evaluator, demand = self._evaluator, self._evaluator.demand
        outcomes = (evaluator.run_replay(part, slots) for part in demand.whole_log(group, load))
        ratios = (_worst_ratio(each, evaluator.slo, demand.window_s / load) for each in outcomes)
        return max(ratios, default=0.0)

    def holds(self, group: Group, slots: int, with_headroom: bool = True) -> bool:
        loads = (1 + with_headroom * self._evaluator.slo.headroom, 1.0)
        return all(self.slo_ratio(group, slots, load) <= 1 for load in loads)

    def mended_slots(self, group: Group, slots: int) -> int:
        """At least `slots`: enough for the headroom if any are, or else for the log as it is."""
        most = self._evaluator.most_slots(group)
        counts = [slots]
        while counts[-1] < most:
            counts.append(min(most, math.ceil(counts[-1] * _SLOT_RATIO)))
        for with_headroom, count in product((True, False), counts):
            if self.holds(group, count, with_headroom):
                # Just below the first that holds lies a cliff.
                safer = min(most, math.ceil(count * _SAFER))
                return safer if count > slots and self.holds(group, safer, with_headroom) else count
        return slots


def _worst_ratio(outcome: Outcome, slo: Slo, stretch_s: float) -> float:
    if outcome.status == "no_memory" or outcome.unfinished:
        return math.inf
    requests = outcome.requests[np.argsort(outcome.requests["arrival_s"], kind="stable")]
    stretches = np.split(requests, _cuts(requests["arrival_s"], stretch_s))
    return max(_ratio(each, slo) for each in (requests, *stretches))


def _cuts(arrival_s: NDArray, stretch_s: float) -> list[int]:
    cuts = [0]
    for row in (np.flatnonzero(np.diff(arrival_s // stretch_s)) + 1).tolist():
        if min(row - cuts[-1], len(arrival_s) - row) >= LEAST_STRETCH_REQUESTS:
            cuts.append(row)
    return cuts[1:]


def _ratio(requests: NDArray, slo: Slo) -> float:
    ttft_ms = tail_ms(requests["ttft_ms"], 0, slo.attainment)
    return max(ttft_ms / slo.ttft_ms, slo.judged_tpot_ms(requests) / slo.tpot_ms)
