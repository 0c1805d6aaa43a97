import math

import pandas as pd
import pytest

from loratwin.learn import Prediction
from loratwin.paper.learn.examples import Examples, errors_pct
from loratwin.paper.learn.score import (
    measured_decision,
    measured_optima,
    score_on_measured,
    summarise,
)
from loratwin.paper.learn.table import caption, score_table

SEEDS = pd.DataFrame(
    {"against": "twin labels", "model": "forest", "slots_mape_pct": [9, 11]}
    | dict.fromkeys(("adapters_mape_pct", "adapters_smape_pct", "slots_smape_pct"), 1)
)
RUNS = pd.DataFrame(
    [
        (16, 16, "ok", 500, 50),
        (32, 16, "ok", 997, 900),
        (32, 32, "ok", 996, 80),
        (64, 16, "ok", 1000, 10),
        (64, 32, "starved", 1200, 9e5),
        (64, 64, "no_memory", math.nan, math.nan),
    ],
    columns=["adapters", "slots", "status", "total_tok_s", "p99_ttft_ms"],
).assign(split="test", rates="0.1 0.05", ranks="8 16")
ALL_STARVED = RUNS.assign(status="starved")
DECLINED = Prediction(16, 16, 0.0, feasible=False)


def test_tie_goes_to_fewest_adapters_then_lowest_ttft():
    assert measured_optima(RUNS).iloc[0].tolist() == ["0.1 0.05", "8 16", True, 32, 32, 996]


def test_starved_cell_is_never_the_optimum():
    assert measured_optima(ALL_STARVED)["feasible"].tolist() == [False]


def test_fit_runs_and_single_rows_are_no_test_grid():
    assert measured_optima(RUNS.assign(split="fit")).empty
    assert measured_optima(RUNS[RUNS["slots"] == 16]).empty


@pytest.mark.parametrize(
    ("prediction", "verdict", "share", "strict_share"),
    [
        (Prediction(16, 16, 1), "serves", 0.5, 0.5),
        (Prediction(64, 32, 1), "starves", 1.0, 0.0),
        (Prediction(64, 64, 1), "no_memory", 0.0, 0.0),
        (Prediction(128, 16, 1), "unmeasured", math.nan, 0.0),
        (DECLINED, "declined", 0.0, 0.0),
    ],
)
def test_only_a_cell_known_to_serve_earns_a_strict_share(prediction, verdict, share, strict_share):
    decision = measured_decision(prediction, RUNS)
    assert decision.verdict == verdict
    assert decision[2:] == pytest.approx((share, strict_share), nan_ok=True)


def test_scenario_that_nothing_serves_counts_starving_but_has_no_share():
    decisions = [measured_decision(Prediction(16, 16, 1), cells) for cells in (RUNS, ALL_STARVED)]
    summary = summarise([*decisions, measured_decision(DECLINED, ALL_STARVED)])
    assert (summary["share_of_best_pct"], summary["strict_share_pct"]) == (50, 50)
    assert (summary["starves"], summary["declined"]) == (1, 1)


def test_smape_is_on_the_papers_half_scale():
    errors = errors_pct(Examples.of(measured_optima(RUNS)), [Prediction(96, 32, 996)])
    assert (errors["adapters_mape_pct"], errors["adapters_smape_pct"]) == (200, 50)
    assert (errors["slots_mape_pct"], errors["too_many_adapters_pct"]) == (0, 100)


def test_decisions_are_scored_on_the_measured_grid(trained):
    answers = {"forest": [Prediction(64, 32, 1)]}
    scores, decisions = score_on_measured(answers, measured_optima(RUNS), RUNS)
    table = score_table("h100-64gb-llama-3.1-8b", trained.cross_validation, scores, {}, SEEDS)
    assert table["paper_slots_smape_pct"].dropna().tolist() == ["6.73"]
    assert table["starves"].sum() == len(decisions) == 1


def test_testbed_without_optima_is_only_cross_validated(trained):
    scores, _ = score_on_measured({"forest": []}, measured_optima(None), None)
    table = score_table("another", trained.cross_validation, scores, {"forest": 0.1}, SEEDS)
    assert set(table["against"]) == {"twin labels"}
    assert "needs measured grids" in caption(table, "", "")
    by_model = table.set_index("model")
    assert by_model.slots_mape_pct_ci.dropna().to_dict() == pytest.approx({"forest": 12.706}, 1e-3)
    assert by_model.adapters_mape_pct["null_model"] > by_model.adapters_mape_pct["forest"]


def test_each_shipped_testbed_has_its_optima(published):
    assert [len(Examples.of(measured_optima(each.runs))) for each in published.values()] == [9, 9]
