"""The accepted cell with the highest throughput."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from loratwin.core.profile import Profile, StepShape
from loratwin.core.profile.margin import margin_of
from loratwin.core.search.criteria import Criterion, Rerun, ServedShare, rerun_of
from loratwin.core.search.grid import PAPER_GRID, Grid
from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome
from loratwin.core.twin.metrics import offered_load
from loratwin.core.workload import Scenario

# Cells this close to the best throughput tie, since another seed would reorder them.
TIE_SHARE = 0.005
_PAPERS_RULE = ServedShare()
# In a step with the tokens of this many requests, one more adds only the cost of its own.
_BUSY_REQUESTS = 1000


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
    cells = _Cells(profile, scenario, grid, criterion, duration_s, seed)
    cells.reruns = reruns or cells.reruns
    rows = [adapters for adapters in grid.adapters if cells.slots_for(adapters)]
    start = sum(
        adapters <= first_adapters if first_adapters else cells.is_likely_served(adapters)
        for adapters in rows[1:]
    )
    for adapters in rows[start:]:
        cells.try_row(adapters)
    for adapters in reversed(rows[:start]):
        if cells.accepted and cells.offered_tok_s(adapters) < _tie_floor(cells.accepted):
            break
        cells.try_row(adapters)
    return _safest_of_best(cells.accepted)


def best_cell_exhaustive(
    profile: Profile,
    scenario: Scenario,
    grid: Grid = PAPER_GRID,
    criterion: Criterion = _PAPERS_RULE,
    duration_s: float = 3600.0,
    seed: int = 0,
) -> Optimum | None:
    """`best_cell` without pruning, to check it against."""
    cells = _Cells(profile, scenario, grid, criterion, duration_s, seed)
    for adapters in grid.adapters:
        for slots in cells.slots_for(adapters):
            cells.try_cell(adapters, slots)
    return _safest_of_best(cells.accepted)


class _Cells:
    """The cells of one scenario that have been simulated."""

    def __init__(
        self,
        profile: Profile,
        scenario: Scenario,
        grid: Grid,
        criterion: Criterion,
        duration_s: float,
        seed: int,
    ) -> None:
        self._profile, self._scenario, self._criterion = profile, scenario, criterion
        self._duration_s, self._seed = duration_s, seed
        self._slots = [slots for slots in grid.slots if profile.starts(slots, max(scenario.ranks))]
        self.reruns: Callable[[int, int], Rerun] = partial(
            rerun_of, profile, scenario, duration_s=duration_s, seed=seed
        )
        self._failed: list[tuple[int, int]] = []
        self.accepted: list[Optimum] = []

    def slots_for(self, adapters: int) -> list[int]:
        return [slots for slots in self._slots if slots <= adapters]

    def try_row(self, adapters: int) -> None:
        for slots in self.slots_for(adapters):
            if not any(
                fewer < adapters and its_slots == min(slots, fewer)
                for fewer, its_slots in self._failed
            ):
                self.try_cell(adapters, slots)

    def try_cell(self, adapters: int, slots: int) -> None:
        rerun = self.reruns(adapters, slots)
        outcome = rerun(1, 0)
        if self._criterion.accepts(outcome, rerun):
            self.accepted.append(Optimum(adapters, slots, outcome))
        else:
            self._failed.append((adapters, slots))

    def offered_tok_s(self, adapters: int) -> float:
        lengths = self._profile.lengths
        workload = self._scenario.workload(adapters, lengths, self._duration_s, self._seed)
        return offered_load(workload)[1] / self._duration_s

    def is_likely_served(self, adapters: int) -> bool:
        """A guess from the cost of tokens alone. It only says where the search starts."""
        profile, lengths = self._profile, self._profile.request_lengths
        slots, prompt = min(adapters, self._slots[-1]) / 2, lengths.mean_prompt_tokens

        def step_ms(requests: int) -> float:
            tokens = requests * lengths.mean_output_tokens, requests * prompt
            pairs = requests * profile.prompt_pairs(prompt)
            return profile.step_ms(StepShape(slots, 0, *tokens, prefill_pairs=pairs))

        request_ms = step_ms(_BUSY_REQUESTS + 1) - step_ms(_BUSY_REQUESTS)
        rates = self._scenario.rates_per_s
        return adapters * sum(rates) / len(rates) * request_ms < 700


def _tie_floor(cells: Iterable[Optimum]) -> float:
    return (1 - TIE_SHARE) * max(cell.outcome.total_tok_s for cell in cells)


def _safest_of_best(accepted: list[Optimum]) -> Optimum | None:
    if not accepted:
        return None
    floor_tok_s = _tie_floor(accepted)
    return min((cell for cell in accepted if cell.outcome.total_tok_s >= floor_tok_s), key=_risk)


def _risk(cell: Optimum) -> tuple[int, float, int]:
    p99_ms = cell.outcome.ttft.p99_ms
    return cell.adapters, math.inf if math.isnan(p99_ms) else p99_ms, cell.slots
