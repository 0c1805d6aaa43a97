"""Scoring answers against the real server, and timing them."""

import time
from collections.abc import Mapping, Sequence

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.workload import Scenario
from loratwin.paper.learn.decision import Decision, measured_decision, summarise
from loratwin.paper.learn.examples import Examples
from loratwin.paper.learn.metrics import errors_pct
from loratwin.paper.learn.model import Cells, Model, Prediction
from loratwin.paper.learn.optima import measured_grids

TWIN_SEARCH = "twin_search"
TIMED_SCENARIOS, TIMED_ROUNDS = 100, 7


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


def predict_ms(model: Model, scenarios: Sequence[Scenario], profile: Profile) -> float:
    """CPU time of one `predict` call, features and memory check included: the median round."""
    sample = [scenarios[i * len(scenarios) // TIMED_SCENARIOS] for i in range(TIMED_SCENARIOS)]
    rounds_s = []
    for _ in range(TIMED_ROUNDS):
        started_s = time.process_time()
        for scenario in sample:
            model.predict(scenario, profile)
        rounds_s.append(time.process_time() - started_s)
    return 1e3 * sorted(rounds_s)[TIMED_ROUNDS // 2] / TIMED_SCENARIOS
