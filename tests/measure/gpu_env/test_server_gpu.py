"""The `server-gpu` environment, and what its vLLM makes of every command line of loratwin's."""

import json
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from support.toy import LLAMA

from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate
from loratwin.measure.live import ProfilingSettings, launch, plan_starts
from loratwin.measure.live.start_plan import AdapterPool
from loratwin.measure.live.vllm_process import Server

pytestmark = pytest.mark.server_gpu
CPU_MEASUREMENTS = Path(__file__).parents[3] / "resources" / "cpu-micro-llama"
NAMES = ["plain", "team a", "a=b", "x,y", "-dash", "--flag_like.name", "@file", "{brace", "日本語"]


def loratwin(*words):
    line = [sys.executable, "-m", "loratwin", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def profiling_lines(folder):
    for device, effort in product(("gpu", "cpu"), ("standard", "quick")):
        model = "qwen2.5-7b" if device == "gpu" else "micro"
        settings = ProfilingSettings(model=model, device=device, effort=effort)
        model_folder = launch.prepare_model(settings, folder / model)
        for start in plan_starts(settings):
            words = ["vllm", "serve", str(model_folder), *launch.measuring_args(settings)]
            words += launch.lora_args(start, AdapterPool(start), folder)
            yield f"{device} {effort} {start.name}", words + Server(8000, "base", folder).args


def printed_lines(folder):
    rates = folder / "rates.csv"
    rates.write_text("adapter,rate\n" + "".join(f'"{name}",0.1\n' for name in NAMES), "utf-8")
    calibrate(Measurements.load(CPU_MEASUREMENTS)).save(folder / "measured.json")
    for name, flags in {
        "plan shipped": [LLAMA],
        "plan longer": [LLAMA, "--max-model-len", 8192, "--model", "org/model"],
        "plan measured": [folder / "measured.json"],
    }.items():
        out = folder / name
        loratwin("plan", rates, "--rank", 8, "--out", out, "--profile", *flags)
        yield name, shlex.split((out / "serve.sh").read_text("utf-8").splitlines()[-1])
    advice = loratwin("recommend", "--profile", LLAMA, "--rates", "0.4", "--ranks", "8,12")
    yield "recommend", ["vllm", "serve", "org/model", *advice["vllm_flags"].split()]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("lines"), ProfilingSettings()
    lines = dict([*profiling_lines(folder), *printed_lines(folder)])
    lines["wrong flag"] = [*lines["recommend"], "--no-such-flag"]
    lines["wrong limits"] = [*lines["gpu quick slots8-rank32"], "--max-cpu-loras", "1"]
    given, taken = folder / "lines.json", folder / "answers.json"
    given.write_text(json.dumps(lines))
    vllm = launch.find_vllm(settings)
    # Without a GPU, vLLM can make a config only for the CPU.
    variables = launch.server_environment(settings, vllm, []) | {"VLLM_TARGET_DEVICE": "cpu"}
    script = Path(__file__).with_name("inside.py")
    subprocess.run([launch.python_beside(vllm), script, given, taken], env=variables, check=True)
    return json.loads(taken.read_text())


def test_vllm_accepts_every_line_but_the_two_spoiled_on_purpose(answers):
    errors = {name: line["error"] for name, line in answers["lines"].items() if "error" in line}
    assert set(errors) == {"wrong flag", "wrong limits"}, errors


def test_adapter_names_reach_vllm_unchanged(answers):
    modules = answers["lines"]["plan shipped"]["modules"]
    assert modules == {name: f"adapters/{name}" for name in NAMES}


def test_vllm_knows_every_variable_that_it_is_given(answers):
    assert answers["unknown_variables"] == []


def test_sampler_needs_no_cuda_toolkit(answers):
    assert answers["compiles_sampler_by_default"]
    assert not answers["compiles_sampler"]


def test_kv_capacity_counts_the_blocks_that_sliding_window_layers_take(answers):
    assert answers["windowed_kv_tokens"] == pytest.approx(1024 * 16 / 2, rel=0.01)
