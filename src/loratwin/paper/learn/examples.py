"""Labelled scenarios, as the models learn from them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.workload import Scenario
from loratwin.paper.learn.features import FEATURES, Feature, features_of

TARGETS = ("adapters", "slots", "total_tok_s")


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
        keys = [scenario.rates_text for scenario in self.scenarios]
        distinct, groups = np.unique(keys, return_inverse=True)
        if len(distinct) < 2:
            groups = np.arange(len(self))
        return np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % count
