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
_DAMPINGS = (1.0, 5.0, 25.0)


def descend(
    misfits: Callable[[NDArray], NDArray],
    weights: NDArray,
    start: NDArray,
    lowest: NDArray,
    probe: float = _PROBE,
    rounds: int = _MAX_ROUNDS,
    least_gain: float = _LEAST_GAIN,
    cliffs: NDArray | float = 1.0,
) -> Iterator[tuple[NDArray, float]]:
    """Yield each round's point, with its loss. `cliffs` is the most that a probe should change."""
    point, current = start, misfits(start)
    for _ in range(rounds):
        probes = point + probe * np.eye(len(point))
        changes = np.column_stack([misfits(each) - current for each in probes])
        # A figure that leaps at a small probe sits on a cliff, and its slopes would mislead.
        trust = 1 / np.sqrt(1 + (changes**2).max(axis=1) / cliffs**2)
        slopes = changes * trust[:, None] / probe
        trials = [(point, current)]
        for damping in _DAMPINGS:
            move = _best_move(slopes, current * trust, weights, lowest - point, damping)
            trial = np.maximum(point + move, lowest)
            trials.append((trial, misfits(trial)))
        losses = [loss_of(its_misfits * trust, weights) for _, its_misfits in trials]
        point, current = trials[np.argmin(losses)]
        yield point, min(losses)
        if min(losses) > (1 - least_gain) * losses[0]:
            return


def loss_of(misfits: NDArray, weights: NDArray) -> float:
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
