"""Calibration from start to finish, whatever was measured. The estimate fills in the rest."""

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpus import Gpu
from loratwin.core.profile import MemoryModel, Profile, Testbed
from loratwin.core.profile.observed_cache import with_kv_tokens
from loratwin.core.progress import note
from loratwin.core.workload import ShareGptShape
from loratwin.measure import Measurements
from loratwin.measure.calibrate import direct
from loratwin.measure.calibrate.corrected import (
    comparison,
    corrected,
    errors_on_held_out,
    observations_of_runs,
)
from loratwin.measure.calibrate.joint import refine_costs, with_first_use
from loratwin.measure.calibrate.parts import COSTS
from loratwin.measure.calibrate.starting_point import StartingPoint, starting_point
from loratwin.measure.calibrate.trust import describe_errors, with_statement
from loratwin.measure.calibrate.validation import held_out_errors, validate

# The memory model has three numbers, so it would fit three starts even if it were wrong. With so
# few, the estimate is moved to them instead, if it then agrees with each within this share.
_FEW_STARTS, _AGREEMENT = 3, 0.02


def calibrate(measurements: Measurements) -> Profile:
    """Fit on all but the `test` runs, and then state the errors on those."""
    return calibrate_and_compare(measurements)[0]


def calibrate_and_compare(measurements: Measurements) -> tuple[Profile, pd.DataFrame]:
    """The calibrated profile, and its `comparison` with the observations."""
    profile = fit_profile(measurements)
    compared = comparison(measurements.estimate or profile, profile, measurements.observations)
    errors = errors_on_held_out(compared)
    if (measurements.runs.split == "test").any():
        errors = held_out_errors(validate(profile, measurements, splits=("test",)))
    profile = with_statement(profile.model_copy(update={"held_out_errors": errors}))
    note(describe_errors(profile))
    return profile, compared


def fit_profile(measurements: Measurements, gpu: Gpu | None = None) -> Profile:
    """`gpu` describes the device, if its name does not tell."""
    runs = measurements.runs.query("split == 'fit' and status != 'no_memory'")
    # A run whose client fell behind measures the client.
    usable = runs[~runs.client_behind & (runs.finished > 0)]
    steps, loads = measurements.steps, measurements.loads
    started = measurements.capacity.dropna(subset="kv_tokens")
    start = StartingPoint(estimate=measurements.estimate)
    if start.estimate is None:
        start = starting_point(measurements.testbed, gpu)
    if start.estimate is None:
        _require_every_table(measurements, started, usable)
    fields = dict(start.estimate or {}) | dict(_as_run(measurements.testbed, runs, usable))
    fields["memory"] = _memory(started, start)
    if not loads.empty:
        fields["load"] = direct.fit_loads(loads)
    if steps.empty:
        estimate = Profile(**fields)
        observations = [*measurements.observations, *observations_of_runs(usable, estimate)]
        profile, observed = corrected(estimate, observations)
    else:
        fields |= {"estimate": None, "physics": None}
        fields["step"] = direct.fit_steps(steps, fields["engine"].graph_tokens)
        fields["calibrated"] = None if usable.empty else direct.calibrated_range(usable)
        profile = refine_costs(
            with_first_use(Profile(**fields), usable), steps, usable, start.physics
        )
        observed = direct.costs_in_steps(steps) | (set() if usable.empty else {"frontend"})
    observed |= set() if loads.empty else {"cpu_load", "disk_load"}
    basis = {cost: "observed" if cost in observed else "estimated" for cost in COSTS}
    return profile.model_copy(update={"cost_basis": basis})


def _require_every_table(
    measurements: Measurements, started: pd.DataFrame, usable: pd.DataFrame
) -> None:
    testbed = measurements.testbed
    needs = {
        "server start": started,
        "step time": measurements.steps,
        "adapter load": measurements.loads,
        "timed run whose client kept up": usable,
    }
    for noun, table in needs.items():
        if table.empty:
            raise InputError(
                f"The measurements of {testbed.name} hold no {noun}, and there is no estimate for "
                f"{testbed.device} to fill that in. Measure again."
            )


def _as_run(testbed: Testbed, runs: pd.DataFrame, usable: pd.DataFrame) -> Testbed:
    """With what the timed runs show of the client."""
    engine, lengths = testbed.engine, testbed.request_lengths
    if lengths is None and (usable.status == "ok").any():
        lengths = direct.fit_lengths(usable, engine.block_tokens)
    elif lengths is None and not usable.empty:
        raise InputError(
            f"The measurements of {testbed.name} hold no timed run that served its traffic. "
            "Measure again."
        )
    engine = engine.model_copy(update={"max_open_requests": direct.fit_open_request_ceiling(runs)})
    return testbed.model_copy(
        update={"engine": engine, "request_lengths": lengths or ShareGptShape()}
    )


def _memory(started: pd.DataFrame, start: StartingPoint) -> MemoryModel:
    table = started[["slots", "max_rank", "kv_tokens"]].drop_duplicates(["slots", "max_rank"])
    starts = list(table.itertuples(index=False))
    if start.estimate and len(starts) <= _FEW_STARTS:
        memory = with_kv_tokens(start.estimate, starts).memory
        if all(abs(memory.room_tokens(g, rank) / kv - 1) < _AGREEMENT for g, rank, kv in starts):
            return memory
    return direct.fit_memory(started, start.slot_tensors)
