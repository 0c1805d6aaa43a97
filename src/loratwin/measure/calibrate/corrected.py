"""A profile from an estimate and observations, and how it compares with them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from loratwin.core.profile import CalibratedRange, Profile
from loratwin.core.progress import stages
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import Scenario
from loratwin.measure.calibrate.correction import fit_correction
from loratwin.measure.observation import THROUGHPUT, Observation, known

# For each key of `held_out_errors`: its figure, and how the errors of several runs are joined.
_ERRORS = {
    "throughput_pct": (THROUGHPUT, "mean"),
    "tpot_pct": ("mean_tpot_ms", "mean"),
    "ttft_pct": ("mean_ttft_ms", "median"),
    "p50_ttft_pct": ("p50_ttft_ms", "median"),
}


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
