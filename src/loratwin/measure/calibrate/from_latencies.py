"""Correcting an estimate so that the twin reproduces observations from outside.

Each part gets a factor. The estimate is the prior, so a part that is not seen stays near it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.estimate.server import DEFAULT_MAX_RANK
from loratwin.core.profile import CalibratedRange, Profile
from loratwin.core.progress import stages
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import Scenario
from loratwin.measure.calibrate.descent import descend, loss_of
from loratwin.measure.calibrate.parts import COSTS, OF_THE_HOST, PARTS, shares_of, with_factors
from loratwin.measure.observation import THROUGHPUT, Observation, known

# The log error that counts as one unit of misfit: about the noise of each figure.
_TOLERANCES = {"mean_tpot_ms": 0.05, "p50_tpot_ms": 0.05, THROUGHPUT: 0.05, "p50_ttft_ms": 0.12}
_TAIL_TOLERANCE = 0.3
# The prior: all parts of the step may be off together by the first share, and each on its own by
# the second, or by the third share of a step.
_COMMON_DOUBT, _OWN_DOUBT, _STEP_DOUBT = 0.2, 0.3, 0.05
# The doubt is this many times as wide about the host, of which the estimate knows nothing, and
# about every part of an estimate that is off by more than the second factor.
_WIDER, _FAR_OFF = 3, 2.0
_PROBE, _ROUNDS, _LEAST_GAIN = 0.05, 10, 0.003
# The loss ignores outliers, and at first all that the estimate gets wrong would be one. So a first
# descent has wider tolerances, and a far wider prior.
_SOFTNESS = (3, 1)
# A cost counts as observed if the observations cut the doubt about it to this share.
_OBSERVED_SHARE = 0.5
_NEGLIGIBLE_SHARE = 1e-6

Case = tuple[Profile, Observation]  # with the estimate of the server that was observed
# For each key of `held_out_errors`: its figure, and how the errors of several runs are joined.
_ERRORS = {
    "throughput_pct": (THROUGHPUT, "mean"),
    "tpot_pct": ("mean_tpot_ms", "mean"),
    "ttft_pct": ("mean_ttft_ms", "median"),
    "p50_ttft_pct": ("p50_ttft_ms", "median"),
}


class Correction(NamedTuple):
    factors: dict[str, float]
    observed: tuple[str, ...]  # of `COSTS`
    loss: float

    def applied_to(self, estimate: Profile) -> Profile:
        return with_factors(estimate, self.factors)


def fit_correction(
    cases: Sequence[Case], report: Callable[[str], None] = lambda stage: None
) -> Correction:
    """A step that waits for its launches hides all else, so a fit without them is tried too."""
    as_estimated = pd.Series(1.0, list(PARTS))
    starts = [as_estimated, as_estimated.mask(as_estimated.index == "launch", 0)]
    misfits = [_misfits(cases, start) for start in starts]
    if np.abs(misfits[0] - misfits[1]).max() < 1:
        del starts[1]
    return min((_Fit(cases, start, report).run() for start in starts), key=lambda fit: fit.loss)


class _Fit:
    """A point holds each part as a share of a step, and last the factor common to all."""

    def __init__(
        self, cases: Sequence[Case], start: pd.Series, report: Callable[[str], None]
    ) -> None:
        self._cases, self._report = cases, report
        times, (estimate, first) = _times_as_slow(cases, start), cases[0]
        slots = max(observation.config.slots for _, observation in cases)
        shares = shares_of(estimate, slots, first.config.max_rank or DEFAULT_MAX_RANK, times)
        self._shares = shares[shares > _NEGLIGIBLE_SHARE]
        self._in_step = ~self._shares.index.isin(OF_THE_HOST)
        centre = times if max(times, 1 / times) > _FAR_OFF else 1.0
        self._expected = self._shares.to_numpy() * np.where(self._in_step, centre, 1)
        doubts = np.hypot(_OWN_DOUBT * self._expected, _STEP_DOUBT)
        self._doubts = doubts * np.where(self._in_step & (centre == 1), 1, _WIDER)
        common = np.where(self._in_step, times / centre, 1)
        parts = self._expected * common * start[self._shares.index].to_numpy()
        self._start = np.append(parts, times / centre)

    def run(self) -> Correction:
        weights, lowest = np.ones(len(self._all_misfits(self._start))), np.zeros(len(self._start))
        point = self._start
        for softness in _SOFTNESS:
            misfits = partial(self._all_misfits, softness=softness)
            cliffs = self._cliffs(_PROBE) / softness
            *_, (point, _) = descend(
                misfits, weights, point, lowest, _PROBE, _ROUNDS, _LEAST_GAIN, cliffs
            )
        factors = {name: float(f"{value:.4g}") for name, value in self._factors(point).items()}
        return Correction(
            factors, self._observed(point), loss_of(self._all_misfits(point), weights)
        )

    def _cliffs(self, probe: float) -> NDArray:
        """A probe lengthens a step by its own size. A figure that moves far more is on a cliff."""
        return np.append(np.full(len(self._start), np.inf), 2 * probe / _tolerances(self._cases))

    def _factors(self, point: NDArray) -> pd.Series:
        return (point[:-1] / self._shares).reindex(list(PARTS), fill_value=1.0)

    def _prior_misfits(self, point: NDArray) -> NDArray:
        expected = self._expected * np.where(self._in_step, point[-1], 1)
        return np.append((point[:-1] - expected) / self._doubts, (point[-1] - 1) / _COMMON_DOUBT)

    def _all_misfits(self, point: NDArray, softness: float = 1) -> NDArray:
        self._report("Calibrating")
        seen = _misfits(self._cases, self._factors(point))
        return np.append(self._prior_misfits(point) / softness**2, seen / softness)

    def _observed(self, point: NDArray) -> tuple[str, ...]:
        size, probe = len(point), 2 * _PROBE  # wide, or the twin's chaos would pass for a slope
        probed = [self._all_misfits(each) for each in point + probe * np.eye(size)]
        changes = np.column_stack(probed) - self._all_misfits(point)[:, None]
        prior, seen = changes[:size] / probe, changes[size:]
        steepness = np.abs(seen).max(axis=1) / self._cliffs(probe)[size:]
        seen = seen / np.maximum(1, steepness)[:, None] / probe
        before = np.linalg.inv(prior.T @ prior)
        after = np.linalg.inv(prior.T @ prior + seen.T @ seen)

        def is_observed(cost: str) -> bool:
            own = np.append([PARTS[name].cost == cost for name in self._shares.index], 0)
            return bool(own @ after @ own < _OBSERVED_SHARE**2 * (own @ before @ own))

        return tuple(filter(is_observed, COSTS))


def _log_errors(cases: Sequence[Case], factors: pd.Series) -> tuple[list[str], NDArray]:
    """The name of each figure, and the log of simulated over measured."""
    estimates = {id(estimate): estimate for estimate, _ in cases}
    corrected = {key: with_factors(each, factors.to_dict()) for key, each in estimates.items()}
    names, ratios = list[str](), list[float]()
    for estimate, observation in cases:
        simulated = observation.simulated(corrected[id(estimate)])
        names += observation.figures
        ratios += [simulated[name] / value for name, value in observation.figures.items()]
    return names, np.nan_to_num(np.log(np.maximum(ratios, 1e-9)))


def _misfits(cases: Sequence[Case], factors: pd.Series) -> NDArray:
    return _log_errors(cases, factors)[1] / _tolerances(cases)


def _tolerances(cases: Sequence[Case]) -> NDArray:
    tolerances = [
        min(_TOLERANCES.get(name, _TAIL_TOLERANCE), observation.noise.get(name, np.inf))
        for _, observation in cases
        for name in observation.figures
    ]
    return np.array(tolerances)


def _times_as_slow(cases: Sequence[Case], start: pd.Series) -> float:
    """The one factor on all of a step that fits best. Load amplifies it, so it is approached."""
    times, in_step = 1.0, ~start.index.isin(OF_THE_HOST)
    for share in (1, 0.7, 0.5):
        names, errors = _log_errors(cases, start * np.where(in_step, times, 1))
        errors *= np.where(np.array(names) == THROUGHPUT, -1, 1)
        is_of_decodes = np.array(["ttft" not in name for name in names])
        times *= np.exp(
            -share * np.median(errors[is_of_decodes] if is_of_decodes.any() else errors)
        )
    return float(times)


def corrected(estimate: Profile, observations: Sequence[Observation]) -> tuple[Profile, set[str]]:
    """Also the costs that the observations showed."""
    fitted = [each for each in observations if each.split == "fit" and each.figures]
    if not fitted:
        return estimate, set()
    with stages() as report:
        correction = fit_correction([(estimate, each) for each in fitted], report)
    profile = correction.applied_to(estimate)
    return profile.model_copy(update={"calibrated": _range_of(fitted)}), set(correction.observed)


def observations_of_runs(runs: pd.DataFrame, estimate: Profile) -> list[Observation]:
    def observation(run: pd.Series) -> Observation:
        workload = Scenario.parse(run.rates, run.ranks).workload(
            run.adapters, estimate.lengths, round(run.duration_s), run.get("seed", 0)
        )
        config = ServerConfig(run.slots, cold_start=not run.get("warm"), prefix_caching=False)
        figures = run[["mean_tpot_ms", "p50_ttft_ms", "mean_ttft_ms"]].to_dict()
        return Observation("run", run.split, workload.to_replay(), config, known(figures))

    return [observation(run) for _, run in runs.iterrows()]


def comparison(
    estimate: Profile, profile: Profile, observations: Sequence[Observation]
) -> pd.DataFrame:
    """A row for each figure: as measured, and as the twin gives it before and after."""
    rows = []
    for each in observations:
        before, after = each.simulated(estimate), each.simulated(profile)
        rows += [
            (each.name, each.split, name, measured, before[name], after[name])
            for name, measured in each.figures.items()
        ]
    columns = ["observation", "split", "figure", "measured", "estimated", "calibrated"]
    return pd.DataFrame(rows, columns=columns)


def errors_on_held_out(compared: pd.DataFrame, column: str = "calibrated") -> dict[str, float]:
    tests = compared[compared.split == "test"]
    errors_pct = 100 * (tests[column].fillna(0) / tests.measured - 1).abs()
    return {
        key: round(float(errors_pct[tests.figure == figure].agg(statistic)), 2)
        for key, (figure, statistic) in _ERRORS.items()
        if (tests.figure == figure).any()
    }


def _range_of(observations: Sequence[Observation]) -> CalibratedRange:
    """A closed loop's rate is not counted, since its traffic does not hold it."""
    rates_per_s = [
        each.traffic.expected_requests / span_s
        for each in observations
        if not each.traffic.concurrency and (span_s := np.ptp(each.traffic.requests.arrival_s))
    ]
    return CalibratedRange(
        max_adapters=max(len(each.traffic.ranks) for each in observations),
        max_slots=max(each.config.slots for each in observations),
        max_rank=max(
            each.config.max_rank or max(each.traffic.ranks, default=0) for each in observations
        ),
        max_rate_per_s=round(max(rates_per_s, default=0), 3),
    )
