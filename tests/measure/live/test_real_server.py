import pytest

from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate

pytestmark = [pytest.mark.vllm, pytest.mark.alone]


def test_quick_profile_of_the_cpu_server_fills_every_table(real):
    measured = Measurements.load(real.folder / "measurements")
    assert list(measured.capacity.kv_tokens) == [2048]
    assert measured.testbed.engine.block_tokens == 32
    assert set(measured.steps.benchmark) >= {"decode", "prefill"}
    assert measured.steps.adapters.max() == 2
    assert list(measured.loads["rank"]) == [8]
    assert list(measured.runs.split) == ["fit", "test", "fit"]
    assert (measured.runs.finished > 0).all()
    # Whether the client kept up depends on what else the machine is doing.
    measured.runs["client_behind"] = False
    assert "throughput_pct" in calibrate(measured).held_out_errors
