import numpy as np
import pytest

from loratwin.measure.published import PUBLISHED_TESTBEDS


@pytest.fixture(params=PUBLISHED_TESTBEDS)
def measured(request, published):
    return published[request.param]


def test_every_finished_run_and_start_is_imported(published):
    llama, qwen = (published[name] for name in PUBLISHED_TESTBEDS)
    assert [(m.runs.split == "fit").sum() for m in (llama, qwen)] == [161, 163]
    assert (llama.runs.split == "test").sum() == 475
    assert (qwen.runs.split == "test").sum() == 483
    assert [(len(m.capacity), len(m.loads)) for m in (llama, qwen)] == [(42, 6)] * 2


def test_each_cell_appears_once(measured):
    assert not measured.runs.duplicated(["split", "rates", "ranks", "slots", "adapters"]).any()


def test_only_refusals_lack_figures(measured):
    runs = measured.runs
    assert runs.mean_tpot_ms.isna().equals(runs.status == "no_memory")
    assert (runs.offered_req_s > 0).all()


def test_light_runs_serve_what_is_offered(measured):
    light = measured.runs.query("max_waiting < 10")
    assert (light.total_tok_s / light.offered_tok_s).between(0.9, 1.1).all()


def test_more_slots_leave_less_kv_cache(measured):
    started = measured.capacity.query("starts")
    assert (started.groupby("max_rank").kv_tokens.diff().dropna() < 0).all()
    assert started.kv_tokens.min() >= measured.testbed.engine.max_model_len


def test_steps_fit_the_engine_and_take_plausible_times(measured):
    steps = measured.steps
    assert (steps.decode_tokens + steps.prefill_tokens).between(1, 2048).all()
    assert (steps.adapters <= steps.slots).all()
    assert steps.step_ms.between(10, 300).all()


def test_step_time_grows_with_the_adapters_in_the_batch(measured):
    steps = measured.steps.query("slots == 300 and prefill_tokens == 0 and decode_tokens > 200")
    assert np.corrcoef(steps.adapters, steps.step_ms)[0, 1] > 0.98
