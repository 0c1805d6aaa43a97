"""Fitted scikit-learn and imodels estimators, rewritten as `Regressor`s that predict the same."""

from typing import Any

import numpy as np

from loratwin.paper.learn.features import FEATURES
from loratwin.paper.learn.model import LEAF, FlatTree, LinearTerm, Regressor

# A leaf's value, or (column, threshold, at most, above).
Nested = float | tuple[int, float, "Nested", "Nested"]


def from_linear(estimator: Any) -> Regressor:
    # PLS keeps its intercept for centred features, so ask for the value at 0 instead.
    constant = estimator.predict(np.zeros((1, len(FEATURES)))).item()
    weights = zip(FEATURES, np.ravel(estimator.coef_), strict=True)
    terms = tuple(LinearTerm(feature=feature, weight=weight) for feature, weight in weights)
    return Regressor(constant=constant, linear=terms)


def from_forest(estimator: Any) -> Regressor:
    trees = [member.tree_ for member in estimator.estimators_]
    return Regressor(trees=tuple(_flatten(_nest_sklearn(tree, len(trees))) for tree in trees))


def from_figs(estimator: Any) -> Regressor:
    def nest(node: Any) -> Nested:
        if node.left is None:
            return node.value.item()
        return int(node.feature), node.threshold, nest(node.left), nest(node.right)

    return Regressor(trees=tuple(_flatten(nest(root)) for root in estimator.trees_))


def from_rulefit(estimator: Any) -> Regressor:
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
