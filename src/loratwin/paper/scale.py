"""How a testbed's capacity compares with that of the paper's H100s."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from loratwin.core.profile import Profile
from loratwin.core.profile.memory import SLOT_RANKS
from loratwin.core.search.optimum import PAPER_GRID, Grid
from loratwin.core.search.steady_state import BUSY_BATCH, MeanRequest

# Between the figures of the paper's two testbeds, for which its grid was chosen.
_H100_SLOTS, _H100_REQ_S = 640, 24.0
# Past this, a sweep takes too long and a run has too many requests.
_MAX_FACTOR = 4.0
# The paper's grid starts at 16 and ends at 384, which this turns into 1 and 6.
_MIN_COUNT_FACTOR = 1 / 64


@dataclass(frozen=True)
class Scale:
    """What turns values chosen for the paper's H100s into values for another testbed."""

    count_factor: float = 1.0  # for adapters and slots
    rate_factor: float = 1.0  # for the rate of one adapter

    def count(self, count: int) -> int:
        return max(1, round(count * self.count_factor))

    def counts(self, counts: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(set(map(self.count, counts))))

    def rates_per_s(self, rates_per_s: Iterable[float]) -> tuple[float, ...]:
        return tuple(rate * self.rate_factor for rate in rates_per_s)


def scale_for(profile: Profile) -> Scale:
    """Counts follow the useful slots, and rates then load the server as they load an H100."""
    memory, request, rank = profile.memory, MeanRequest(profile, profile.lengths), SLOT_RANKS[0]
    spare_tokens = memory.kv_tokens_without_slots - profile.tokens_to_start()
    fitting = spare_tokens / memory.slot_tokens(rank) if memory.slot_tokens(rank) else math.inf
    # No more than fit in memory at the lowest rank, or than requests that can run at once.
    useful_slots = max(1.0, min(fitting, request.largest_batch()))
    capacity_per_s = request.capacity_per_s(max(1.0, min(useful_slots, BUSY_BATCH) / 8), rank)
    count_factor = max(_snapped(useful_slots / _H100_SLOTS), _MIN_COUNT_FACTOR)
    return Scale(count_factor, _snapped(capacity_per_s / _H100_REQ_S) / count_factor)


def grid_for(profile: Profile) -> Grid:
    """The paper's grid, scaled to the testbed's capacity."""
    scale = scale_for(profile)
    return Grid(scale.counts(PAPER_GRID.adapters), scale.counts(PAPER_GRID.slots))


def _snapped(ratio: float) -> float:
    """A power of two, and 1 within a factor of two, so that calibrating again keeps the grid."""
    return 1.0 if 0.5 < ratio < 2 else min(2.0 ** round(math.log2(ratio)), _MAX_FACTOR)
