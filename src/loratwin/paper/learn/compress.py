"""Compressing a model's answers into one small tree. `grow` serves both sets of features.

In the paper's tree, adapters never rise with a rate. scikit-learn's monotone trees take one target
and cap each subtree at a midpoint, which is tighter than that needs. Here the tree grows freely,
and only the leaves that break it are lowered.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.paper.learn.examples import Examples, regret
from loratwin.paper.learn.features import COLUMN
from loratwin.paper.learn.model import Cells
from loratwin.paper.learn.tree import (
    MAX_DEPTH,
    SPLIT_FEATURES,
    Box,
    Leaf,
    Node,
    Split,
    halves,
    rates_can_rise,
)

MIN_LEAF_SCENARIOS = 10
# Splits reduce the squared error of log adapters, and of these two with these weights.
SLOTS_WEIGHT = 0.1  # many slot counts nearly tie
FEASIBLE_WEIGHT = 10.0  # even a small tree must say where every cell starves


class Cut(NamedTuple):
    gain: float
    feature: Any  # its name
    threshold: float


# The way from the root to a node: True for each turn to `above`.
Path = tuple[bool, ...]


def grow(
    features: Mapping[Any, NDArray], targets: NDArray, leaf_rows: float, max_depth: float = math.inf
) -> Iterator[tuple[Path, Cut]]:
    """Every cut that lowers the squared error, best first, so that the first few make a tree."""
    candidates: dict[Path, tuple[Cut, NDArray]] = {}

    def consider(path: Path, rows: NDArray) -> None:
        if len(path) < max_depth and (cut := _best_cut(features, targets, rows, leaf_rows)):
            candidates[path] = cut, rows

    consider((), np.arange(len(targets)))
    while candidates:
        path = max(candidates, key=lambda path: candidates[path][0].gain)
        cut, rows = candidates.pop(path)
        yield path, cut
        above = features[cut.feature][rows] > cut.threshold
        consider((*path, False), rows[~above])
        consider((*path, True), rows[above])


def cuts_of(answers: Examples, grid: Cells) -> list[tuple[Path, Cut]]:
    """Those of the paper's tree, which `assemble` takes."""
    adapters = np.maximum(answers.adapters, grid.adapters[0])
    slots = np.maximum(answers.slots, grid.slots[0])
    targets = np.column_stack([np.log(adapters), np.log(slots), answers.feasible])
    targets *= np.sqrt([1, SLOTS_WEIGHT, FEASIBLE_WEIGHT])
    features = {name: answers.features[:, COLUMN[name]] for name in SPLIT_FEATURES}
    return list(grow(features, targets, MIN_LEAF_SCENARIOS, MAX_DEPTH))


def assemble(cuts: list[tuple[Path, Cut]], answers: Examples, grid: Cells) -> Node:
    """The tree with these cuts: its leaves filled in, and siblings with the same cell merged."""
    cut_at = dict(cuts)
    earlier: list[tuple[Box, int]] = []

    def build(path: Path, rows: NDArray, box: Box) -> Node:
        if path not in cut_at:
            # Every leaf from which a rising rate leads here is already built.
            caps = [adapters for other, adapters in earlier if rates_can_rise(other, box)]
            leaf = _leaf(answers, rows, grid, min(caps, default=grid.adapters[-1]))
            earlier.append((box, leaf.adapters))
            return leaf
        cut = cut_at[path]
        is_above = answers.features[rows, COLUMN[cut.feature]] > cut.threshold
        low_box, high_box = halves(box, cut.feature, cut.threshold)
        low = build((*path, False), rows[~is_above], low_box)
        high = build((*path, True), rows[is_above], high_box)
        if (
            isinstance(low, Leaf)
            and isinstance(high, Leaf)
            and (low.adapters, low.slots) == (high.adapters, high.slots)
        ):
            return _filled(answers, rows, low.adapters, low.slots)
        return Split(feature=cut.feature, threshold=cut.threshold, at_most=low, above=high)

    return build((), np.arange(len(answers)), {})


def _best_cut(
    features: Mapping[Any, NDArray], targets: NDArray, rows: NDArray, leaf_rows: float
) -> Cut | None:
    count, centred = len(rows), targets[rows] - targets[rows].mean(axis=0)
    below = np.arange(1, count)
    big_enough = np.minimum(below, count - below) >= leaf_rows
    best = None
    for feature, column in features.items():
        order = np.argsort(column[rows], kind="stable")
        values, sums = column[rows[order]], np.cumsum(centred[order], axis=0)[:-1]
        gains = (sums**2).sum(axis=1) * count / (below * (count - below))
        gains *= big_enough & (np.diff(values) > 1e-9 * values[1:])
        # The margin keeps rounding from choosing among features that cut alike.
        if gains.max(initial=0) > (best.gain if best else 0) + 1e-9:
            at = int(gains.argmax())
            best = Cut(float(gains[at]), feature, _round_between(values[at], values[at + 1]))
    return best


def _round_between(low: float, high: float) -> float:
    """A number in the middle half of the gap, with as few digits as possible."""
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(value for value in rounded if abs(value - middle) <= (high - low) / 4)


def _leaf(answers: Examples, rows: NDArray, grid: Cells, most_adapters: int) -> Leaf:
    wanted = answers.adapters[rows]
    options = [count for count in (0, *grid.adapters) if count <= most_adapters]
    adapters = min(options, key=lambda count: regret(count, wanted).sum())
    if not adapters:
        return _filled(answers, rows, 0, 0)
    # The slots of the scenarios whose adapters are nearest to the leaf's.
    distance = np.where(wanted > 0, np.abs(wanted - adapters), np.inf)
    slots = np.quantile(answers.slots[rows][distance == distance.min()], 0.5, method="higher")
    return _filled(answers, rows, adapters, max(s for s in grid.slots if s <= min(slots, adapters)))


def _filled(answers: Examples, rows: NDArray, adapters: int, slots: int) -> Leaf:
    served = rows[answers.feasible[rows]]
    # Short of starving, throughput is proportional to the adapters.
    scaled = answers.total_tok_s[served] * np.minimum(adapters / answers.adapters[served], 1)
    total_tok_s = float(f"{np.median(scaled):.3g}") if adapters else 0.0
    return Leaf(adapters=adapters, slots=slots, total_tok_s=total_tok_s, scenarios=len(rows))
