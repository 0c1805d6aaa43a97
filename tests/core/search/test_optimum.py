import random

import pytest
from support.toy import LLAMA, QWEN

from loratwin.core.profile import load_profile
from loratwin.core.search import (
    TIE_SHARE,
    Grid,
    best_cell,
    best_cell_exhaustive,
    scenario_grid,
)
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.paper.sweep import label_scenarios

RATES = (3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125)
SCENARIOS = scenario_grid(RATES, (8, 16, 32))


def test_the_papers_grid_has_1200_scenarios():
    assert len(set(SCENARIOS)) == 1200


@pytest.mark.parametrize("name", [LLAMA, QWEN])
def test_pruned_and_shared_sweep_gives_the_exhaustive_labels(name):
    profile, sample = load_profile(name), random.Random(name).sample(SCENARIOS, 8)
    labels = label_scenarios(profile, sample)
    for scenario, label in zip(sample, labels.itertuples(), strict=True):
        optimum = best_cell_exhaustive(profile, scenario)
        assert (label.adapters, label.slots) == (optimum.adapters, optimum.slots)
        assert label.total_tok_s == pytest.approx(optimum.outcome.total_tok_s)
        assert optimum.outcome.status == "ok"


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
