"""A latency target, and how a run measures up to it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.errors import require_between
from loratwin.search.criteria import Rerun
from loratwin.twin import Outcome

DEFAULT_TTFT_MS, DEFAULT_TPOT_MS, DEFAULT_HEADROOM = 2000.0, 100.0, 0.2
# Requests that arrive in this last share of a timed run have no fair chance to finish.
_COOL_DOWN_SHARE = 0.05


class Assessment(NamedTuple):
    tail_ttft_ms: float  # infinite if too many requests never finish
    tpot_ms: float
    is_stable: bool
    # The largest ratio of a figure to its target: the run passes at 1 or less.
    strain: float


@dataclass(frozen=True)
class Slo:
    """`attainment` of all requests start within `ttft_ms`, mean TPOT is within `tpot_ms`, and the
    queue is stable, all with `headroom` more traffic. With `tpot_is_tail`, TPOT too is judged at
    `attainment`.
    """

    ttft_ms: float = DEFAULT_TTFT_MS
    tpot_ms: float = DEFAULT_TPOT_MS
    headroom: float = DEFAULT_HEADROOM
    attainment: float = 0.99
    tpot_is_tail: bool = False

    def __post_init__(self) -> None:
        require_between("The TTFT target in ms", self.ttft_ms, 1, 86_400_000)
        require_between("The TPOT target in ms", self.tpot_ms, 0.1, 3_600_000)
        require_between("The headroom in %", 100 * self.headroom, 0, 1000)
        require_between("attainment", self.attainment, 0.5, 1)

    def accepts(self, outcome: Outcome, rerun: Rerun) -> bool:
        """A queue near its limit is erratic, so the target must hold on three seeds."""
        return self.is_met_by(outcome) and all(
            self.is_met_by(rerun(1 + self.headroom, seed_offset)) for seed_offset in (1, 2)
        )

    def is_met_by(self, outcome: Outcome) -> bool:
        return self.assess(outcome).strain <= 1

    def assess(self, outcome: Outcome) -> Assessment:
        if outcome.status == "no_memory":
            return Assessment(math.inf, math.inf, False, math.inf)
        requests = outcome.requests
        judged_until_s = (1 - _COOL_DOWN_SHARE) * outcome.duration_s
        missed = outcome.turned_away + int((outcome.open_arrival_s < judged_until_s).sum())
        ttft_ms = tail_ms(requests["ttft_ms"], missed, self.attainment)
        if self.tpot_is_tail:
            tpot_ms = tail_ms(np.nan_to_num(requests["tpot_ms"]), missed, self.attainment)
        else:
            known_ms = requests["tpot_ms"][~np.isnan(requests["tpot_ms"])]
            tpot_ms = float(known_ms.mean()) if len(known_ms) else 0.0
        growth = self._queue_growth(requests)
        strain = max(ttft_ms / self.ttft_ms, tpot_ms / self.tpot_ms, growth if growth > 1 else 0)
        return Assessment(ttft_ms, tpot_ms, growth <= 1, strain)

    def _queue_growth(self, requests: NDArray) -> float:
        """Over 1 if the queue grows. Steady growth makes the second half wait 3 times as long."""
        arrival_s, ttft_ms = requests["arrival_s"], requests["ttft_ms"]
        is_late = arrival_s > (arrival_s.mean() if len(arrival_s) else 0)
        if is_late.all() or not is_late.any():
            return 0.0
        return float(ttft_ms[is_late].mean() / (2 * ttft_ms[~is_late].mean() + self.ttft_ms / 10))


def tail_ms(latency_ms: NDArray, missed: int, share: float) -> float:
    """The latency that `share` of the requests meet, when `missed` more never finish."""
    needed = math.ceil(share * (len(latency_ms) + missed) - 1e-9)
    if needed > len(latency_ms):
        return math.inf
    return float(np.partition(latency_ms, needed - 1)[needed - 1]) if needed else 0.0
