"""Labelled scenarios, and how far a model's answers lie from them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.workload import Scenario
from loratwin.paper.learn.features import FEATURES, Feature, features_of
from loratwin.paper.learn.model import Prediction

TARGETS = ("adapters", "slots", "total_tok_s")
# More adapters than the label probably starve. That counts as losing this share of the throughput.
STARVING_COST = 0.5
NULL_MODEL = "null_model"


def scenarios_of(table: pd.DataFrame) -> list[Scenario]:
    pairs = zip(table["rates"], table["ranks"], strict=True)
    return [Scenario.parse(str(rates), str(ranks)) for rates, ranks in pairs]


@dataclass(frozen=True)
class Examples:
    """Targets are 0 where no cell is feasible."""

    scenarios: tuple[Scenario, ...]
    adapters: NDArray
    slots: NDArray
    total_tok_s: NDArray

    @classmethod
    def of(cls, labels: pd.DataFrame) -> "Examples":
        """From a table with rates, ranks, feasible and the three targets."""
        if missing := {"rates", "ranks", "feasible", *TARGETS} - set(labels.columns):
            raise InputError(f"The labels lack {', '.join(sorted(missing))}. Run the sweep again.")
        feasible = labels["feasible"].to_numpy(bool)
        targets = labels[list(TARGETS)].to_numpy(float, na_value=np.nan)
        if not (targets[feasible] > 0).all():
            raise InputError("A feasible label lacks a positive figure. Run the sweep again.")
        return cls(tuple(scenarios_of(labels)), *np.where(feasible, targets.T, 0.0))

    @classmethod
    def answered(cls, scenarios: Sequence[Scenario], answers: Sequence[Prediction]) -> "Examples":
        figures = [answer[: len(TARGETS)] if answer.feasible else (0, 0, 0) for answer in answers]
        return cls(tuple(scenarios), *np.array(figures, float).T)

    def __len__(self) -> int:
        return len(self.scenarios)

    @property
    def feasible(self) -> NDArray:
        return self.adapters > 0

    @cached_property
    def features(self) -> NDArray:
        return np.reshape([features_of(s) for s in self.scenarios], (-1, len(FEATURES)))

    @property
    def feature_range(self) -> dict[Feature, tuple[float, float]]:
        columns = zip(FEATURES, self.features.T, strict=True)
        return {name: (float(column.min()), float(column.max())) for name, column in columns}

    def where(self, keep: NDArray) -> "Examples":
        scenarios = tuple(self.scenarios[row] for row in np.flatnonzero(keep))
        return Examples(scenarios, self.adapters[keep], self.slots[keep], self.total_tok_s[keep])

    def without(self, held_out: Collection[Scenario]) -> "Examples":
        """Drops their near copies too: slots and kernels work at the highest rank alone."""
        banned = {(s.rates_per_s, s.ranks[-1]) for s in held_out}
        keep = [(s.rates_per_s, s.ranks[-1]) not in banned for s in self.scenarios]
        return self.where(np.array(keep, dtype=bool))

    def folds(self, count: int, seed: int) -> NDArray:
        """Each scenario's fold. Ranks matter little, so scenarios with equal rates share a fold."""
        return grouped_folds([scenario.rates_text for scenario in self.scenarios], count, seed)


def grouped_folds(keys: Sequence[str], count: int, seed: int) -> NDArray:
    """Each row's fold. Rows with the same key share one, unless there is only one key."""
    distinct, groups = np.unique(keys, return_inverse=True)
    if len(distinct) < 2:
        groups = np.arange(len(keys))
    return np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % count


def regret(adapters: NDArray | float, best_adapters: NDArray) -> NDArray:
    """The share of throughput lost, judged from the label alone. 0 adapters means none feasible."""
    short = (best_adapters - adapters) / np.maximum(best_adapters, 1)
    return np.where(adapters > best_adapters, STARVING_COST, short)


def null_answer(examples: Examples) -> Prediction:
    """The same whatever the scenario: the median of each target."""
    served = examples.where(examples.feasible) if examples.feasible.any() else examples
    adapters, slots, total_tok_s = (median_low(getattr(served, name)) for name in TARGETS)
    return Prediction(int(adapters), int(slots), float(total_tok_s), bool(adapters))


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
    answered = Examples.answered(truth.scenarios, predictions)
    return figures | {
        "too_many_adapters_pct": _mean_pct(answered.adapters > truth.adapters),
        "wrong_feasibility_pct": _mean_pct(answered.feasible != truth.feasible),
        "regret_pct": _mean_pct(regret(answered.adapters, truth.adapters)),
    }


def _mean_pct(shares: NDArray) -> float:
    return 100 * float(shares.mean()) if len(shares) else math.nan
