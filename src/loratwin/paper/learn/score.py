"""Scoring any model's answers by what the real server did in the cells that it chose."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search.optimum import TIE_SHARE
from loratwin.core.workload import Scenario
from loratwin.paper.learn.examples import TARGETS, Examples, errors_pct
from loratwin.paper.learn.model import Cells, Prediction, Predictor

TWIN_SEARCH = "twin_search"
TIMED_SCENARIOS, TIMED_ROUNDS = 100, 7
_OPTIMA = {"rates": "str", "ranks": "str", "feasible": "bool"} | dict.fromkeys(TARGETS, "Int64")


class Decision(NamedTuple):
    verdict: Literal["serves", "starves", "no_memory", "unmeasured", "declined"]
    measured_tok_s: float
    # Of the best throughput that serves. NaN if the cell was not measured, or if no cell serves.
    share_of_best: float
    # The same, but 0 unless the cell is known to serve.
    strict_share: float


def measured_decision(prediction: Prediction, cells: pd.DataFrame) -> Decision:
    """Look `prediction` up among one scenario's measured `cells`. Nothing is interpolated."""
    best_tok_s = cells.loc[cells["status"] == "ok", "total_tok_s"].max()
    nothing = math.nan if math.isnan(best_tok_s) else 0.0
    if not prediction.feasible:
        return Decision("declined", math.nan, nothing, nothing)
    found = cells[(cells["adapters"] == prediction.adapters) & (cells["slots"] == prediction.slots)]
    if found.empty:
        return Decision("unmeasured", math.nan, math.nan, nothing)
    status, total_tok_s = found.iloc[0][["status", "total_tok_s"]]
    if status == "no_memory":
        return Decision("no_memory", math.nan, nothing, nothing)
    # A starved server may move more tokens than the best one that serves; that earns nothing.
    share = math.nan if math.isnan(best_tok_s) else min(total_tok_s / best_tok_s, 1.0)
    if status == "ok":
        return Decision("serves", total_tok_s, share, share)
    return Decision("starves", total_tok_s, share, nothing)


def summarise(decisions: Sequence[Decision] | pd.DataFrame) -> dict[str, float]:
    table = pd.DataFrame(decisions, columns=list(Decision._fields))
    return {
        "share_of_best_pct": 100 * table["share_of_best"].mean(),
        "strict_share_pct": 100 * table["strict_share"].mean(),
        "starves": int(table["verdict"].isin(["starves", "no_memory"]).sum()),
        "unmeasured": int((table["verdict"] == "unmeasured").sum()),
        "declined": int((table["verdict"] == "declined").sum()),
    }


def measured_grids(runs: pd.DataFrame) -> dict[Scenario, pd.DataFrame]:
    """The test runs of each scenario that varies both adapters and slots, a row for each cell."""
    grids = {}
    for (rates, ranks), cells in runs[runs["split"] == "test"].groupby(["rates", "ranks"]):
        if cells["adapters"].nunique() > 1 and cells["slots"].nunique() > 1:
            # Of repeated runs, the worst counts.
            cells = cells.sort_values("total_tok_s", na_position="first", kind="stable")
            grids[Scenario.parse(rates, ranks)] = cells.drop_duplicates(["adapters", "slots"])
    return grids


def measured_optima(runs: pd.DataFrame | None) -> pd.DataFrame:
    """A label for each measured grid. Ties break as in the search."""
    rows = []
    for scenario, cells in ({} if runs is None else measured_grids(runs)).items():
        served = cells[cells["status"] == "ok"]
        tied = served[served["total_tok_s"] >= (1 - TIE_SHARE) * served["total_tok_s"].max()]
        row = {"rates": scenario.rates_text, "ranks": scenario.ranks_text, "feasible": False}
        if len(tied):
            best = tied.sort_values(["adapters", "p99_ttft_ms", "slots"]).iloc[0]
            row |= {"feasible": True, "adapters": best["adapters"], "slots": best["slots"]}
            row["total_tok_s"] = round(best["total_tok_s"])
        rows.append(row)
    return pd.DataFrame(rows, columns=list(_OPTIMA)).astype(_OPTIMA)


def score_on_measured(
    answers: Mapping[str, Sequence[Prediction]], optima: pd.DataFrame, runs: pd.DataFrame | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each model, and a row for each of its decisions; those need the `runs`.

    `answers` holds each model's predictions for the rows of `optima`.
    """
    truth = Examples.of(optima)
    grids = {} if runs is None else measured_grids(runs)
    scores, choices = [], []
    for name, predictions in answers.items() if len(truth) else ():
        score = {"model": name, "scenarios": len(truth)} | errors_pct(truth, predictions)
        if grids:
            pairs = list(zip(truth.scenarios, predictions, strict=True))
            decisions = [
                measured_decision(prediction, grids[scenario]) for scenario, prediction in pairs
            ]
            score |= summarise(decisions)
            choices += [
                (name, scenario.rates_text, scenario.ranks_text, *prediction[:2], *decision)
                for (scenario, prediction), decision in zip(pairs, decisions, strict=True)
            ]
        scores.append(score)
    columns = ["model", "rates", "ranks", "adapters", "slots", *Decision._fields]
    return pd.DataFrame(scores), pd.DataFrame(choices, columns=columns)


def as_predictions(labels: pd.DataFrame, grid: Cells) -> list[Prediction]:
    """The twin's own search, in the form of a model's answers."""
    found = Examples.of(labels)
    declined = Prediction(grid.adapters[0], grid.slots[0], 0.0, feasible=False)
    return [
        Prediction(int(adapters), int(slots), float(total_tok_s)) if adapters else declined
        for adapters, slots, total_tok_s in zip(
            found.adapters, found.slots, found.total_tok_s, strict=True
        )
    ]


def predict_ms(model: Predictor, scenarios: Sequence[Scenario], profile: Profile) -> float:
    """CPU time of one `predict` call, features and memory check included: the median round."""
    sample = [scenarios[i * len(scenarios) // TIMED_SCENARIOS] for i in range(TIMED_SCENARIOS)]
    rounds_s = []
    for _ in range(TIMED_ROUNDS):
        started_s = time.process_time()
        for scenario in sample:
            model.predict(scenario, profile)
        rounds_s.append(time.process_time() - started_s)
    return 1e3 * sorted(rounds_s)[TIMED_ROUNDS // 2] / TIMED_SCENARIOS
