"""Fitting the costs so that the twin reproduces the micro-benchmarks and whole runs together.

Micro-benchmarks pin the costs of tokens, context and slots. Only whole runs show those of the
queue, of reloads and of the API server.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.calibrate.descent import descend
from loratwin.calibrate.direct import measured_shape, measured_terms, rounded
from loratwin.calibrate.validation import simulate_run
from loratwin.profile import Profile, StepCosts
from loratwin.progress import note

# The log error that counts as one unit of misfit, about the noise of each figure.
_RUN_TOLERANCES = {
    "served_share": 0.015,
    "mean_tpot_ms": 0.05,
    "p50_ttft_ms": 0.15,
    "mean_ttft_ms": 0.4,
}
# Steps that the first guess already explains well are trusted more, within these bounds.
_STEP_TOLERANCES = (0.01, 0.06)
_FIRST_USE_MS = (0, *np.geomspace(25, 1600, 25).round().tolist())


def refine_costs(profile: Profile, steps: pd.DataFrame, runs: pd.DataFrame) -> Profile:
    shape, graph_tokens = measured_shape(steps), profile.engine.graph_tokens
    terms = measured_terms(steps, graph_tokens)
    units = _cost_units(profile, terms, steps, runs)
    measured = runs.assign(served_share=runs.total_tok_s / runs.offered_tok_s)
    measured_figures = measured[list(_RUN_TOLERANCES)].to_numpy()
    # All the steps together weigh as much as one figure of all the runs.
    weights = np.append(np.ones(measured_figures.size), np.full(len(steps), len(runs) / len(steps)))
    guessed_ms = profile.step.step_ms(shape, graph_tokens)
    step_scatter = np.sqrt(np.mean(np.log(guessed_ms / steps.step_ms) ** 2))
    step_tolerance = np.clip(3 * step_scatter, *_STEP_TOLERANCES)

    def misfits(point: NDArray) -> NDArray:
        trial = _with_costs(profile, point * units)
        run_errors = np.log(_simulated_figures(trial, runs) / measured_figures)
        step_ms = trial.step.step_ms(shape, graph_tokens)
        return np.append(
            np.nan_to_num(run_errors / list(_RUN_TOLERANCES.values())),
            np.log(step_ms / steps.step_ms) / step_tolerance,
        )

    start = pd.Series(profile.step.model_dump() | {"reload_factor": 1.0})[units.index] / units
    lowest = np.where(units.index == "base_ms", start["base_ms"] / 10, 0)
    for round_number, (point, loss) in enumerate(
        descend(misfits, weights, start.to_numpy(), lowest)
    ):
        note(f"Calibrating {profile.name}: round {round_number}, misfit {loss:.3f}")
        costs = (point * units).map(rounded)
    return _with_costs(profile, costs)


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
    others = pd.Series({"frontend_ms": runs.p50_ttft_ms.min(), "reload_factor": 4})
    return pd.concat([1 / per_ms[per_ms > 0], others])


def _with_costs(profile: Profile, costs: pd.Series) -> Profile:
    return profile.model_copy(
        update={
            "step": StepCosts(**costs.drop("reload_factor")),
            "load": profile.load.model_copy(update={"reload_factor": float(costs.reload_factor)}),
        }
    )


def with_first_use(profile: Profile, runs: pd.DataFrame) -> Profile:
    """Fit the stall at each adapter's first request, which no micro-benchmark shows.

    In a run that never queues, it is what lifts mean TTFT above the median. Its effect grows with
    its square, so a descent that starts at zero would find no slope.
    """
    unqueued = runs[(runs.slots == runs.adapters) & (runs.max_waiting == 0)]
    if "warm" in runs:
        unqueued = unqueued[~unqueued.warm]
    if unqueued.empty:
        return profile

    def misfit(trial: Profile) -> float:
        ttfts = [simulate_run(trial, run).ttft for run in unqueued.itertuples()]
        skews = np.array([ttft.mean_ms / ttft.p50_ms for ttft in ttfts])
        return np.log(skews * unqueued.p50_ttft_ms / unqueued.mean_ttft_ms).abs().mean()

    loads = (profile.load.model_copy(update={"first_use_ms": float(ms)}) for ms in _FIRST_USE_MS)
    return min((profile.model_copy(update={"load": load}) for load in loads), key=misfit)
