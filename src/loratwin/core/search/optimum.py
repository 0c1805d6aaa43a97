"""The cell of a grid with the highest throughput, among those that meet a criterion."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from loratwin.core.errors import InputError, require_whole
from loratwin.core.profile import Profile
from loratwin.core.profile.margin import margin_of
from loratwin.core.search.criteria import Criterion, Rerun, ServedShare, rerun_of
from loratwin.core.search.slo import Slo
from loratwin.core.search.steady_state import MeanRequest
from loratwin.core.twin import Outcome
from loratwin.core.twin.metrics import offered_load
from loratwin.core.workload import Scenario
from loratwin.core.workload.requests import MAX_ADAPTERS

# Cells this close to the best throughput tie, since another seed would reorder them.
TIE_SHARE = 0.005
_PAPERS_RULE = ServedShare()


@dataclass(frozen=True)
class Grid:
    """The values of N and G to try. Its cells are the pairs with G ≤ N."""

    adapters: tuple[int, ...]
    slots: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in ("adapters", "slots"):
            values = getattr(self, name)
            for value in values:
                require_whole(f"A value of the grid's {name}", value, 1, MAX_ADAPTERS)
            object.__setattr__(self, name, tuple(sorted({int(value) for value in values})))
        if not (self.adapters and self.slots and self.slots[0] <= self.adapters[-1]):
            raise InputError("The grid has no cell with slots ≤ adapters. Add smaller slots.")


_PAPER_STEPS = (16, 32, 64, 96, 128, 160, 192, 256, 320, 384)
PAPER_GRID = Grid(adapters=_PAPER_STEPS, slots=_PAPER_STEPS)


@dataclass(frozen=True)
class Optimum:
    adapters: int
    slots: int
    outcome: Outcome


def best_cell(
    profile: Profile,
    scenario: Scenario,
    grid: Grid = PAPER_GRID,
    criterion: Criterion = _PAPERS_RULE,
    duration_s: float = 3600.0,
    seed: int = 0,
    *,
    slower: float | None = None,
    reruns: Callable[[int, int], Rerun] | None = None,
    first_adapters: int | None = None,
) -> Optimum | None:
    """The best cell that `criterion` accepts, or None if it accepts none.

    Among ties the safer cell wins: the fewest adapters, then the lowest p99 TTFT, then the fewest
    slots. Two rules prune the grid. Adding adapters never rescues a failing cell, and a row that
    is offered less than the best throughput so far cannot win.

    Cells are simulated on a server that is `slower` than the profile. By default, that is the
    profile's own margin for a latency target, and 0 for the paper's rule. `reruns` replaces how a
    cell is simulated, and `first_adapters` where the search starts.
    """
    if slower is not None or isinstance(criterion, Slo):
        profile = profile.slowed(margin_of(profile, True, slower).slower)
    reruns = reruns or partial(rerun_of, profile, scenario, duration_s=duration_s, seed=seed)
    starting = [slots for slots in grid.slots if profile.starts(slots, max(scenario.ranks))]
    if not starting:
        return None
    accepted: list[Optimum] = []
    failed: list[tuple[int, int]] = []

    def try_row(adapters: int) -> None:
        for slots in starting:
            if slots > adapters or any(n < adapters and g == min(slots, n) for n, g in failed):
                continue
            rerun = reruns(adapters, slots)
            if criterion.accepts(outcome := rerun(1, 0), rerun):
                accepted.append(Optimum(adapters, slots, outcome))
            else:
                failed.append((adapters, slots))

    rows = [adapters for adapters in grid.adapters if adapters >= starting[0]]
    first_adapters = first_adapters or _likely_adapters(profile, scenario, starting[0])
    start = sum(adapters <= first_adapters for adapters in rows[1:])
    for adapters in rows[start:]:
        try_row(adapters)
    for adapters in reversed(rows[:start]):
        workload = scenario.workload(adapters, profile.lengths, duration_s, seed)
        if accepted and offered_load(workload)[1] / duration_s < _tie_floor(accepted):
            break
        try_row(adapters)
    if not accepted:
        return None
    floor_tok_s = _tie_floor(accepted)
    return min((cell for cell in accepted if cell.outcome.total_tok_s >= floor_tok_s), key=_risk)


def _likely_adapters(profile: Profile, scenario: Scenario, slots: int) -> int:
    """As many as load a busy server fully. It only says where the search starts."""
    request = MeanRequest(profile, profile.lengths)
    return int(request.capacity_per_s(slots, max(scenario.ranks)) / fmean(scenario.rates_per_s))


def _tie_floor(cells: Iterable[Optimum]) -> float:
    return (1 - TIE_SHARE) * max(cell.outcome.total_tok_s for cell in cells)


def _risk(cell: Optimum) -> tuple[int, float, int]:
    p99_ms = cell.outcome.ttft.p99_ms
    return cell.adapters, math.inf if math.isnan(p99_ms) else p99_ms, cell.slots
