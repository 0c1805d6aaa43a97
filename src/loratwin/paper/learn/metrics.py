"""How far answers lie from labels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile
from loratwin.core.workload import Scenario
from loratwin.paper.learn.examples import TARGETS, Examples
from loratwin.paper.learn.model import Model, Prediction

# More adapters than the label probably starve. That counts as losing this share of the throughput.
STARVING_COST = 0.5


def answers(model: Model, scenarios: Sequence[Scenario], profile: Profile) -> list[Prediction]:
    return [model.predict(scenario, profile) for scenario in scenarios]


def as_examples(scenarios: Sequence[Scenario], predictions: Sequence[Prediction]) -> Examples:
    figures = [p[: len(TARGETS)] if p.feasible else (0, 0, 0) for p in predictions]
    return Examples(tuple(scenarios), *np.array(figures, float).T)


def regret(adapters: NDArray | float, best_adapters: NDArray) -> NDArray:
    """The share of throughput lost, judged from the label alone. 0 adapters means none feasible."""
    short = (best_adapters - adapters) / np.maximum(best_adapters, 1)
    return np.where(adapters > best_adapters, STARVING_COST, short)


def errors_pct(truth: Examples, predictions: Sequence[Prediction]) -> dict[str, float]:
    """MAPE and the paper's half-scale SMAPE, over the scenarios that have a feasible cell.

    Declining such a scenario is scored as it is answered: the smallest cell, at 0 tok/s.
    """
    figures = {}
    for target in TARGETS:
        true = getattr(truth, target)[truth.feasible]
        predicted = np.array([getattr(p, target) for p in predictions], float)[truth.feasible]
        miss = np.abs(predicted - true)
        figures[f"{target}_mape_pct"] = _mean_pct(miss / true)
        figures[f"{target}_smape_pct"] = _mean_pct(miss / (true + predicted))
    answered = as_examples(truth.scenarios, predictions)
    return figures | {
        "too_many_adapters_pct": _mean_pct(answered.adapters > truth.adapters),
        "wrong_feasibility_pct": _mean_pct(answered.feasible != truth.feasible),
        "regret_pct": _mean_pct(regret(answered.adapters, truth.adapters)),
    }


def _mean_pct(shares: NDArray) -> float:
    return 100 * float(shares.mean()) if len(shares) else math.nan
