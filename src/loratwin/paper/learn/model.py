"""The model file, and the rules that make each of its answers a valid configuration."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.storage.files import Frozen, read_document, write_document
from loratwin.core.workload import Scenario
from loratwin.core.workload.requests import MAX_ADAPTERS
from loratwin.paper.learn.features import COLUMN, Feature, features_of
from loratwin.paper.learn.regressor import Regressor
from loratwin.paper.learn.tree import MAX_DEPTH, Node, depth, is_monotone, leaf_for, leaves

Counts = Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_ADAPTERS)], ...], Field(min_length=1)]
MAX_LOG = 50.0


class Prediction(NamedTuple):
    """Not `feasible`: every cell is expected to starve, and this is the smallest, at 0 tok/s."""

    adapters: int
    slots: int
    total_tok_s: float
    feasible: bool = True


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
            _snap(self._value(self.adapters, features), grid.adapters, self.round_up_at),
            _snap(self._value(self.slots, features), grid.slots, 0.5),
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
        """A cell of the grid with slots ≤ adapters, at which vLLM starts on `profile`."""
        features = features_of(scenario)
        if self.regressors is not None:
            adapters, slots, total_tok_s = self.regressors.answer(features, self.grid)
        else:
            assert self.tree is not None
            leaf = leaf_for(self.tree, features)
            adapters, slots, total_tok_s = leaf.adapters, leaf.slots, leaf.total_tok_s
        max_rank = scenario.ranks[-1]
        if not adapters:
            slots = self._slots_that_start(self.grid.slots[0], max_rank, profile)
            return Prediction(self.grid.adapters[0], slots, 0.0, feasible=False)
        slots = self._slots_that_start(min(slots, adapters), max_rank, profile)
        return Prediction(adapters, slots, total_tok_s)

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

    def _slots_that_start(self, most_slots: int, max_rank: int, profile: Profile) -> int:
        options = self.grid.slots
        for slots in reversed(options[: bisect_right(options, most_slots)]):
            if profile.starts(slots, max_rank):
                return slots
        raise InputError(
            f"{profile.name} does not start with even {self.grid.slots[0]} slots of rank "
            f"{max_rank}, the fewest that this model knows. Use lower ranks, or search without it."
        )


def load_model(path: str | Path) -> Model:
    return read_document(path, Model, "model")


def _snap(value: float, counts: Sequence[int], round_up_at: float) -> int:
    upper = bisect_right(counts, value)
    if upper in (0, len(counts)):
        return counts[max(0, upper - 1)]
    low, high = counts[upper - 1], counts[upper]
    return high if value - low >= round_up_at * (high - low) else low
