"""Fitting the costs so that the twin reproduces the micro-benchmarks and whole runs together.

Micro-benchmarks pin the costs of tokens, context and slots. Only whole runs show those of the
queue, of reloads and of the front end.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import least_squares

from loratwin.calibrate.direct import measured_terms, rounded
from loratwin.calibrate.validation import simulate_run
from loratwin.profile import Profile, StepCosts

# The log error that counts as one unit of misfit, about the noise of each figure.
_RUN_TOLERANCES = {
    "served_share": 0.015,
    "mean_tpot_ms": 0.05,
    "p50_ttft_ms": 0.15,
    "mean_ttft_ms": 0.4,
}
_STEP_TOLERANCE = 0.06
# The twin is chaotic at small scales, so slopes are taken over this share of a step's time.
_PROBE_SHARE = 0.02
_MAX_ROUNDS = 7


def refine_costs(
    profile: Profile, steps: pd.DataFrame, runs: pd.DataFrame, report: Callable[[str], None]
) -> Profile:
    terms = measured_terms(steps, profile.engine.graph_tokens)
    units = _cost_units(profile, terms, steps, runs)
    measured = runs.assign(served_share=runs.total_tok_s / runs.offered_tok_s)
    measured_figures = measured[list(_RUN_TOLERANCES)].to_numpy()
    # All the steps together weigh as much as one figure of all the runs.
    step_weight = np.sqrt(len(runs) / len(steps))
    seen: dict[bytes, NDArray] = {}

    def misfits(point: NDArray) -> NDArray:
        if point.tobytes() not in seen:
            trial = _with_costs(profile, point * units)
            run_errors = np.log(_simulated_figures(trial, runs) / measured_figures)
            step_ms = terms.to_numpy() @ (point * units)[terms.columns].to_numpy()
            step_misfits = _softened(np.log(step_ms / steps.step_ms.to_numpy()) / _STEP_TOLERANCE)
            run_misfits = _softened(np.nan_to_num(run_errors / list(_RUN_TOLERANCES.values())))
            seen[point.tobytes()] = np.append(run_misfits, step_weight * step_misfits)
        return seen[point.tobytes()]

    def slopes(point: NDArray) -> NDArray:
        report(f"{profile.name}: misfit {np.mean(misfits(point) ** 2):.3f}")
        probes = point + _PROBE_SHARE * np.eye(len(point))
        return np.column_stack([misfits(p) - misfits(point) for p in probes]) / _PROBE_SHARE

    start = pd.Series(profile.step.model_dump() | {"reload_factor": 1.0})[units.index] / units
    lowest = np.where(units.index == "base_ms", start["base_ms"] / 10, 0)
    start = np.maximum(start.to_numpy(), lowest + _PROBE_SHARE / 4)
    fit = least_squares(misfits, start, slopes, (lowest, np.inf), ftol=5e-3, max_nfev=_MAX_ROUNDS)
    return _with_costs(profile, (np.where(fit.x < 1e-4, lowest, fit.x) * units).map(rounded))


def _softened(misfit: NDArray) -> NDArray:
    """Its square grows like the absolute value, so a run near a cliff cannot rule the fit."""
    return np.sign(misfit) * np.sqrt(2 * (np.sqrt(1 + misfit**2) - 1))


def _simulated_figures(profile: Profile, runs: pd.DataFrame) -> NDArray:
    outcomes = (simulate_run(profile, run) for run in runs.itertuples())
    figures = [(o.served_share, o.tpot.mean_ms, o.ttft.p50_ms, o.ttft.mean_ms) for o in outcomes]
    return np.maximum(figures, 1e-6)


def _cost_units(
    profile: Profile, terms: pd.DataFrame, steps: pd.DataFrame, runs: pd.DataFrame
) -> pd.Series:
    """For each cost, the value at which it would fill a step where it matters most."""
    typical_steps = runs.assign(
        decode_tokens=runs.mean_running,
        prefill_tokens=runs.mean_running * (runs.total_tok_s / runs.output_tok_s - 1),
        context_tokens=runs.mean_running * profile.request_lengths.mean_prompt_tokens,
        adapters=np.minimum(runs.slots, runs.mean_running),
        waiting=runs.mean_waiting,
        skipped=runs.mean_waiting,
    )
    run_terms = measured_terms(typical_steps, profile.engine.graph_tokens)
    per_ms = pd.concat(
        [terms.div(steps.step_ms, axis=0), run_terms.div(runs.mean_tpot_ms, axis=0)]
    ).max()
    units = (1 / per_ms.where(per_ms > 0)).fillna(0)
    return pd.concat(
        [units, pd.Series({"frontend_ms": runs.p50_ttft_ms.min(), "reload_factor": 4})]
    )[lambda unit: unit > 0]


def _with_costs(profile: Profile, costs: pd.Series) -> Profile:
    return profile.model_copy(
        update={
            "step": StepCosts(**costs.drop("reload_factor")),
            "load": profile.load.model_copy(update={"reload_factor": float(costs.reload_factor)}),
        }
    )
