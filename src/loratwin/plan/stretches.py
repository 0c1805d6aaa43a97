"""Finished requests, cut into stretches of time, each of which must meet the target."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.search.slo import Slo
from loratwin.plan.demand import Window

# A stretch with fewer requests has no p99 to speak of, so it is joined to the next.
LEAST_STRETCH_REQUESTS = 300


class Stretch(NamedTuple):
    window: Window
    requests: int
    tail_ttft_ms: float
    tpot_ms: float
    slo_ratio: float  # the larger ratio of those two to their targets


def stretches_of(requests: NDArray, slo: Slo, stretch_s: float) -> list[Stretch]:
    """`requests` are rows of `Outcome.requests`. If all stretches meet `slo`, the whole does."""
    if not len(requests):
        return []
    numbers = (requests["arrival_s"] * (1 / stretch_s)).astype(np.int32)
    counts = np.bincount(numbers)
    edges = [0, *np.cumsum(counts).tolist()]
    cuts = [0]
    for number in np.flatnonzero(counts).tolist():
        if min(edges[number] - edges[cuts[-1]], edges[-1] - edges[number]) >= (
            LEAST_STRETCH_REQUESTS
        ):
            cuts.append(number)
    order = np.argsort(numbers, kind="stable") if len(cuts) > 1 else slice(None)
    ttft_ms, tpot_ms = requests["ttft_ms"][order], requests["tpot_ms"][order]
    found = []
    for first, end in pairwise([*cuts, len(counts)]):
        rows = slice(edges[first], edges[end])
        tail = upper_tail_ms(ttft_ms[rows], slo.attainment)
        tpot = slo.judged_tpot_ms(tpot_ms[rows])
        window = Window(first * stretch_s, (end - first) * stretch_s)
        ratio = max(tail / slo.ttft_ms, tpot / slo.tpot_ms)
        found.append(Stretch(window, rows.stop - rows.start, tail, tpot, ratio))
    return found


def worst_of(stretches: list[Stretch]) -> Stretch | None:
    return max(stretches, key=lambda stretch: stretch.slo_ratio, default=None)


def upper_tail_ms(latency_ms: NDArray, share: float = 0.99) -> float:
    """Rounded up to a request, so that no other way to take the percentile gives more."""
    place = math.ceil(share * (len(latency_ms) - 1) - 1e-9)
    return float(np.partition(latency_ms, place)[place])
