"""Finished requests, seen through a stretch of time that slides over the log."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.search.slo import Slo
from loratwin.core.twin.latency import tail_ms

# A stretch with fewer requests has no p99 to speak of, so it is lengthened until it has them.
LEAST_STRETCH_REQUESTS = 300
# So many stray requests before or after a log do not lengthen it.
_STRAYS = 3


class Finished(NamedTuple):
    """Requests in order of arrival, with the log's own times and adapters."""

    arrival_s: NDArray
    adapter: NDArray
    ttft_ms: NDArray
    tpot_ms: NDArray

    @classmethod
    def merged(cls, parts: list["Finished"]) -> "Finished":
        if len(parts) == 1:
            return parts[0]
        columns = list(map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(columns[0], kind="stable")
        return cls._make(columns).take(order)

    def take(self, rows: slice | NDArray) -> "Finished":
        return Finished._make(column[rows] for column in self)


class Stretch(NamedTuple):
    slo_ratio: float  # the larger ratio of its two latencies to their targets
    start_s: float
    end_s: float
    requests: int
    tail_ttft_ms: float
    tpot_ms: float
    adapters: tuple[int, ...] = ()  # if it is of their requests alone
    tier: int = 0


def worst_stretches(finished: Finished, slo: Slo, stretch_s: float) -> list[Stretch]:
    """The whole, and of all the stretches that begin at a request, the worst in each latency."""
    arrival_s, count = finished.arrival_s, len(finished.arrival_s)
    if not count:
        return []
    whole = _stretch(finished, slo, 0, count)
    last = min(
        count - LEAST_STRETCH_REQUESTS, arrival_s.searchsorted(arrival_s[~_STRAYS:][0] - stretch_s)
    )
    if last <= _STRAYS:
        return [whole]
    firsts = np.arange(_STRAYS, last + 1)
    ends = arrival_s.searchsorted(arrival_s[_STRAYS : last + 1] + stretch_s)
    ends = np.maximum(ends, firsts + LEAST_STRETCH_REQUESTS)

    def sums(values: NDArray) -> NDArray:
        totals = np.zeros(count + 1, np.result_type(values, np.int32))
        np.cumsum(values, dtype=totals.dtype, out=totals[1:])
        return totals[ends] - totals[_STRAYS : last + 1]

    is_known = ~np.isnan(finished.tpot_ms)
    place = (sums(np.where(is_known, finished.tpot_ms, 0)) / np.maximum(1, sums(is_known))).argmax()
    by_ttft = by_tpot = _stretch(finished, slo, firsts[place], ends[place], stretch_s)
    may_be_late = ((1 - slo.attainment) * (ends - firsts) + 1e-6).astype(np.int32)
    # A stretch has a longer tail than another if too many of its requests exceed the other's.
    while (excess := sums(finished.ttft_ms > by_ttft.tail_ttft_ms) - may_be_late).max() > 0:
        place = excess.argmax()
        by_ttft = _stretch(finished, slo, firsts[place], ends[place], stretch_s)
    return [whole, by_ttft, by_tpot]


def stretches_in_turn(finished: Finished, slo: Slo, stretch_s: float) -> list[Stretch]:
    """One after another, to be drawn. The last takes any remainder."""
    arrival_s, found, first = finished.arrival_s, [], 0
    while first < len(arrival_s):
        end = int(arrival_s.searchsorted(arrival_s[first] + stretch_s))
        end = max(end, first + LEAST_STRETCH_REQUESTS)
        end = end if len(arrival_s) - end >= LEAST_STRETCH_REQUESTS else len(arrival_s)
        found.append(_stretch(finished, slo, first, end))
        first = end
    return found


def slo_ratio(slo: Slo, ttft_ms: NDArray, tpot_ms: NDArray) -> tuple[float, float, float]:
    """With the two figures that it is of."""
    figures = tail_ms(ttft_ms, 0, slo.attainment), slo.judged_tpot_ms(tpot_ms)
    return max(figures[0] / slo.ttft_ms, figures[1] / slo.tpot_ms), *figures


def _stretch(finished: Finished, slo: Slo, first: int, end: int, least_s: float = 0) -> Stretch:
    ratio, ttft_ms, tpot_ms = slo_ratio(
        slo, finished.ttft_ms[first:end], finished.tpot_ms[first:end]
    )
    start_s, last_s = finished.arrival_s[[first, end - 1]].tolist()
    end_s = max(start_s + least_s, math.nextafter(last_s, math.inf))
    return Stretch(ratio, start_s, end_s, int(end - first), ttft_ms, tpot_ms)
