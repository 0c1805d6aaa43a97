"""Tuning and fitting one family."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import HalvingGridSearchCV, PredefinedSplit

from loratwin.paper.learn.examples import TARGETS, Examples
from loratwin.paper.learn.export import from_forest
from loratwin.paper.learn.families import Family
from loratwin.paper.learn.model import Regressors
from loratwin.paper.learn.regressor import Regressor

# With fewer feasible scenarios than these, a model is a constant, or keeps its default settings.
MIN_TO_FIT = 6
MIN_TO_TUNE = 20
# The first round of halving sees a third of the scenarios, but no fewer than this.
MIN_FIRST_ROUND = 100

Settings = dict[str, dict[str, Any]]  # by target


def tune(family: Family, examples: Examples, fold_count: int, seed: int) -> Settings:
    """The paper's halving grid search, for each target."""
    feasible = examples.where(examples.feasible)
    settings: Settings = {target: {} for target in TARGETS}
    if len(feasible) < MIN_TO_TUNE:
        return settings
    folds = feasible.folds(min(fold_count, family.max_tuning_folds or fold_count), seed)
    for target in TARGETS:
        values = _values(family, feasible, target)
        if not all(_can_fit(values[folds != fold]) for fold in np.unique(folds)):
            continue
        search = HalvingGridSearchCV(
            _estimator(family, {}, seed),
            family.settings,
            cv=PredefinedSplit(folds),
            min_resources=min(len(feasible), max(len(feasible) // 3, MIN_FIRST_ROUND)),
            scoring="neg_mean_absolute_error",
            refit=False,
            return_train_score=False,
            random_state=seed,
        )
        with _quiet():
            settings[target] = search.fit(feasible.features, values).best_params_
    return settings


def fit(
    family: Family, settings: Settings, examples: Examples, feasibility: Regressor, seed: int
) -> Regressors:
    feasible = examples.where(examples.feasible)
    fitted = {}
    for target in TARGETS:
        values = _values(family, feasible, target)
        if _can_fit(values):
            estimator = _estimator(family, settings[target] | family.after_tuning, seed)
            with _quiet():
                fitted[target] = family.export(estimator.fit(feasible.features, values))
        else:
            fitted[target] = Regressor(constant=values.mean() if len(values) else 0.0)
    return Regressors(
        log_targets=family.log_targets,
        feasible=feasibility,
        adapters=fitted["adapters"],
        slots=fitted["slots"],
        total_tok_s=fitted["total_tok_s"],
    )


def fit_feasibility(examples: Examples, seed: int) -> Regressor:
    """One small tree, which every family shares: the paper has no label for "no cell serves"."""
    tree = RandomForestRegressor(1, max_depth=4, bootstrap=False, random_state=seed)
    return from_forest(tree.fit(examples.features, examples.feasible.astype(float)))


def _can_fit(values: NDArray) -> bool:
    return len(values) >= MIN_TO_FIT and np.ptp(values) > 0


def _values(family: Family, examples: Examples, target: str) -> NDArray:
    values = getattr(examples, target)
    return np.log(values) if family.log_targets else values


def _estimator(family: Family, settings: dict[str, Any], seed: int) -> Any:
    estimator = clone(family.estimator).set_params(**settings)
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=seed)
    return estimator


@contextmanager
def _quiet() -> Iterator[None]:
    """RuleFit's rules overlap, so its lasso stops at the iteration limit; PLS may stop early."""
    # Checking each of thousands of small fits takes as long as the fits.
    unchecked = config_context(assume_finite=True, skip_parameter_validation=True)
    with unchecked, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message="y residual is constant")
        yield
