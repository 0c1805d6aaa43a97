"""Calibration must recover a known profile from measurements made up with it."""

from dataclasses import replace
from itertools import product

import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin.core.errors import InputError
from loratwin.core.estimate import estimate_profile
from loratwin.core.profile import StepShape, Testbed, load_profile
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate, error_table, validate
from loratwin.measure.calibrate.calibration import fit_profile
from loratwin.measure.measurements import COLUMNS

PAIR_MS = 1.5e-6


@pytest.fixture(scope="module")
def truth():
    return load_profile(LLAMA)


@pytest.fixture(scope="module")
def measurements(truth):
    return made_up_measurements(truth)


def made_up_measurements(truth):
    capacity = [
        {"slots": g, "max_rank": r, "starts": True, "kv_tokens": truth.kv_tokens(g, r)}
        for g, r in product((8, 64), (8, 32))
    ]
    shapes = [
        StepShape(g, r, decode, prefill, decode * context, min(g, adapters, decode))
        for g, r, decode, prefill, context, adapters in product(
            (0, 8, 64), (8, 32), (1, 60, 300), (0, 900), (50, 500), (1, 60)
        )
    ]
    steps = [shape._asdict() | {"step_ms": truth.step_ms(shape)} for shape in shapes]
    loads = [
        {"rank": r, "from_cpu_ms": truth.load.from_cpu_ms(r), "from_disk_ms": 50} for r in (8, 32)
    ]
    cells = [(16, 16), (64, 8), (128, 8), (128, 32), (256, 16), (160, 64), (96, 16), (200, 32)]
    runs = [made_up_run(truth, *cell, "fit" if i < 6 else "test") for i, cell in enumerate(cells)]
    return Measurements(
        Testbed(**{name: getattr(truth, name) for name in Testbed.model_fields}),
        *map(pd.DataFrame, (capacity, steps, loads)),
        pd.DataFrame(runs).reindex(columns=list(COLUMNS["runs"])),
    )


def made_up_run(truth, adapters, slots, split):
    outcome = simulate_scenario(truth, Scenario((0.1,), (16,)), adapters, slots, 300)
    setting = {"rates": "0.1", "ranks": "16", "adapters": adapters, "slots": slots, "max_rank": 16}
    flags = {"split": split, "client_behind": False, "queue_full": False}
    return outcome.summary() | setting | flags | {"asked_output_tokens": 197, "max_waiting": 0}


@pytest.fixture(scope="module")
def fitted(measurements):
    return calibrate(measurements)


def test_calibration_recovers_the_profile_that_made_the_measurements(truth, fitted):
    assert fitted.kv_tokens(100, 16) == pytest.approx(truth.kv_tokens(100, 16), rel=1e-3)
    assert fitted.step.slot_token_ms == pytest.approx(truth.step.slot_token_ms, rel=0.15)
    assert fitted.request_lengths.correlation == pytest.approx(
        truth.request_lengths.correlation, abs=0.08
    )
    assert fitted.held_out_errors["tpot_pct"] < 3


def with_prompts(measurements, truth, *prompts):
    """Adds a step for each chunk of each prompt, on a GPU whose attention has a known cost."""
    shapes = [
        StepShape(8, 8, 0, 2000, done + 2000, 1, prefill_pairs=2000 * (done + 1000))
        for tokens in prompts
        for done in range(0, tokens, 2000)
    ]
    steps = pd.concat([measurements.steps, pd.DataFrame(shapes)], ignore_index=True)
    steps.loc[steps.prefill_tokens == 900, "prefill_pairs"] = 900**2 / 2
    gpu = truth.with_changes(step={"prefill_pair_ms": PAIR_MS})
    step_ms = gpu.step_ms(StepShape(*(steps[name] for name in StepShape._fields)))
    return replace(measurements, steps=steps.assign(step_ms=step_ms))


def test_long_prompts_give_the_cost_of_attention(truth):
    # The timed runs must come from the same GPU as the steps, or the fit splits the difference.
    measurements = made_up_measurements(truth.with_changes(step={"prefill_pair_ms": PAIR_MS}))
    fitted = fit_profile(with_prompts(measurements, truth, 8000, 16000))
    assert fitted.prefill_attention == (pytest.approx(PAIR_MS, rel=0.05), 0, True)
    assert fitted.step.prefill_token_ms == pytest.approx(truth.step.prefill_token_ms, rel=0.1)


def test_short_prompts_leave_attention_unmeasured(truth, measurements):
    one_run = replace(measurements, runs=measurements.runs.head(1))
    assert fit_profile(with_prompts(one_run, truth, 4000)).step.prefill_pair_ms == 0


def test_test_runs_change_the_stated_errors_and_nothing_else(measurements, fitted):
    runs = measurements.runs.copy()
    runs.loc[runs.split == "test", ["mean_tpot_ms", "total_tok_s", "mean_kv_share"]] *= 2
    other = calibrate(replace(measurements, runs=runs))
    assert other.held_out_errors["tpot_pct"] == pytest.approx(50, abs=2)
    assert other.model_copy(update={"held_out_errors": fitted.held_out_errors}) == fitted


def test_error_table_gives_plain_errors_and_the_papers_half_scale_smape(truth, measurements):
    runs = measurements.runs.assign(total_tok_s=measurements.runs.total_tok_s / 1.5)
    table = error_table(validate(truth, replace(measurements, runs=runs)))
    row = table.query("split == 'test' and figure == 'Throughput' and runs_kept == 'clean'").iloc[0]
    assert (row.runs, row.error_pct, row.paper_smape_pct) == pytest.approx((2, 50, 20))


def test_runs_whose_client_fell_behind_are_not_fitted_on(measurements):
    with pytest.raises(InputError, match="no timed run"):
        calibrate(replace(measurements, runs=measurements.runs.assign(client_behind=True)))


def test_known_gpu_starts_from_its_estimate_and_corrects_it():
    estimated = estimate_profile("h100-sxm", "llama-3.1-8b", vllm_version="0.32.0")
    truth = estimated.with_prefix_caching(False).model_copy(
        update={"physics": estimated.physics.scaled(curve=1.3, lora=0.8), "estimate": None}
    )
    fitted = fit_profile(made_up_measurements(truth))
    assert fitted.curve_ms(4096) == pytest.approx(truth.curve_ms(4096), rel=0.1)
    assert fitted.kv_tokens(100, 8) == pytest.approx(truth.kv_tokens(100, 8), abs=32)
    # Far from every measured step, where linear costs alone would be lost.
    for shape in (StepShape(8, 8, 0, 200, 200, 1), StepShape(200, 64, 100, 0, 9000, 20)):
        assert fitted.step_ms(shape) == pytest.approx(truth.step_ms(shape), rel=0.1)
