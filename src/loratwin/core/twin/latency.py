"""Percentiles of a latency, which count the requests that never finished."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.compiled import kernel, uint64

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
    def of(cls, latency_ms: NDArray) -> "Latency":
        """Of finished requests. A NaN, such as the TPOT of a one-token answer, is left out."""
        return cls.of_column(np.array(latency_ms, np.float32).reshape(-1, 1), 0)

    @classmethod
    def of_column(
        cls, table: NDArray, column: int, open_ms: Any = (), missed: int = 0, missed_ms: float = 0
    ) -> "Latency":
        """With the waits so far of open requests, and `missed` more that take `missed_ms`."""
        each_ms = np.empty(len(table) + len(open_ms), np.float32)
        finished, sum_ms = _gather(table, column, each_ms)
        each_ms = each_ms[: finished + len(open_ms)]
        each_ms[finished:] = open_ms
        if len(each_ms) + missed == 0:
            return cls()
        tails_ms = _tails_ms(each_ms, missed, _SHARES, missed_ms)
        return cls(sum_ms / finished if finished else math.nan, *tails_ms)


@kernel
def _gather(table: NDArray, column: int, each_ms: NDArray) -> tuple[int, float]:
    """Copy all but NaN from a column. Returns their count and sum."""
    count, sum_ms = 0, 0.0
    for row in range(len(table)):
        value = table[row, uint64(column)]
        if value == value:
            each_ms[uint64(count)] = value
            count, sum_ms = count + 1, sum_ms + value
    return count, sum_ms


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
