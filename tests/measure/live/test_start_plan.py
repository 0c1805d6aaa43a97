import json

import pytest
from pydantic import ValidationError

from loratwin import estimate_profile
from loratwin.core.errors import InputError
from loratwin.core.profile import load_profile
from loratwin.core.workload import Lengths, Scenario
from loratwin.measure.live import ProfilingSettings, default_model, plan_starts
from loratwin.measure.live.models import MICRO, model_shape, weights_gib
from loratwin.measure.live.start_plan import AdapterPool


@pytest.mark.parametrize(("effort", "count", "minutes"), [("standard", 3, 20), ("thorough", 6, 75)])
def test_gpu_plan_keeps_to_its_time_and_holds_runs_out(effort, count, minutes):
    starts = plan_starts(ProfilingSettings(effort=effort))
    runs = [run for start in starts for run in start.runs]
    assert len(starts) == count
    assert 0.6 * minutes < sum(start.estimated_s for start in starts) / 60 <= minutes
    for split in ("fit", "test"):
        loads = [run.load for run in runs if run.split == split]
        assert min(loads) < 0.5 < 1 < max(loads)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("ranks", [(4,), (64, 8), (8, 16, 32), (8, 16, 32, 64, 128)])
def test_every_run_finds_its_adapters_among_those_registered(device, ranks):
    starts = plan_starts(ProfilingSettings(device=device, ranks=ranks))
    assert len({start.name for start in starts}) == len(starts)
    for start in starts:
        pool = AdapterPool(start)
        for run in start.runs:
            workload = Scenario((1,), start.ranks).workload(run.adapters, Lengths.fixed(1, 1))
            names = set(pool.names_for(workload.ranks.tolist()))
            assert len(names) == run.adapters
            assert names <= {adapter.name for adapter in pool.resident}


def test_parallelism_decides_how_many_gpus_a_server_takes():
    assert ProfilingSettings(server_args=["-tp", 2, "--pipeline_parallel_size=2"]).gpus == 4


@pytest.mark.parametrize("words", [["--host=x"], ["--max_loras", "4"], ["--hos", "x"], ["-tp"]])
def test_arguments_that_would_spoil_the_plan_are_refused(words):
    with pytest.raises(ValidationError):
        ProfilingSettings(server_args=words)


def test_smaller_gpus_get_smaller_models():
    sizes = [default_model(gib).removeprefix("qwen2.5-") for gib in (80, 24, 16, 8)]
    assert sizes == ["7b", "3b", "1.5b", "0.5b"]


def test_built_in_qwen_has_the_published_shape():
    published = load_profile("h100-64gb-qwen-2.5-7b").model
    assert model_shape("qwen2.5-7b") == published.model_copy(update={"name": "qwen2.5-7b"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MixtralForCausalLM"], "num_local_experts": 8}, "num_experts_per_tok"),
        ({"architectures": ["BertModel"]}, "BertModel.*not a text generator"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(MICRO | changes))
    with pytest.raises(InputError, match=message):
        model_shape(str(tmp_path))


@pytest.mark.parametrize(
    "name", ["llama-3.1-8b", "Phi-4", "google/gemma-2-9b-it", "mixtral-8x7b", "qwen3.5-9b"]
)
def test_built_in_model_is_profiled_at_the_size_that_is_estimated(name):
    estimate = estimate_profile("h200-sxm", name)
    assert weights_gib(ProfilingSettings(model=name)) == pytest.approx(estimate.weights_gib, 0.01)
