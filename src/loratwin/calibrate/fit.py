"""Calibration from start to finish."""

from loratwin.calibrate import direct
from loratwin.calibrate.joint import refine_costs, with_first_use
from loratwin.calibrate.starting_point import starting_point
from loratwin.calibrate.trust import describe_errors
from loratwin.calibrate.validation import held_out_errors, validate
from loratwin.errors import InputError
from loratwin.estimate.gpus import Gpu
from loratwin.measure import Measurements
from loratwin.profile import Profile
from loratwin.progress import note


def calibrate(measurements: Measurements) -> Profile:
    """Fit on the micro-benchmarks and the `fit` runs, then state the errors on the `test` runs."""
    profile = fit_profile(measurements)
    errors = held_out_errors(validate(profile, measurements, splits=("test",)))
    profile = profile.model_copy(update={"held_out_errors": errors})
    note(describe_errors(profile))
    return profile


def fit_profile(measurements: Measurements, gpu: Gpu | None = None) -> Profile:
    """`gpu` describes the device, if its name does not tell."""
    testbed, engine = measurements.testbed, measurements.testbed.engine
    runs = measurements.runs.query("split == 'fit' and status != 'no_memory'")
    # A run whose client fell behind measures the client.
    usable = runs[~runs.client_behind & (runs.finished > 0)]
    needs = {
        "server start": measurements.capacity.dropna(subset="kv_tokens"),
        "step time": measurements.steps,
        "adapter load": measurements.loads,
        "timed run whose client kept up": usable,
    }
    if testbed.request_lengths is None:
        needs["timed run that served its traffic"] = usable[usable.status == "ok"]
    for noun, table in needs.items():
        if table.empty:
            raise InputError(f"The measurements of {testbed.name} hold no {noun}. Measure again.")
    ceiling = direct.fit_open_request_ceiling(runs)
    engine = engine.model_copy(update={"max_open_requests": ceiling})
    lengths = testbed.request_lengths or direct.fit_lengths(usable, engine.block_tokens)
    start = starting_point(testbed, gpu)
    first_guess = Profile(
        **dict(testbed.model_copy(update={"engine": engine, "request_lengths": lengths})),
        memory=direct.fit_memory(measurements.capacity, start.slot_tensors),
        step=direct.fit_steps(measurements.steps, engine.graph_tokens),
        load=direct.fit_loads(measurements.loads),
        calibrated=direct.calibrated_range(usable),
    )
    first_guess = with_first_use(first_guess, usable)
    return refine_costs(first_guess, measurements.steps, usable, start.physics)
