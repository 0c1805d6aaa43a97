import random
from itertools import product

import pytest
from support.toy import LLAMA, QWEN

from loratwin.core.profile import load_profile
from loratwin.core.search.optimum import PAPER_GRID, TIE_SHARE, Grid, best_cell
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.paper.sweep import label_scenarios, scenario_grid

RATES = (3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125)
SCENARIOS = scenario_grid(RATES, (8, 16, 32))


def test_the_papers_grid_has_1200_scenarios():
    assert len(set(SCENARIOS)) == 1200


def best_of_every_cell(profile, scenario, duration_s):
    outcomes = {
        (adapters, slots): simulate_scenario(profile, scenario, adapters, slots, duration_s)
        for adapters, slots in product(PAPER_GRID.adapters, PAPER_GRID.slots)
        if slots <= adapters
    }
    served = {cell: outcome for cell, outcome in outcomes.items() if outcome.status == "ok"}
    floor_tok_s = (1 - TIE_SHARE) * max(outcome.total_tok_s for outcome in served.values())
    tied = [cell for cell in served if served[cell].total_tok_s >= floor_tok_s]
    cell = min(tied, key=lambda cell: (cell[0], served[cell].ttft.p99_ms))
    return *cell, served[cell].total_tok_s


@pytest.mark.parametrize("name", [LLAMA, QWEN])
def test_pruned_and_shared_sweep_gives_the_exhaustive_labels(name):
    profile, sample = load_profile(name), random.Random(name).sample(SCENARIOS, 8)
    labels = label_scenarios(profile, sample, duration_s=600)
    for scenario, label in zip(sample, labels.itertuples(), strict=True):
        expected = best_of_every_cell(profile, scenario, 600)
        assert (label.adapters, label.slots, label.total_tok_s) == pytest.approx(expected)


def test_scenario_that_starves_everywhere_has_no_label():
    labels = label_scenarios(load_profile(LLAMA), [Scenario((20,), (8,))], duration_s=300)
    assert not labels.feasible[0]
    assert labels[["adapters", "slots", "total_tok_s"]].isna().all(axis=None)


def test_tie_goes_to_the_lowest_tail_latency():
    profile, scenario = load_profile(LLAMA), Scenario((0.05,), (8,))
    grid = Grid(adapters=(64,), slots=(8, 32, 64))
    cells = {slots: simulate_scenario(profile, scenario, 64, slots) for slots in grid.slots}
    best_tok_s = max(outcome.total_tok_s for outcome in cells.values())
    assert cells[8].total_tok_s >= (1 - TIE_SHARE) * best_tok_s
    safest = min(cells, key=lambda slots: cells[slots].ttft.p99_ms)
    assert best_cell(profile, scenario, grid).slots == safest != 8
