"""The mean and exact percentiles of a latency, without sorting it all."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.compiled import inlined, int64, kernel, uint64

_SHARES = (0.5, 0.9, 0.99)
# The bits of a positive float are in its order. Their top 16 give 128 bins for each doubling, and
# those from 1/16 ms to three days are told apart. The last bin is for NaN.
_BINS, _FIRST_BIN = 32 * 128, (127 - 4) * 128


class Latency(NamedTuple):
    """Over finished requests, as vLLM's benchmark reports it; NaN if there are none."""

    mean_ms: float = math.nan
    p50_ms: float = math.nan
    p90_ms: float = math.nan
    p99_ms: float = math.nan

    @classmethod
    def of(cls, latency_ms: NDArray) -> "Latency":
        """NaN entries, such as the TPOT of a one-token answer, are left out."""
        latency_ms = np.asarray(latency_ms)
        candidates = np.empty(len(latency_ms) + 1, latency_ms.dtype)
        bins, places = np.empty(len(latency_ms), np.uint16), np.empty(len(_SHARES))
        counts = np.zeros(_BINS + 1, np.uint32)
        mean_ms, count = _gather_candidates(latency_ms, bins, counts, candidates, places)
        if count == 0:
            return cls()
        ordered = candidates[:count]
        ordered.sort()
        return cls(mean_ms, *[_between(ordered, place) for place in places.tolist()])


def _between(ordered: NDArray, place: float) -> float:
    below, above = ordered.item(int(place)), ordered.item(math.ceil(place))
    return below + (above - below) * (place % 1)


@kernel
def _gather_candidates(
    latency_ms: NDArray, bins: NDArray, counts: NDArray, candidates: NDArray, places: NDArray
) -> tuple[float, int]:
    """Keep the values in the bins of the percentiles, and find each one's place among those.

    Returns the mean, and how many were kept.
    """
    sum_ms = 0.0
    for row in range(len(latency_ms)):
        value = latency_ms[row]
        if value == value:
            top_bits = int64(np.float32(value).view(np.int32)) >> 16
            number = np.uint16(min(max(top_bits - _FIRST_BIN, 0), _BINS - 1))
            sum_ms += value
        else:
            number = np.uint16(_BINS)
        bins[row] = number
        counts[number] += 1
    count, kept = len(latency_ms) - int64(counts[_BINS]), 0
    if count == 0:
        return math.nan, 0
    _mark_bins(counts, count, places)
    for row in range(len(latency_ms)):
        candidates[uint64(kept)] = latency_ms[row]
        kept += counts[bins[row]]
    return sum_ms / count, kept


@inlined
def _mark_bins(counts: NDArray, count: int, places: NDArray) -> None:
    """Turn `counts` into 1 for a bin that holds a neighbour of a percentile, and else 0."""
    number = passed = dropped = 0
    for i in range(len(_SHARES)):
        place = _SHARES[i] * (count - 1)
        while passed <= math.ceil(place):
            inside = int64(counts[number])
            passed += inside
            counts[number] = is_kept = passed > int(place)
            dropped += 0 if is_kept else inside
            number += 1
        places[i] = place - dropped
    for later in range(number, len(counts)):
        counts[later] = 0
