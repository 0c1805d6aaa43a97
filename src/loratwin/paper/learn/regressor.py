"""One stored form for every family: a constant, plus linear terms, plus a sum of trees."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, model_validator

from loratwin.core.storage.files import Frozen
from loratwin.paper.learn.features import COLUMN, FEATURES, Feature

LEAF = -1
# Bounded, so that no sum in a damaged file overflows.
Number = Annotated[float, Field(ge=-1e30, le=1e30)]


class FlatTree(Frozen):
    """Nodes in preorder: a split goes on to the next node if `feature <= value`, else `above`."""

    feature: tuple[Annotated[int, Field(ge=LEAF, lt=len(FEATURES))], ...] = Field(min_length=1)
    value: tuple[Number, ...]  # a split's threshold, or a leaf's contribution
    above: tuple[int, ...]

    @model_validator(mode="after")
    def _every_walk_ends(self) -> Self:
        nodes = len(self.feature)
        if not nodes == len(self.value) == len(self.above):
            raise ValueError("feature, value and above differ in length")
        for node, (feature, above) in enumerate(zip(self.feature, self.above, strict=True)):
            if feature != LEAF and not node + 1 < above < nodes:
                raise ValueError(f"node {node} must point to a later node, not to {above}")
        return self


class LinearTerm(Frozen):
    feature: Feature
    weight: Number
    # RuleFit clips a feature before it weighs it.
    low: Number = -1e30
    high: Number = 1e30


class Regressor(Frozen):
    constant: Number = 0.0
    linear: tuple[LinearTerm, ...] = ()
    trees: tuple[FlatTree, ...] = ()

    def predict(self, features: Sequence[float]) -> float:
        total = self.constant
        terms, trees = self._plain
        for column, weight, low, high in terms:
            amount = features[column]
            total += weight * (low if amount < low else high if amount > high else amount)
        for feature, value, above in trees:
            node = 0
            while (column := feature[node]) != LEAF:
                node = node + 1 if features[column] <= value[node] else above[node]
            total += value[node]
        return total

    @cached_property
    def _plain(self) -> tuple[list[tuple], list[tuple]]:
        """Reading pydantic's attributes would take a large share of a prediction."""
        terms = [(COLUMN[term.feature], term.weight, term.low, term.high) for term in self.linear]
        return terms, [(tree.feature, tree.value, tree.above) for tree in self.trees]
