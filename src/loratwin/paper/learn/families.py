"""The learner: the paper's model families, tuned and fitted on any set of features."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from imodels import FIGSRegressor, RuleFitRegressor
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import BayesianRidge, LinearRegression, Ridge
from sklearn.model_selection import HalvingGridSearchCV, PredefinedSplit

from loratwin.paper.learn import export
from loratwin.paper.learn.model import Regressor

# The first round of halving sees a third of the scenarios, but no fewer than this.
MIN_FIRST_ROUND = 100


@dataclass(frozen=True)
class Family:
    name: str
    template: Any  # an estimator, cloned before each fit
    export: Callable[[Any], Regressor]
    settings: dict[str, list] = field(default_factory=dict)
    # Settings that cost time and only lower the variance, so tuning goes without them.
    after_tuning: dict[str, Any] = field(default_factory=dict)
    # imodels fits slowly, so its families are tuned on fewer folds.
    max_tuning_folds: int | None = None
    log_targets: bool = False
    round_up_at: tuple[float, ...] = (0.5,)

    def estimator(self, seed: int, **settings: Any) -> Any:
        if "random_state" in self.template.get_params():
            settings["random_state"] = seed
        return clone(self.template).set_params(**settings)

    def tune(self, features: NDArray, values: NDArray, folds: NDArray, seed: int) -> dict[str, Any]:
        """The paper's halving grid search."""
        search = HalvingGridSearchCV(
            self.estimator(seed),
            self.settings,
            cv=PredefinedSplit(folds),
            min_resources=min(len(values), max(len(values) // 3, MIN_FIRST_ROUND)),
            scoring="neg_mean_absolute_error",
            refit=False,
            return_train_score=False,
            random_state=seed,
        )
        return fit(search, features, values).best_params_


def fit(estimator: Any, features: NDArray, values: NDArray) -> Any:
    # Checking each of thousands of small fits takes as long as the fits.
    unchecked = config_context(assume_finite=True, skip_parameter_validation=True)
    with unchecked, warnings.catch_warnings():
        # RuleFit's rules overlap, so its lasso stops at the iteration limit; PLS may stop early.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message="y residual is constant")
        return estimator.fit(features, values)


class _Pls(PLSRegression):
    """Takes no more components than the features span, as in a sweep with one set of ranks."""

    def fit(self, X: Any, y: Any) -> "_Pls":
        self.n_components: int = min(self.n_components, np.linalg.matrix_rank(X - X.mean(axis=0)))
        return super().fit(X, y)


class _RuleFit(RuleFitRegressor):
    """The same model, without the pandas query for each rule that takes most of imodels' time."""

    def transform(self, X: Any, rules: list[str]) -> Any:
        columns = dict(zip(self.feature_placeholders, np.transpose(X), strict=True))
        holds = np.ones((len(X), len(rules)))
        for index, rule in enumerate(rules):
            for name, symbol, threshold in map(str.split, rule.split(" and ")):
                if symbol != "==":  # a tree without splits gives "X_0 == X_0"
                    holds[:, index] *= (columns[name] <= float(threshold)) == (symbol == "<=")
        return holds

    def predict(self, X: Any) -> Any:
        regressor = export.from_rulefit(self)
        return np.array([regressor.predict(row) for row in X.tolist()])


FAMILIES = {
    family.name: family
    for family in (
        Family("linear", LinearRegression(), export.from_linear, {"fit_intercept": [True, False]}),
        Family("ridge", Ridge(), export.from_linear, {"alpha": [0.01, 0.1, 1, 10, 100]}),
        Family(
            "bayesian_ridge",
            BayesianRidge(),
            export.from_linear,
            {"alpha_1": [1e-6, 1e-2], "lambda_1": [1e-6, 1e-2]},
        ),
        Family("pls", _Pls(), export.from_linear, {"n_components": [1, 2, 4, 6]}),
        Family(
            "rulefit",
            _RuleFit(n_estimators=12, memory_par=0.3, max_rules=None, alpha=1e-3),
            export.from_rulefit,
            {"tree_size": [4, 8], "alpha": [1e-3, 1e-2]},
            max_tuning_folds=3,
            log_targets=True,
        ),
        Family(
            "figs",
            FIGSRegressor(),
            export.from_figs,
            {"max_rules": [8, 16], "max_trees": [1, 3]},
            max_tuning_folds=3,
            log_targets=True,
        ),
        Family(
            "forest",
            RandomForestRegressor(n_estimators=10),
            export.from_forest,
            {"max_depth": [6, 10], "max_features": [0.6, 1.0], "min_samples_leaf": [1, 5]},
            after_tuning={"n_estimators": 20},
            log_targets=True,
            round_up_at=(0.5, 0.6, 0.7, 0.8, 0.9),
        ),
    )
}
