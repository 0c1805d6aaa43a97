"""Percentiles of a latency, which count the requests that never finished."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHARES = (0.5, 0.9, 0.99)


def tail_ms(latency_ms: NDArray, missed: int, share: float) -> float:
    """The least latency that `share` of the requests meet, when `missed` more never finish."""
    return _tails_ms(np.array(latency_ms), missed, (share,))[0]


class Latency(NamedTuple):
    """The mean is over finished requests, and the percentiles over all. NaN if there are none."""

    mean_ms: float = math.nan
    p50_ms: float = math.nan
    p90_ms: float = math.nan
    p99_ms: float = math.nan

    @classmethod
    def of(
        cls,
        finished_ms: NDArray,
        open_ms: NDArray | None = None,
        missed: int = 0,
        missed_ms: float = math.inf,
    ) -> "Latency":
        """`open_ms` are the waits so far of open requests, and `missed` more take `missed_ms`.

        A finished request's NaN, such as the TPOT of a one-token answer, is left out.
        """
        finished = len(finished_ms)
        each_ms = finished_ms.copy() if open_ms is None else np.concatenate((finished_ms, open_ms))
        sum_ms = float(np.add.reduce(each_ms[:finished], dtype=float))
        if math.isnan(sum_ms):
            return cls.of(finished_ms[~np.isnan(finished_ms)], open_ms, missed, missed_ms)
        if len(each_ms) + missed == 0:
            return cls()
        tails_ms = _tails_ms(each_ms, missed, _SHARES, missed_ms)
        return cls(sum_ms / finished if finished else math.nan, *tails_ms)


def _tails_ms(
    latency_ms: NDArray, missed: int, rising_shares: tuple[float, ...], missed_ms: float = math.inf
) -> list[float]:
    """Reorders `latency_ms`, only as far as it must."""
    tails_ms, below = [], 0
    for share in rising_shares:
        place = math.ceil(share * (len(latency_ms) + missed) - 1e-9) - 1
        if 0 <= place < len(latency_ms):
            latency_ms[below:].partition(place - below)
            tails_ms.append(float(latency_ms[place]))
            below = place
        else:
            tails_ms.append(missed_ms if missed else 0.0)
    return tails_ms
