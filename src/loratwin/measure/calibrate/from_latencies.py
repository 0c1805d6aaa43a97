"""Correcting an estimate so that the twin reproduces observations from outside.

Each part gets a factor. The estimate is the prior, so a part that is not seen stays near it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.estimate.server import DEFAULT_MAX_RANK
from loratwin.core.profile import CalibratedRange, Profile
from loratwin.core.progress import ticking
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import Scenario
from loratwin.measure.calibrate.parts import COSTS, OF_THE_HOST, PARTS, shares_of, with_factors
from loratwin.measure.least_squares import Problem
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
_PROBE, _ROUNDS, _LEAST_GAIN = 0.05, 6, 0.01
# The loss ignores outliers, and at first all that the estimate gets wrong would be one. So a first
# descent has tolerances this many times as wide, and a far wider prior.
_SOFTNESS = 3
# A cost counts as observed if the observations cut the doubt about it to this share.
_OBSERVED_SHARE = 0.5
_NEGLIGIBLE_SHARE = 1e-6
# Light traffic hardly shows what tokens cost, and a fit that made them free would flatter heavy
# traffic. That cost comes from kernel tables, so its parts together keep at least this share.
_OF_TOKENS, _LEAST_TOKEN_SHARE = ["curve", "prefill", "lora_token"], 0.6

Case = tuple[Profile, Observation]  # with the estimate of the server that was observed


class Correction(NamedTuple):
    factors: dict[str, float]
    observed: tuple[str, ...]  # of `COSTS`
    loss: float

    def applied_to(self, estimate: Profile) -> Profile:
        return with_factors(estimate, self.factors)


def fit_correction(cases: Sequence[Case]) -> Correction:
    """A step that waits for its launches hides all else, so a fit without them is tried too."""
    as_estimated = pd.Series(1.0, list(PARTS))
    starts = [as_estimated, as_estimated.mask(as_estimated.index == "launch", 0)]
    misfits = [_misfits(cases, start) for start in starts]
    if np.abs(misfits[0] - misfits[1]).max() < 1:
        del starts[1]
    return min((_fit_from(start, cases) for start in starts), key=lambda fit: fit.loss)


def _fit_from(start: pd.Series, cases: Sequence[Case]) -> Correction:
    """A point of the fit holds the factor common to all parts, and each as a share of a step."""
    times, (estimate, first) = _times_as_slow(cases, start), cases[0]
    slots = max(observation.config.slots for _, observation in cases)
    shares = shares_of(estimate, slots, first.config.max_rank or DEFAULT_MAX_RANK, times)
    shares = shares[shares > _NEGLIGIBLE_SHARE]

    of_tokens = shares.index.isin(_OF_TOKENS)
    least = _LEAST_TOKEN_SHARE * min(1, times) * shares[of_tokens].sum()

    def factors(point: NDArray) -> pd.Series:
        lacking = max(0, least - point[1:][of_tokens].sum()) * (shares.index == "curve")
        return ((point[1:] + lacking) / shares).reindex(list(PARTS), fill_value=1.0)

    # A probe lengthens a step by its own size, so only on a cliff does a figure move far more.
    cliffs, (mean, covariance) = 2 * _PROBE / _tolerances(cases), _prior(shares, times)
    problem = Problem(
        lambda point: _misfits(cases, factors(point)),
        *(mean, covariance, _PROBE),
        lowest=0,
        cliffs=cliffs,
        prior_has_outliers=True,
    )
    softer = replace(
        problem,
        misfits=lambda at: problem.misfits(at) / _SOFTNESS,
        prior_covariance=covariance * _SOFTNESS**4,
        cliffs=cliffs / _SOFTNESS,
    )
    parts = shares * start[shares.index] * np.where(shares.index.isin(OF_THE_HOST), 1, times)
    point = np.append(1 if _is_far_off(times) else times, parts)
    for each in (softer, problem):
        point = each.solve(point, _ROUNDS, _LEAST_GAIN)
    covariance_left = problem.covariance_at(point)

    def is_observed(cost: str) -> bool:
        own = np.append(0, [PARTS[name].cost == cost for name in shares.index])
        return bool(own @ covariance_left @ own < _OBSERVED_SHARE**2 * (own @ covariance @ own))

    return Correction(
        {name: float(f"{value:.4g}") for name, value in factors(point).items()},
        tuple(filter(is_observed, COSTS)),
        problem.loss(point, problem.misfits(point)),
    )


def _prior(shares: pd.Series, times_as_slow: float) -> tuple[NDArray, NDArray]:
    """Its mean and covariance."""
    in_step, is_far_off = ~shares.index.isin(OF_THE_HOST), _is_far_off(times_as_slow)
    mean = shares.to_numpy() * np.where(in_step & is_far_off, times_as_slow, 1)
    own = np.hypot(_OWN_DOUBT * mean, _STEP_DOUBT) * np.where(~in_step | is_far_off, _WIDER, 1)
    common = _COMMON_DOUBT * np.append(1, mean * in_step)
    return np.append(1, mean), np.diag(np.append(0, own**2)) + np.outer(common, common)


def _is_far_off(times_as_slow: float) -> bool:
    return max(times_as_slow, 1 / times_as_slow) > _FAR_OFF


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
    with ticking(lambda: "Calibrating"):
        correction = fit_correction([(estimate, each) for each in fitted])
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
