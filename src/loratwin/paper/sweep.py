"""The paper's sweep: its scenarios, and the best cell of each as its label."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations, combinations_with_replacement

import pandas as pd

from loratwin.core.profile import Profile, slot_rank
from loratwin.core.search.criteria import Criterion, ServedShare
from loratwin.core.search.optimum import PAPER_GRID, Grid, Optimum, best_cell
from loratwin.core.workload import Scenario

_COLUMNS = ["rates", "ranks", "feasible", "adapters", "slots", "total_tok_s", "p99_ttft_ms"]


def scenario_grid(rates_per_s: Iterable[float], ranks: Iterable[int]) -> list[Scenario]:
    """Every three different rates, with every three ranks, equal or not."""
    rank_triples = list(combinations_with_replacement(sorted(set(ranks)), 3))
    rate_triples = combinations(sorted(set(rates_per_s), reverse=True), 3)
    return [Scenario(rates, triple) for rates in rate_triples for triple in rank_triples]


def label_scenarios(
    profile: Profile,
    scenarios: Iterable[Scenario],
    grid: Grid = PAPER_GRID,
    criterion: Criterion | None = None,
    duration_s: float = 3600.0,
    seed: int = 0,
) -> pd.DataFrame:
    """A row for each scenario. One with no accepted cell has `feasible` false and no figures."""
    criterion = criterion or ServedShare()
    labels: dict[Scenario, dict] = {}
    rows = []
    for scenario in scenarios:
        twin = _equivalent(profile, scenario)
        if twin not in labels:
            labels[twin] = _label(
                best_cell(profile, twin, grid, criterion, duration_s, seed, slower=0)
            )
        rows.append({"rates": scenario.rates_text, "ranks": scenario.ranks_text, **labels[twin]})
    return pd.DataFrame(rows, columns=_COLUMNS)


def _equivalent(profile: Profile, scenario: Scenario) -> Scenario:
    """Slots and kernels work at the largest rank, so the others can matter only through loads."""
    if profile.load.cpu_rank_ms:
        return scenario
    return replace(scenario, ranks=(slot_rank(max(scenario.ranks)),))


def _label(optimum: Optimum | None) -> dict:
    if optimum is None:
        return {"feasible": False}
    return {
        "feasible": True,
        "adapters": optimum.adapters,
        "slots": optimum.slots,
        "total_tok_s": optimum.outcome.total_tok_s,
        "p99_ttft_ms": optimum.outcome.ttft.p99_ms,
    }
