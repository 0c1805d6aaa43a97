"""Fitting the costs so that the twin reproduces the micro-benchmarks and whole runs together.

Micro-benchmarks pin the costs of tokens, context and slots. Only whole runs show those of the
queue, of reloads and of the API server. Where there is an estimate for the GPU, a factor on each
of its parts is fitted with the linear costs, which then hold only what it lacks.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.profile import Profile, StepCosts
from loratwin.core.profile.costs import Physics
from loratwin.core.progress import ticking
from loratwin.measure.calibrate.regression import fit_terms, measured_shape, measured_terms, rounded
from loratwin.measure.calibrate.validation import simulate_run
from loratwin.measure.least_squares import Problem

# The log error that counts as one unit of misfit, about the noise of each figure.
_RUN_TOLERANCES = {
    "served_share": 0.015,
    "mean_tpot_ms": 0.05,
    "p50_ttft_ms": 0.15,
    "mean_ttft_ms": 0.4,
}
# Steps that the first guess already explains well are trusted more, within these bounds.
_STEP_TOLERANCES = (0.01, 0.06)
# The parts of an estimate that each get a factor: see `Physics.scaled`.
_FACTORS = ["curve", "lora", "launch"]
_LAUNCH_FACTORS = (0, 0.5, 0.7, 1, 1.4, 2)
# A step that takes less than this many times its launches is taken to wait for them.
_LAUNCH_BOUND_SHARE = 1.1
# The fit counts each cost as a share of a step. It may be this far from the first guess.
_DOUBT, _PROBE = 0.5, 0.02
_ROUNDS, _LEAST_GAIN = 3, 0.03
_FIRST_USE_MS = (0, *np.geomspace(25, 1600, 25).round().tolist())


def refine_costs(
    profile: Profile, steps: pd.DataFrame, runs: pd.DataFrame, physics: Physics | None = None
) -> Profile:
    shape, terms = measured_shape(steps), measured_terms(steps, profile.engine.graph_tokens)
    costs = pd.Series(profile.step.model_dump() | {"reload_factor": 1.0})
    if physics:
        costs = _starting_from(physics, profile, steps, terms).combine_first(costs)
    if runs.empty:
        return _with_costs(profile, costs, physics)
    # Only the steps of long prompts show attention, and the runs would outweigh those few.
    units = _cost_units(profile, terms, steps, runs).drop("prefill_pair_ms", errors="ignore")
    if physics:
        units = pd.concat([units, pd.Series(1.0, _FACTORS)])
    measured = runs.assign(served_share=runs.total_tok_s / runs.offered_tok_s)
    measured_figures = measured[list(_RUN_TOLERANCES)].to_numpy()
    # All the steps together weigh as much as one figure of all the runs.
    weights = np.append(np.ones(measured_figures.size), np.full(len(steps), len(runs) / len(steps)))
    guessed_ms = _with_costs(profile, costs, physics).step_ms(shape)
    step_scatter = np.sqrt(np.mean(np.log(guessed_ms / steps.step_ms) ** 2))
    step_tolerance = np.clip(3 * step_scatter, *_STEP_TOLERANCES)

    def profile_at(point: NDArray) -> Profile:
        fitted = (point * units).map(rounded)
        return _with_costs(profile, pd.concat([fitted, costs[["prefill_pair_ms"]]]), physics)

    def misfits(point: NDArray) -> NDArray:
        trial = profile_at(point)
        run_errors = np.log(_simulated_figures(trial, runs) / measured_figures)
        step_ms = trial.step_ms(shape)
        return np.append(
            np.nan_to_num(run_errors / list(_RUN_TOLERANCES.values())),
            np.log(step_ms / steps.step_ms) / step_tolerance,
        )

    guess = (costs[units.index] / units).to_numpy()
    lowest = np.where(units.index == "base_ms", guess / 10, 0)
    problem = Problem(
        misfits, guess, _DOUBT**2 * np.eye(len(guess)), _PROBE, weights, lowest, cliffs=1
    )
    with ticking(lambda: f"Calibrating {profile.name}"):
        point = problem.solve(guess, _ROUNDS, _LEAST_GAIN)
    return profile_at(point)


def _starting_from(
    physics: Physics, profile: Profile, steps: pd.DataFrame, terms: pd.DataFrame
) -> pd.Series:
    """The linear costs and factors that explain the steps best, over a few launch times."""
    shape, step_ms = measured_shape(steps), steps.step_ms.to_numpy()

    def part_ms(**factor: float) -> NDArray:
        alone = physics.scaled(**dict.fromkeys(_FACTORS, 0.0) | factor)
        bare = profile.model_copy(update={"physics": alone, "step": StepCosts(base_ms=1e-3)})
        return np.asarray(bare.step_ms(shape)) - 1e-3

    terms = terms.assign(curve=part_ms(curve=1), lora=part_ms(lora=1))
    guesses = []
    for launch in _LAUNCH_FACTORS:
        waits_for_gpu = step_ms > _LAUNCH_BOUND_SHARE * part_ms(launch=launch)
        if waits_for_gpu.mean() >= 0.5:
            fitted = fit_terms(terms[waits_for_gpu], step_ms[waits_for_gpu])
            guesses.append(pd.Series(fitted | {"launch": launch}))

    def misfit(guess: pd.Series) -> float:
        trial = _with_costs(profile, pd.concat([guess, pd.Series({"reload_factor": 1})]), physics)
        return float(np.abs(np.log(trial.step_ms(shape) / step_ms)).mean())

    return min(guesses, key=misfit)


def _simulated_figures(profile: Profile, runs: pd.DataFrame) -> NDArray:
    outcomes = (simulate_run(profile, run) for run in runs.itertuples())
    ttfts = ((o, o.latency("ttft", finished_only=True)) for o in outcomes)
    figures = [(o.served_share, o.tpot.mean_ms, ttft.p50_ms, ttft.mean_ms) for o, ttft in ttfts]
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


def _with_costs(profile: Profile, costs: pd.Series, physics: Physics | None) -> Profile:
    return profile.model_copy(
        update={
            "step": StepCosts(**costs.drop(["reload_factor", *_FACTORS], errors="ignore")),
            "physics": physics.scaled(**costs[_FACTORS]) if physics else Physics(),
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
        outcomes = (simulate_run(trial, run) for run in unqueued.itertuples())
        ttfts = [outcome.latency("ttft", finished_only=True) for outcome in outcomes]
        skews = np.array([ttft.mean_ms / ttft.p50_ms for ttft in ttfts])
        return np.log(skews * unqueued.p50_ttft_ms / unqueued.mean_ttft_ms).abs().mean()

    loads = (profile.load.model_copy(update={"first_use_ms": float(ms)}) for ms in _FIRST_USE_MS)
    return min((profile.model_copy(update={"load": load}) for load in loads), key=misfit)
