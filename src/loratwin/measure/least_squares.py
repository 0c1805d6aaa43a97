"""Robust least squares with a prior, which fits every cost that only the twin can show.

A misfit costs simulations, and the twin is chaotic at small scales. So slopes are measured seldom
and over a wide probe, SciPy solves the linear problem that they give, and each move that is tried
corrects them: Levenberg-Marquardt with Broyden's updates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

# Cauchy's loss: beyond this many units a misfit pulls ever less, so no odd run can rule the fit.
_OUTLIER = 2.0
_MOST_MOVES, _FIRST_DAMPING, _MOST_DAMPING = 15, 0.005, 5
# A move that promises less than this share of the loss is not worth its simulations.
_LEAST_PROMISE = 0.002
# A later round's probe should move each figure by about this many units, within this many probes.
_PROBE_EFFECT, _WIDEST_PROBES = 0.3, 5
# Moves are whole multiples of this share of a probe. Another processor's rounding then gives the
# same trials, where the twin's chaos would blow up the least difference.
_GRID = 0.01


@dataclass(frozen=True)
class Problem:
    misfits: Callable[[NDArray], NDArray]  # of a point: each figure's error, in units of its noise
    prior_mean: NDArray
    prior_covariance: NDArray
    probe: float  # the least change of a coordinate whose effect stands out from the chaos
    weights: NDArray | float = 1.0
    lowest: NDArray | float = -np.inf
    # A figure that a probe changes by more is on a cliff. Its slopes mislead, so it counts less.
    cliffs: NDArray | float = np.inf
    prior_has_outliers: bool = False  # a few coordinates may be far from it. Else it is Gaussian

    def solve(self, start: NDArray, rounds: int, least_gain: float) -> NDArray:
        """Each round measures the slopes anew, until one gains under that share of the loss."""
        point, probes = start, self.probe * np.eye(len(start))
        for _ in range(rounds):
            misfits = self.misfits(point)
            slopes = self._slopes(point, misfits, probes)
            point, gain = self.descend(point, misfits, slopes)
            if gain < least_gain:
                break
            probes = self._telling_probes(slopes)
        return point

    def descend(self, point: NDArray, misfits: NDArray, slopes: NDArray) -> tuple[NDArray, float]:
        """The best point that one set of slopes leads to, and the share of the loss gained."""
        firmness, damping = self._firmness(slopes), _FIRST_DAMPING
        misfits, slopes = firmness * misfits, firmness[:, None] * slopes
        first_loss = loss = self.loss(point, misfits)
        for _ in range(_MOST_MOVES):
            trial = self._linear_optimum(point, misfits, slopes, damping)
            foreseen = misfits + slopes @ (trial - point)
            if self.loss(trial, foreseen) >= (1 - _LEAST_PROMISE) * loss:
                break
            found = firmness * self.misfits(trial)
            felt = (slopes.round(9) != 0) * (trial - point)  # the costs that each figure has
            lengths = (felt**2).sum(axis=1).clip(self.probe**2)
            slopes = slopes + felt * ((found - foreseen) / lengths)[:, None]
            if (its_loss := self.loss(trial, found)) < loss:
                point, misfits, loss = trial, found, its_loss
                damping = max(_FIRST_DAMPING, damping / 3)
            elif (damping := 10 * damping) > _MOST_DAMPING:
                break
        return point, 1 - loss / first_loss if first_loss else 0

    def loss(self, point: NDArray, misfits: NDArray) -> float:
        residuals = np.append(misfits, self._whitening @ (point - self.prior_mean))
        return float(_OUTLIER**2 * self._losses((residuals / _OUTLIER) ** 2, len(misfits))[0].sum())

    def covariance_at(self, point: NDArray) -> NDArray:
        """What the data leave of the prior's. The probe is wider, or chaos would pass for data."""
        probes = 2 * self.probe * np.eye(len(point))
        return self._covariance(self._slopes(point, self.misfits(point), probes))

    @cached_property
    def _whitening(self) -> NDArray:
        return np.linalg.inv(np.linalg.cholesky(self.prior_covariance))

    def _moved(self, point: NDArray, moves: NDArray) -> NDArray:
        grid = _GRID * self.probe
        return np.maximum((point + grid * np.round(moves / grid)).round(12), self.lowest)

    def _slopes(self, point: NDArray, misfits: NDArray, probes: NDArray) -> NDArray:
        probed = self._moved(point, probes)
        return np.linalg.solve(probed - point, [self.misfits(at) - misfits for at in probed]).T

    def _firmness(self, slopes: NDArray) -> NDArray:
        return 1 / np.hypot(1, self.probe * np.abs(slopes).max(axis=1) / self.cliffs)

    def _covariance(self, slopes: NDArray) -> NDArray:
        of_data = (self.weights * self._firmness(slopes) ** 2 * slopes.T) @ slopes
        return np.linalg.inv(of_data + self._whitening.T @ self._whitening)

    def _telling_probes(self, slopes: NDArray) -> NDArray:
        """Many costs can stand in for each other, and chaos hides the difference of their slopes.

        So each of these probes trades one cost against the later ones, as far as it takes to show.
        """
        probes = np.linalg.cholesky(self._covariance(slopes)).T
        probes *= _PROBE_EFFECT * np.sqrt(np.sum(self.weights * np.ones(len(slopes))))
        widths = np.abs(probes).max(axis=1, keepdims=True)
        probes *= np.minimum(1, _WIDEST_PROBES * self.probe / widths)
        np.fill_diagonal(probes, np.maximum(probes.diagonal(), self.probe / 4))
        return probes

    def _losses(self, squares: NDArray, figures: int) -> NDArray:
        """With two derivatives, as SciPy takes them. The second would be negative, so it is 0."""
        robust = slice(figures + self.prior_has_outliers * len(self.prior_mean))
        losses = np.array([squares, np.ones_like(squares), np.zeros_like(squares)])
        losses[:2, robust] = np.log1p(squares[robust]), 1 / (1 + squares[robust])
        losses[:, :figures] *= self.weights
        return losses

    def _linear_optimum(
        self, point: NDArray, misfits: NDArray, slopes: NDArray, damping: float
    ) -> NDArray:
        """The rows are the figures, the prior and the damping."""
        no_move, brake = np.zeros(len(point)), np.eye(len(point)) * damping**0.5 / self.probe
        offsets = np.concatenate([misfits, self._whitening @ (point - self.prior_mean), no_move])
        matrix = np.vstack([slopes, self._whitening, brake])
        move = least_squares(
            lambda move: offsets + matrix @ move,
            no_move,
            jac=lambda _: matrix.copy(),  # SciPy scales it in place
            bounds=(self.lowest - point, np.inf),
            method="dogbox",
            loss=partial(self._losses, figures=len(misfits)),
            f_scale=_OUTLIER,
            ftol=1e-6,
        ).x
        return self._moved(point, move)
