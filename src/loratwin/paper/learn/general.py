"""The models on the formula's features: each says what share of the formula's adapters is safe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from loratwin.core.profile import Profile
from loratwin.core.search import ServedShare
from loratwin.core.search.bisection import lowest_count
from loratwin.core.search.optimum import PAPER_GRID
from loratwin.core.search.steady_state import Case, SteadyState
from loratwin.core.workload import Scenario
from loratwin.paper.general.formula import WORDS, Features, Formula
from loratwin.paper.general.sampling import PAPERS_RUN_S
from loratwin.paper.learn.compress import Path, grow
from loratwin.paper.learn.examples import grouped_folds
from loratwin.paper.learn.families import FAMILIES, fit
from loratwin.paper.learn.model import Cells, Prediction, snap
from loratwin.paper.learn.tree import Box, Interval, halves, rule_in_words

FOREST, TREE, FORMULA, SAFE_FORMULA = "Forest", "Tree", "Formula", "Formula with a margin"
BASELINES = {"Linear": "linear", "Ridge": "ridge", "Bayesian ridge": "bayesian_ridge", "PLS": "pls"}
MOST_LEAVES, _LEAST_LEAF_SHARE = 20, 0.005
# Each model's margin is the least with which it misses in this share of the training cases.
TRAINING_MISSES = 0.04
# Slots with which the formula finds fewer than this share of its most adapters are not offered.
_NEAR_BEST = 0.75
_LEAST_SHARE, _MOST_SHARE = 0.3, 2.0
_FOLDS, _LEAST_SPREAD = 4, 0.01
# A wide sweep gives each tree a sample of this many rows.
_MOST_ROWS_PER_TREE = 100_000
_PAPER_CELLS = Cells.of(PAPER_GRID.adapters, PAPER_GRID.slots)
_OPENING = """# How many adapters fit, on any GPU

The rules were learned from simulations of estimated profiles. For each number of slots that you
consider, work out the formula's adapters and the figures below, as docs/general.md shows. Exactly
one rule then applies. Choose the slots that carry the most.
"""


@dataclass(frozen=True)
class GeneralModel:
    # From a row of `Features` for each number of slots, to the log of the share.
    log_share: Callable[[NDArray], NDArray]
    grid: Cells = _PAPER_CELLS

    def choose(self, formula: Formula, features: Features) -> tuple[int, int]:
        """Any whole number of adapters, and the best of the formula's slots for them."""
        shares = np.minimum(np.exp(self.log_share(np.column_stack(features))), _MOST_SHARE)
        safe = _is_offered(formula.adapters, formula.adapters.max()) * formula.adapters * shares
        adapters = max(int(safe.max()), 1)
        return adapters, min(int(formula.slots[safe.argmax()]), adapters)

    def predict(self, scenario: Scenario, profile: Profile) -> Prediction:
        """As the paper's models do: a cell of the grid, under the paper's rule."""
        grid, case = (
            self.grid,
            Case(profile, scenario, profile.lengths, ServedShare(), PAPERS_RUN_S),
        )
        declined = grid.valid_answer(0, 0, 0.0, case.rank, profile)
        formula = Formula(case, [n for n in grid.slots if n <= case.most_slots] or grid.slots[:1])
        if formula.adapters.max() < grid.adapters[0]:
            return declined
        adapters, slots = self.choose(formula, formula.features())
        adapters, slots = snap(adapters, grid.adapters, 1), snap(slots, grid.slots, 1)
        total_tok_s, _ = SteadyState(case, [slots]).estimate(adapters)
        return grid.valid_answer(adapters, slots, total_tok_s.item(), case.rank, profile)


class Trained(NamedTuple):
    models: dict[str, GeneralModel]
    leaves: list[tuple[Box, float]]  # of the tree, each with the log of its share


