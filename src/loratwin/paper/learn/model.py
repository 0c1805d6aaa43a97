"""The model file, and the rules that make each of its answers a valid configuration."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple, Protocol, Self

from pydantic import Field, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.storage.files import Frozen, read_document, write_document
from loratwin.core.workload import Scenario
from loratwin.core.workload.requests import MAX_ADAPTERS
from loratwin.paper.learn.features import COLUMN, FEATURES, Feature, features_of
from loratwin.paper.learn.tree import MAX_DEPTH, Node, depth, is_monotone, leaf_for, leaves

Counts = Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_ADAPTERS)], ...], Field(min_length=1)]
MAX_LOG = 50.0
LEAF = -1
# Bounded, so that no sum in a damaged file overflows.
Number = Annotated[float, Field(ge=-1e30, le=1e30)]


class Prediction(NamedTuple):
    """Not `feasible`: every cell is expected to starve, and this is the smallest, at 0 tok/s."""

    adapters: int
    slots: int
    total_tok_s: float
    feasible: bool = True


class Predictor(Protocol):
    """Every model, whichever features it learned from."""

    def predict(self, scenario: Scenario, profile: Profile) -> Prediction:
        """A cell of its grid with slots ≤ adapters, at which vLLM starts on `profile`."""


class Cells(Frozen):
    """The grid that the labels were searched on."""

    adapters: Counts
    slots: Counts

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if any(a >= b for axis in (self.adapters, self.slots) for a, b in pairwise(axis)):
            raise ValueError("adapters and slots must each rise")
        if self.slots[0] > self.adapters[0]:
            raise ValueError("the fewest slots must not exceed the fewest adapters")
        return self

    @classmethod
    def of(cls, adapters: Sequence[int], slots: Sequence[int]) -> "Cells":
        """Leaves out the adapter counts that no slot count fits under."""
        usable = {count for count in adapters if count >= min(slots)}
        return cls(adapters=tuple(sorted(usable)), slots=tuple(sorted(set(slots))))

    def valid_answer(
        self, adapters: int, slots: int, total_tok_s: float, max_rank: int, profile: Profile
    ) -> Prediction:
        """With the slots lowered until vLLM starts. 0 adapters says that every cell starves."""
        most_slots = min(slots, adapters) if adapters else self.slots[0]
        for slots in reversed(self.slots[: bisect_right(self.slots, most_slots)]):
            if profile.starts(slots, max_rank):
                return Prediction(adapters or self.adapters[0], slots, total_tok_s, adapters > 0)
        raise InputError(
            f"{profile.name} does not start with even {self.slots[0]} slots of rank "
            f"{max_rank}, the fewest that this model knows. Use lower ranks, or search without it."
        )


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
    """One stored form for every family: a constant, plus linear terms, plus a sum of trees."""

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


class Regressors(Frozen):
    """One for each target, as in the paper, and one that says whether any cell serves."""

    log_targets: bool
    # Adapters round up only this far along the gap between two grid values.
    round_up_at: float = Field(default=0.5, gt=0, le=1)
    feasible: Regressor
    adapters: Regressor
    slots: Regressor
    total_tok_s: Regressor

    def answer(self, features: Sequence[float], grid: Cells) -> tuple[int, int, float]:
        if self.feasible.predict(features) <= 0.5:
            return 0, 0, 0.0
        return (
            snap(self._value(self.adapters, features), grid.adapters, self.round_up_at),
            snap(self._value(self.slots, features), grid.slots, 0.5),
            max(0.0, self._value(self.total_tok_s, features)),
        )

    def _value(self, regressor: Regressor, features: Sequence[float]) -> float:
        value = regressor.predict(features)
        return math.exp(min(value, MAX_LOG)) if self.log_targets else value


class Model(Frozen):
    """Holds either `regressors` or the compressed `tree`."""

    format_version: int = Field(default=1, ge=1)
    family: str
    profile_name: str
    grid: Cells
    training_range: dict[Feature, tuple[float, float]] = Field(min_length=len(COLUMN))
    regressors: Regressors | None = None
    tree: Node | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if (self.regressors is None) == (self.tree is None):
            raise ValueError("give either regressors or tree")
        if self.tree is None:
            return self
        if depth(self.tree) > MAX_DEPTH:
            raise ValueError(f"tree: deeper than {MAX_DEPTH}")
        for _, leaf in leaves(self.tree):
            on_grid = leaf.adapters in self.grid.adapters and leaf.slots in self.grid.slots
            if leaf.adapters and not (on_grid and leaf.slots <= leaf.adapters):
                raise ValueError(f"tree: {leaf.adapters} / {leaf.slots} is no cell of the grid")
        if not is_monotone(self.tree):
            raise ValueError("tree: adapters rise with a rate")
        return self

    def predict(self, scenario: Scenario, profile: Profile) -> Prediction:
        features = features_of(scenario)
        if self.regressors is not None:
            adapters, slots, total_tok_s = self.regressors.answer(features, self.grid)
        else:
            assert self.tree is not None
            leaf = leaf_for(self.tree, features)
            adapters, slots, total_tok_s = leaf.adapters, leaf.slots, leaf.total_tok_s
        return self.grid.valid_answer(adapters, slots, total_tok_s, scenario.ranks[-1], profile)

    def covers(self, scenario: Scenario) -> bool:
        """Whether every feature lies within the range of the training scenarios."""
        features = features_of(scenario)
        # The slack absorbs rounding in a mean or a standard deviation.
        return all(
            low - 1e-12 <= features[COLUMN[feature]] <= high + 1e-12
            for feature, (low, high) in self.training_range.items()
        )

    def save(self, path: str | Path) -> None:
        write_document(path, self)


def answers(model: Predictor, scenarios: Sequence[Scenario], profile: Profile) -> list[Prediction]:
    return [model.predict(scenario, profile) for scenario in scenarios]


def load_model(path: str | Path) -> Model:
    return read_document(path, Model, "model")


def snap(value: float, counts: Sequence[int], round_up_at: float) -> int:
    """The count below `value`, or the one above from `round_up_at` of the way there."""
    upper = bisect_right(counts, value)
    if upper in (0, len(counts)):
        return counts[max(0, upper - 1)]
    low, high = counts[upper - 1], counts[upper]
    return high if value - low >= round_up_at * (high - low) else low
