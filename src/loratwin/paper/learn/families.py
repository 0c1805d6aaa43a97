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

from loratwin.paper.learn.features import FEATURES
from loratwin.paper.learn.model import LEAF, FlatTree, LinearTerm, Regressor

# The first round of halving sees a third of the scenarios, but no fewer than this.
MIN_FIRST_ROUND = 100

# A leaf's value, or (column, threshold, at most, above).
Nested = float | tuple[int, float, "Nested", "Nested"]


@dataclass(frozen=True)
class Family:
    name: str
    template: Any  # an estimator, cloned before each fit
    export: Callable[[Any], Regressor]  # to the stored form, which predicts the same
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
        regressor = _stored_rulefit(self)
        return np.array([regressor.predict(row) for row in X.tolist()])


def _stored_linear(estimator: Any) -> Regressor:
    # PLS keeps its intercept for centred features, so ask for the value at 0 instead.
    constant = estimator.predict(np.zeros((1, len(FEATURES)))).item()
    weights = zip(FEATURES, np.ravel(estimator.coef_), strict=True)
    terms = tuple(LinearTerm(feature=feature, weight=weight) for feature, weight in weights)
    return Regressor(constant=constant, linear=terms)


def _stored_forest(estimator: Any) -> Regressor:
    trees = [member.tree_ for member in estimator.estimators_]
    return Regressor(trees=tuple(_flatten(_nest_sklearn(tree, len(trees))) for tree in trees))


def _stored_figs(estimator: Any) -> Regressor:
    def nest(node: Any) -> Nested:
        if node.left is None:
            return node.value.item()
        return int(node.feature), node.threshold, nest(node.left), nest(node.right)

    return Regressor(trees=tuple(_flatten(nest(root)) for root in estimator.trees_))


def _stored_rulefit(estimator: Any) -> Regressor:
    """A rule becomes a chain of splits with one leaf that is not 0."""
    columns = list(estimator.feature_placeholders)
    trees = []
    for rule in estimator.rules_without_feature_names_:
        chain: Nested = float(rule.args[0])
        for (name, symbol), threshold in rule.agg_dict.items():
            if symbol == "==":  # "X_0 == X_0", from a tree without splits
                continue
            at_most, above = (chain, 0.0) if symbol == "<=" else (0.0, chain)
            chain = (columns.index(name), float(threshold), at_most, above)
        trees.append(_flatten(chain))
    lows, highs = estimator.winsorizer.winsor_lims
    weights = estimator.coef[: len(FEATURES)] * estimator.friedscale.scale_multipliers
    terms = tuple(
        LinearTerm(feature=feature, weight=weight, low=low, high=high)
        for feature, weight, low, high in zip(FEATURES, weights, lows, highs, strict=True)
        if weight
    )
    return Regressor(constant=estimator.intercept, linear=terms, trees=tuple(trees))


def _nest_sklearn(tree: Any, members: int) -> Nested:
    left, right = tree.children_left.tolist(), tree.children_right.tolist()
    columns, thresholds = tree.feature.tolist(), tree.threshold.tolist()
    values = (tree.value.ravel() / members).tolist()

    def nest(node: int) -> Nested:
        if left[node] < 0:
            return values[node]
        return columns[node], thresholds[node], nest(left[node]), nest(right[node])

    return nest(0)


def _flatten(root: Nested) -> FlatTree:
    feature: list[int] = []
    value: list[float] = []
    above: list[int] = []

    def add(node: Nested) -> None:
        index = len(feature)
        feature.append(node[0] if isinstance(node, tuple) else LEAF)
        value.append(node[1] if isinstance(node, tuple) else node)
        above.append(0)
        if isinstance(node, tuple):
            add(node[2])
            above[index] = len(feature)
            add(node[3])

    add(root)
    return FlatTree(feature=tuple(feature), value=tuple(value), above=tuple(above))


FAMILIES = {
    family.name: family
    for family in (
        Family("linear", LinearRegression(), _stored_linear, {"fit_intercept": [True, False]}),
        Family("ridge", Ridge(), _stored_linear, {"alpha": [0.01, 0.1, 1, 10, 100]}),
        Family(
            "bayesian_ridge",
            BayesianRidge(),
            _stored_linear,
            {"alpha_1": [1e-6, 1e-2], "lambda_1": [1e-6, 1e-2]},
        ),
        Family("pls", _Pls(), _stored_linear, {"n_components": [1, 2, 4, 6]}),
        Family(
            "rulefit",
            _RuleFit(n_estimators=12, memory_par=0.3, max_rules=None, alpha=1e-3),
            _stored_rulefit,
            {"tree_size": [4, 8], "alpha": [1e-3, 1e-2]},
            max_tuning_folds=3,
            log_targets=True,
        ),
        Family(
            "figs",
            FIGSRegressor(),
            _stored_figs,
            {"max_rules": [8, 16], "max_trees": [1, 3]},
            max_tuning_folds=3,
            log_targets=True,
        ),
        Family(
            "forest",
            RandomForestRegressor(n_estimators=10),
            _stored_forest,
            {"max_depth": [6, 10], "max_features": [0.6, 1.0], "min_samples_leaf": [1, 5]},
            after_tuning={"n_estimators": 20},
            log_targets=True,
            round_up_at=(0.5, 0.6, 0.7, 0.8, 0.9),
        ),
    )
}
