"""Any table of measurements may be missing, where the GPU has an estimate."""

from pathlib import Path

import pytest

from loratwin import InputError, estimate_profile
from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate

CPU = Path(__file__).parents[3] / "resources" / "cpu-micro-llama"
ESTIMATE = estimate_profile("h100-sxm", "llama-3.1-8b")


@pytest.fixture
def folder(tmp_path):
    """The CPU testbed's tables, as if an H100 had given them."""
    measured = Measurements.load(CPU)
    testbed = measured.testbed.model_copy(
        update={"device": ESTIMATE.device, "device_memory_gib": ESTIMATE.device_memory_gib}
    )
    Measurements(testbed, measured.capacity, measured.steps, measured.loads, measured.runs).save(
        tmp_path
    )
    return tmp_path


def without(folder, *tables):
    for table in tables:
        (folder / f"{table}.csv").unlink()
    return Measurements.load(folder)


def test_steps_alone_leave_the_rest_to_the_estimate(folder):
    profile = calibrate(without(folder, "capacity", "loads", "runs"))
    basis = profile.cost_basis
    assert (basis["step"], basis["cpu_load"], basis["frontend"]) == ("observed", *["estimated"] * 2)
    assert profile.load.cpu_ms > 0 and profile.calibrated is None and not profile.held_out_errors


def test_timed_runs_alone_correct_the_estimate(folder):
    profile = calibrate(without(folder, "steps", "loads"))
    assert profile.cost_basis["step"] == "observed" and profile.estimate
    assert profile.kv_tokens(6, 32) == 2048
    assert profile.held_out_errors["tpot_pct"] < 25


def test_device_without_an_estimate_needs_every_table(tmp_path):
    Measurements.load(CPU).save(tmp_path)
    with pytest.raises(InputError, match="no adapter load, and there is no estimate"):
        calibrate(without(tmp_path, "loads"))
