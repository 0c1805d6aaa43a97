"""Calibration from start to finish, whatever was measured. The estimate fills in the rest."""

import re

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.estimate import gpu_memory
from loratwin.core.estimate.constants import shipped_constants
from loratwin.core.estimate.gpus import Gpu, gpu_with_memory, known_gpus
from loratwin.core.estimate.layer_groups import kv_layout
from loratwin.core.estimate.model_files import ModelFiles
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Options, Server
from loratwin.core.profile import MemoryModel, Profile, Setup, Testbed
from loratwin.core.profile.engine import flags_of
from loratwin.core.profile.memory import SlotTensors
from loratwin.core.profile.observed_cache import with_kv_tokens
from loratwin.core.profile.shapes import config_of
from loratwin.core.progress import note
from loratwin.core.workload import ShareGptShape
from loratwin.measure import Measurements
from loratwin.measure.calibrate import regression
from loratwin.measure.calibrate.from_latencies import corrected, observations_of_runs
from loratwin.measure.calibrate.from_steps import refine_costs, with_first_use
from loratwin.measure.calibrate.parts import COSTS
from loratwin.measure.calibrate.validation import (
    comparison,
    describe_errors,
    errors_on_held_out,
    held_out_errors,
    validate,
    with_statement,
)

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
    estimate, tensors = measurements.estimate, None
    if estimate is None:
        estimate, tensors = _starting_point(measurements.testbed, gpu)
    if estimate is None:
        _require_every_table(measurements, started, usable)
    fields = dict(estimate or {}) | dict(_as_run(measurements.testbed, runs, usable))
    fields["memory"] = _memory(started, estimate, tensors)
    if measurements.testbed.model_json:
        fields["memory"] = _with_layers(fields["memory"], measurements.testbed)
    if not loads.empty:
        fields["load"] = regression.fit_loads(loads)
    if steps.empty:
        estimate = Profile(**fields)
        observations = [*measurements.observations, *observations_of_runs(usable, estimate)]
        profile, observed = corrected(estimate, observations)
    else:
        fields |= {"estimate": None, "physics": None}
        fields["step"] = regression.fit_steps(steps, fields["engine"].graph_tokens)
        fields["calibrated"] = None if usable.empty else regression.calibrated_range(usable)
        guess = with_first_use(Profile(**fields), usable)
        profile = refine_costs(guess, steps, usable, estimate.physics if estimate else None)
        observed = regression.costs_in_steps(steps) | (set() if usable.empty else {"frontend"})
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
        lengths = regression.fit_lengths(usable, engine.block_tokens)
    elif lengths is None and not usable.empty:
        raise InputError(
            f"The measurements of {testbed.name} hold no timed run that served its traffic. "
            "Measure again."
        )
    engine = engine.model_copy(
        update={"max_open_requests": regression.fit_open_request_ceiling(runs)}
    )
    return testbed.model_copy(
        update={"engine": engine, "request_lengths": lengths or ShareGptShape()}
    )


def _memory(
    started: pd.DataFrame, estimate: Profile | None, tensors: SlotTensors | None
) -> MemoryModel:
    table = started[["slots", "max_rank", "kv_tokens"]].drop_duplicates(["slots", "max_rank"])
    starts = list(table.itertuples(index=False))
    if estimate and len(starts) <= _FEW_STARTS:
        memory = with_kv_tokens(estimate, starts).memory
        if all(abs(memory.room_tokens(g, rank) / kv - 1) < _AGREEMENT for g, rank, kv in starts):
            return memory
    return regression.fit_memory(started, tensors)


def _with_layers(memory: MemoryModel, setup: Setup) -> MemoryModel:
    """These follow from the model and the flags, whatever the device."""
    server = _server(setup, gpu_with_memory(setup.device_memory_gib))
    groups, _, token_bytes = kv_layout(server)
    sizes = {
        "kv_bytes_per_token": token_bytes,
        "weights_gib": gpu_memory.weight_bytes(server) / gpu_memory.GIB,
    }
    return memory.model_copy(update={"groups": groups, **sizes})


def _starting_point(setup: Setup, gpu: Gpu | None) -> tuple[Profile | None, SlotTensors | None]:
    """Any NVIDIA GPU has the allocator's rounding, but only a known one has estimated costs."""
    gpu = gpu or _known_gpu(setup.device)
    if not (gpu or re.search("nvidia|tesla", setup.device, re.IGNORECASE)):
        return None, None
    try:
        server = _server(setup, gpu or gpu_with_memory(setup.device_memory_gib))
        estimate = profile_of(server, shipped_constants()) if gpu else None
    except InputError:  # a flag that the estimate does not cover
        return None, None
    if estimate:
        estimate = estimate.model_copy(update={"server_args": setup.server_args})
    return estimate, gpu_memory.slot_tensors(server)


def _known_gpu(device: str) -> Gpu | None:
    label = device.rpartition(" × ")[2]
    return next((gpu for gpu in known_gpus().values() if gpu.label == label), None)


def _server(setup: Setup, gpu: Gpu) -> Server:
    flags, engine = flags_of(setup.server_args), setup.engine
    options = Options(
        tensor_parallel=setup.gpus_per_server,
        quantization=flags.get("--quantization"),
        kv_dtype=flags.get("--kv-cache-dtype"),
        dtype=flags.get("--dtype"),
        state_dtype=flags.get("--mamba-ssm-cache-dtype"),
        language_model_only="--language-model-only" in flags,
        vllm_version=engine.vllm_version,
        max_num_seqs=engine.max_sequences,
        max_num_batched_tokens=engine.max_batched_tokens,
        max_model_len=engine.max_model_len,
        async_scheduling=engine.async_scheduling,
        enforce_eager=engine.graph_tokens == 0,
        fully_sharded_loras="--fully-sharded-loras" in flags,
    )
    config = setup.model_json or config_of(setup.model)
    return Server(gpu, ModelFiles(setup.model.name, config), options)
