import pytest

from loratwin.measure.calibrate import calibrate
from loratwin.measure.environments import cpu_server_unavailable
from loratwin.measure.live import ProfilingSettings, collect, measure_start, plan_starts


@pytest.mark.vllm
def test_quick_profile_of_the_cpu_server_fills_every_table(tmp_path):
    if reason := cpu_server_unavailable():
        pytest.skip(reason)
    settings = ProfilingSettings(model="micro", device="cpu", effort="quick")
    for start in plan_starts(settings):
        measure_start(settings, start.name, tmp_path)
    measured = collect(settings, tmp_path)

    assert list(measured.capacity.kv_tokens) == [2048]
    assert measured.testbed.engine.block_tokens == 32
    assert set(measured.steps.benchmark) >= {"decode", "prefill"}
    assert measured.steps.adapters.max() == 2
    assert list(measured.loads["rank"]) == [8, 16, 32]
    assert list(measured.runs.split) == ["fit", "test", "fit"]
    assert (measured.runs.finished > 0).all()
    # Whether the client kept up depends on what else the machine is doing.
    measured.runs["client_behind"] = False
    assert "throughput_pct" in calibrate(measured).held_out_errors
