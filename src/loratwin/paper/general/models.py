"""Models that correct the formula: each says what share of the formula's adapters is safe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import BayesianRidge, LinearRegression, Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from loratwin.paper.general.formula import Features

FOREST, TREE, FORMULA, SAFE_FORMULA = "Forest", "Tree", "Formula", "Formula with a margin"
MOST_LEAVES = 20
# Each model's margin is the least with which it misses in this share of the training cases.
TRAINING_MISSES = 0.04
# Slots with which the formula finds fewer than this share of its most adapters are not offered.
_NEAR_BEST = 0.75
_LEAST_SHARE, MOST_SHARE = 0.3, 2.0
_FOLDS, _LEAST_SPREAD = 4, 0.01
# A wide sweep gives each tree a sample of this many rows.
_MOST_ROWS_PER_TREE = 100_000

# From a row of `Features` for each number of slots, to the log of the share.
Correction = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class Trained:
    corrections: dict[str, Correction]
    tree: DecisionTreeRegressor
    tree_margin: float


def is_offered(formula_adapters: Any, most_adapters: Any) -> Any:
    return formula_adapters >= np.maximum(_NEAR_BEST * most_adapters, 1)


def train(labels: pd.DataFrame, seed: int) -> Trained:
    most = labels.groupby("case").formula_adapters.transform("max")
    rows = labels[is_offered(labels.formula_adapters, most)].reset_index(drop=True)
    features = rows[list(Features._fields)].to_numpy(float)
    # The true limit lies between the most that fit and one more.
    shares = np.log(
        ((rows.adapters + 0.5) / rows.formula_adapters).clip(_LEAST_SHARE, MOST_SHARE)
    ).to_numpy()
    # Without the model in the fold, so that the margin covers a model that was never seen.
    folds = list(GroupKFold(min(_FOLDS, rows.model.nunique())).split(features, groups=rows.model))

    def forest(leaf_rows: int) -> RandomForestRegressor:
        sample = min(1.0, _MOST_ROWS_PER_TREE / len(rows))
        return RandomForestRegressor(
            40, min_samples_leaf=leaf_rows, max_features=0.4, max_samples=sample, random_state=seed
        )

    def with_margin(center: Any, spread: Any) -> Correction:
        """`spread` learns how far `center` is off, and the margin is a multiple of that."""
        unseen = cross_val_predict(center, features, shares, cv=folds).ravel()
        errors = np.abs(shares - unseen)
        unseen_spread = cross_val_predict(spread, features, errors, cv=folds).ravel()
        margin = _least_margin(rows, unseen, np.maximum(unseen_spread, _LEAST_SPREAD))
        center.fit(features, shares)
        spread.fit(features, errors)
        return lambda x: (
            center.predict(x).ravel()
            - margin * np.maximum(spread.predict(x).ravel(), _LEAST_SPREAD)
        )

    corrections = {FOREST: with_margin(forest(3), forest(15))}
    tree = DecisionTreeRegressor(
        max_leaf_nodes=MOST_LEAVES, min_samples_leaf=0.005, random_state=seed
    ).fit(features, corrections[FOREST](features))
    tree_margin = _least_margin(rows, tree.predict(features), 0.1) * 0.1
    corrections[TREE] = lambda x: tree.predict(x) - tree_margin
    baselines = {
        "Linear": LinearRegression,
        "Ridge": Ridge,
        "Bayesian ridge": BayesianRidge,
        "PLS": partial(PLSRegression, 6),
    }
    for name, kind in baselines.items():
        corrections[name] = with_margin(_on_logs(kind()), _on_logs(kind()))
    flat_margin = _least_margin(rows, np.zeros(len(rows)), 0.1) * 0.1
    corrections[SAFE_FORMULA] = lambda x: np.full(len(x), -flat_margin)
    corrections[FORMULA] = lambda x: np.zeros(len(x))
    return Trained(corrections, tree, tree_margin)


def _on_logs(estimator: Any) -> Any:
    return make_pipeline(
        FunctionTransformer(lambda x: np.log(x + 0.01)), StandardScaler(), estimator
    )


def _least_margin(rows: pd.DataFrame, center: NDArray, spread: NDArray | float) -> float:
    """In multiples of `spread`. Only the slots that a case would be given count."""
    low, high = 0.0, 10.0
    for _ in range(12):
        margin = (low + high) / 2
        adapters = rows.formula_adapters * np.exp(center - margin * spread)
        chosen = adapters.groupby(rows["case"]).idxmax()
        misses = np.mean(np.floor(adapters[chosen]) > rows.adapters[chosen])
        low, high = (margin, high) if misses > TRAINING_MISSES else (low, margin)
    return high
