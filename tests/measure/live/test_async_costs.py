"""The profiler and calibration against vLLM's async engine loop, on a GPU of known costs."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path

import pytest
from support.vllm_cases import FOLDER

from loratwin.core.profile import StepShape
from loratwin.measure.calibrate import calibrate
from loratwin.measure.environments import PROFILING_VERSION, ensure_environment
from loratwin.measure.environments.commands import scheduler_python
from loratwin.measure.live import ProfilingSettings, bench, collect, plan_starts, start, start_plan
from loratwin.measure.live.launch import INSIDE_FOLDER
from loratwin.measure.live.vllm_process import Server

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(sys.platform != "linux", reason="vLLM's packages are for Linux"),
]
COSTS = {
    "base_ms": 14,
    "decode_token_ms": 0.09,
    "prefill_token_ms": 0.07,
    "context_token_ms": 0.0002,
    "prefill_pair_ms": 4e-6,
    "lora_ms": 2,
    "slot_ms": 0.02,
    "adapter_ms": 0.25,
    "cpu_ms": 9,
    "cpu_rank_ms": 0.2,
    "disk_ms": 40,
    "disk_rank_ms": 2,
    # The host's part, which is what async scheduling moves between steps.
    "prepare_ms": 1.5,
    "launch_ms": 0.3,
    "eager_launch_ms": 25,
    "jitter": 0.01,
}
LIMITS = {
    "async_scheduling": True,
    "max_sequences": 256,
    "max_batched_tokens": 2048,
    "block_tokens": 16,
}


class MadeUpServer:
    """Stands in for the server's process and for HTTP, so that the clock can be made up too."""

    def __init__(self, folder):
        self.folder, self.began_s = folder, 0.0

    @contextmanager
    def serving(self, launch):
        flags = dict(pairwise(launch.command))
        modules = [word.split("=") for word in launch.command if "=" in word]
        self.adapters = {name: number for number, (name, _) in enumerate(modules)}
        slots = int(flags.get("--max-loras", 0))
        rank = int(flags.get("--max-lora-rank", 0))
        server = Server(0, "base", launch.folder / "steps.jsonl")
        server.step_log.touch()
        reading, writing = os.pipe()
        setup = LIMITS | {
            "costs": COSTS,
            "blocks": 2600 - slots * rank // 8,
            "max_model_len": max(4096, int(flags["--max-model-len"])),
            "slots": slots,
            "cpu_slots": int(flags.get("--max-cpu-loras", 0)),
            "ranks": [int(path.rpartition("rank")[2]) for _, path in modules],
            "answers": f"/dev/fd/{writing}",
        }
        (self.folder / "setup.json").write_text(json.dumps(setup))
        python = scheduler_python(ensure_environment(f"scheduler-{PROFILING_VERSION}"))
        variables = launch.variables | {
            "DRIVER_PATH": f"{FOLDER}{os.pathsep}{INSIDE_FOLDER}",
            "LORATWIN_STEP_LOG": str(server.step_log),
            "VLLM_CACHE_ROOT": str(self.folder),
        }
        del variables["VLLM_TARGET_DEVICE"]  # on a CPU, vLLM turns async scheduling off
        command = [
            *python,
            Path(__file__).with_name("made_up_engine.py"),
            self.folder / "setup.json",
        ]
        self.engine = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, text=True, pass_fds=[writing]
        )
        os.close(writing)
        with self.engine, os.fdopen(reading) as self.answers:
            assert self.answers.readline(), "the engine did not start"
            yield server

    def send(self, calls, duration_s=None, count=None):
        rows = [
            (c.due_s, self.adapters.get(c.model, -1), c.prompt_tokens, c.output_tokens)
            for c in calls
        ]
        print(json.dumps([rows, count, duration_s]), file=self.engine.stdin, flush=True)
        answer = json.loads(self.answers.readline())
        self.began_s = answer["began_s"]
        for call, times_s in zip(calls, answer["times"], strict=False):
            vars(call).update(zip(("sent_s", "first_token_s", "end_s"), times_s, strict=False))

    def keep_open(self, calls, count, duration_s=None):
        self.send(list(islice(calls, 5000)), duration_s, count)


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """Calibrated on the standard GPU plan, with shorter timed runs."""
    folder = tmp_path_factory.mktemp("async")
    server = MadeUpServer(folder)
    settings = ProfilingSettings(model="micro", device="cpu", vllm=sys.executable)
    effort = start_plan.effort_of(ProfilingSettings())._replace(run_s=30, probe_s=9, repeats=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(start_plan._EFFORTS, ("cpu", "standard"), effort)
        patch.setattr(tempfile, "tempdir", str(folder))  # its own device lock
        patch.setattr(start, "prepare_adapters", lambda *_: Path("adapters"))
        patch.setattr(start, "serving", server.serving)
        patch.setattr(bench, "Client", lambda *_: server)
        for each in plan_starts(settings):
            start.measure_start(settings, each.name, folder)
        measurements = collect(settings, folder)
    measurements.save(folder / "measurements")
    assert measurements.testbed.engine.async_scheduling
    return calibrate(measurements)


@pytest.mark.parametrize("slots", [32, 128])
@pytest.mark.parametrize(
    ("cost", "field", "more"),
    [
        ("prefill_token_ms", "prefill_tokens", 1000),
        ("decode_token_ms", "decode_tokens", 100),
        ("context_token_ms", "context_tokens", 10_000),
        ("prefill_pair_ms", "prefill_pairs", 10_000_000),
        ("adapter_ms", "adapters", 16),
    ],
)
def test_cost_of_more_work_in_a_step_is_recovered(profile, slots, cost, field, more):
    usual = StepShape(slots, 32, 32, prefill_tokens=0, context_tokens=8000, adapters=16)
    larger = usual._replace(**{field: getattr(usual, field) + more})
    extra_ms = profile.step_ms(larger) - profile.step_ms(usual)
    print(f"{cost} at {slots} slots: {extra_ms / more / COSTS[cost] - 1:+.1%}")
    assert profile.prefill_attention.is_measured
    assert extra_ms / more == pytest.approx(COSTS[cost], rel=0.05)


@pytest.mark.parametrize("slots", [0, 8, 128])
def test_smallest_decode_step_is_recovered(profile, slots):
    lora_ms = COSTS["lora_ms"] + COSTS["adapter_ms"] + slots * COSTS["slot_ms"] if slots else 0
    true_ms = COSTS["base_ms"] + COSTS["decode_token_ms"] + lora_ms
    step_ms = profile.step_ms(StepShape(slots, 32, 1, 0, adapters=min(slots, 1)))
    print(f"one decode at {slots} slots: {step_ms / true_ms - 1:+.1%}")
    assert step_ms == pytest.approx(true_ms, rel=0.05)


@pytest.mark.parametrize("rank", [8, 32])
@pytest.mark.parametrize("source", ["cpu", "disk"])
def test_load_cost_is_recovered(profile, source, rank):
    true_ms = COSTS[f"{source}_ms"] + rank * COSTS[f"{source}_rank_ms"]
    load_ms = getattr(profile.load, f"from_{source}_ms")(rank)
    print(f"load of rank {rank} from {source}: {load_ms / true_ms - 1:+.1%}")
    assert load_ms == pytest.approx(true_ms, rel=0.05)