def train(labels: pd.DataFrame, seed: int) -> Trained:
    most = labels.groupby("case").formula_adapters.transform("max")
    rows = labels[_is_offered(labels.formula_adapters, most)].reset_index(drop=True)
    features = rows[list(Features._fields)].to_numpy(float)
    # The true limit lies between the most that fit and one more.
    shares = ((rows.adapters + 0.5) / rows.formula_adapters).clip(_LEAST_SHARE, _MOST_SHARE)
    log_shares = np.log(shares.to_numpy())
    # Without the model in the fold, so that the margin covers a model that was never seen.
    folds = PredefinedSplit(grouped_folds(rows.model, _FOLDS, seed))

    def forest(leaf_rows: int) -> Any:
        sample = min(1.0, _MOST_ROWS_PER_TREE / len(rows))
        return FAMILIES["forest"].estimator(
            seed, n_estimators=40, min_samples_leaf=leaf_rows, max_features=0.4, max_samples=sample
        )

    def linear(family: str) -> Any:
        estimator = FAMILIES[family].estimator(
            seed, **{"n_components": 6} if family == "pls" else {}
        )
        logs = FunctionTransformer(lambda x: np.log(x + 0.01))
        return make_pipeline(logs, StandardScaler(), estimator)

    def with_margin(center: Any, spread: Any) -> Callable[[NDArray], NDArray]:
        """`spread` learns how far `center` is off, and the margin is a multiple of that."""
        unseen = cross_val_predict(center, features, log_shares, cv=folds)
        errors = np.abs(log_shares - unseen)
        unseen_spread = cross_val_predict(spread, features, errors, cv=folds)
        margin = _least_margin(rows, unseen, np.maximum(unseen_spread, _LEAST_SPREAD))
        center, spread = fit(center, features, log_shares), fit(spread, features, errors)
        return lambda x: center.predict(x) - margin * np.maximum(spread.predict(x), _LEAST_SPREAD)

    models = {FOREST: with_margin(forest(3), forest(15))}
    leaves = _compress(features, models[FOREST](features))
    tree_margin = 0.1 * _least_margin(rows, _look_up(leaves, features), 0.1)
    leaves = [(box, log_share - tree_margin) for box, log_share in leaves]
    models[TREE] = lambda x: _look_up(leaves, x)
    models |= {name: with_margin(linear(each), linear(each)) for name, each in BASELINES.items()}
    flat_margin = 0.1 * _least_margin(rows, np.zeros(len(rows)), 0.1)
    models[SAFE_FORMULA] = lambda x: np.full(len(x), -flat_margin)
    models[FORMULA] = lambda x: np.zeros(len(x))
    return Trained({name: GeneralModel(each) for name, each in models.items()}, leaves)


def rules_page(leaves: list[tuple[Box, float]]) -> str:
    used = [name for name in Features._fields if any(name in box for box, _ in leaves)]
    lines = [_OPENING]
    for number, (box, log_share) in enumerate(leaves, 1):
        conditions = [_condition(name, box[name]) for name in used if name in box]
        advice = f"serve {math.exp(log_share):.0%} of the formula's adapters"
        lines.append(f"{number}. {rule_in_words(conditions, advice)}")
    lines += ["", "| Figure | Field of `Features` | Meaning |", "|---|---|---|"]
    lines += [f"| {WORDS[name][0]} | `{name}` | {WORDS[name][1]} |" for name in used]
    return "\n".join([*lines, ""])


def _condition(name: str, interval: Interval) -> str:
    if name == "has_latency_target":
        return f"you have {'a' if interval.above > 0 else 'no'} latency target"
    rounded = Interval(*(float(f"{bound:.3g}") for bound in interval))
    return f"`{WORDS[name][0]}` is {rounded.in_words()}"


def _is_offered(formula_adapters: Any, most_adapters: Any) -> Any:
    return formula_adapters >= np.maximum(_NEAR_BEST * most_adapters, 1)


def _compress(features: NDArray, answers: NDArray) -> list[tuple[Box, float]]:
    columns, boxes = Features(*features.T)._asdict(), dict[Path, Box]({(): {}})
    cuts = grow(columns, answers[:, None], _LEAST_LEAF_SHARE * len(answers))
    for path, (_, feature, threshold) in islice(cuts, MOST_LEAVES - 1):
        boxes[*path, False], boxes[*path, True] = halves(boxes.pop(path), feature, threshold)
    return [(box, answers[_is_in(box, features)].mean()) for _, box in sorted(boxes.items())]


def _look_up(leaves: list[tuple[Box, float]], features: NDArray) -> NDArray:
    return np.select([_is_in(box, features) for box, _ in leaves], [value for _, value in leaves])


def _is_in(box: Box, features: NDArray) -> NDArray:
    above, at_most = np.transpose([box.get(name, Interval()) for name in Features._fields])
    return ((above < features) & (features <= at_most)).all(axis=1)


def _least_margin(rows: pd.DataFrame, center: NDArray, spread: NDArray | float) -> float:
    """In multiples of `spread`, up to 10. Only the slots that a case would be given count."""

    def is_safe(hundredths: int) -> bool:
        adapters = rows.formula_adapters * np.exp(center - hundredths / 100 * spread)
        chosen = adapters.groupby(rows["case"]).idxmax()
        return (np.floor(adapters[chosen]) > rows.adapters[chosen]).mean() <= TRAINING_MISSES

    hundredths = lowest_count(is_safe, 0, 200, 1000)
    return 10.0 if hundredths is None else hundredths / 100
