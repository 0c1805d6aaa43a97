"""Robust Gauss-Newton descent under lower bounds, for misfits that are costly and slightly noisy.

SciPy's trust-region solver creeps when most parameters start on their bound, as costs of zero do.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear

# The twin is chaotic at small scales, so slopes are taken over this share of a step's time.
_PROBE = 0.02
_OUTLIER = 2.0
_MAX_ROUNDS = 5
_LEAST_GAIN = 0.015
_DAMPINGS = (2.0, 10.0, 40.0, 160.0)


def descend(
    misfits: Callable[[NDArray], NDArray], weights: NDArray, start: NDArray, lowest: NDArray
) -> Iterator[tuple[NDArray, float]]:
    """Yield the start and then each better point, with its loss."""
    point, current = start, misfits(start)
    yield point, _loss(current, weights)
    for _ in range(_MAX_ROUNDS):
        probes = point + _PROBE * np.eye(len(point))
        slopes = np.column_stack([misfits(probe) - current for probe in probes]) / _PROBE
        moves = (_best_move(slopes, current, weights, lowest - point, d) for d in _DAMPINGS)
        trials = [
            (trial, misfits(trial)) for trial in (np.maximum(point + m, lowest) for m in moves)
        ]
        best, its_misfits = min(trials, key=lambda trial: _loss(trial[1], weights))
        gain = 1 - _loss(its_misfits, weights) / _loss(current, weights)
        if gain > 0:
            point, current = best, its_misfits
            yield point, _loss(current, weights)
        if gain < _LEAST_GAIN:
            return


def _loss(misfits: NDArray, weights: NDArray) -> float:
    """Cauchy's loss, so that a run near a cliff cannot rule the fit."""
    return float(np.average(np.log1p((misfits / _OUTLIER) ** 2), weights=weights)) + 1e-12


def _best_move(
    slopes: NDArray, misfits: NDArray, weights: NDArray, least: NDArray, damping: float
) -> NDArray:
    """Minimise the loss of the linearised misfits, by reweighted least squares."""
    move = np.zeros(len(least))
    for _ in range(8):
        scale = np.sqrt(weights / (1 + ((misfits + slopes @ move) / _OUTLIER) ** 2))
        matrix = np.vstack([slopes * scale[:, None], damping * np.eye(len(move))])
        target = np.append(-misfits * scale, np.zeros(len(move)))
        move = lsq_linear(matrix, target, bounds=(least, np.inf), method="bvls").x
    return move
