"""The cells and the scenarios that a sweep covers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement

from loratwin.core.errors import InputError, require_whole
from loratwin.core.profile import Profile
from loratwin.core.search.scale import scale_for
from loratwin.core.workload import Scenario
from loratwin.core.workload.requests import MAX_ADAPTERS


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


def grid_for(profile: Profile) -> Grid:
    """The paper's grid, scaled to the testbed's capacity."""
    scale = scale_for(profile)
    return Grid(scale.counts(PAPER_GRID.adapters), scale.counts(PAPER_GRID.slots))


def scenario_grid(rates_per_s: Iterable[float], ranks: Iterable[int]) -> list[Scenario]:
    """Every three different rates, with every three ranks, equal or not."""
    rank_triples = list(combinations_with_replacement(sorted(set(ranks)), 3))
    rate_triples = combinations(sorted(set(rates_per_s), reverse=True), 3)
    return [Scenario(rates, triple) for rates in rate_triples for triple in rank_triples]
