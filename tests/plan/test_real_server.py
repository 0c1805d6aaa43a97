"""A plan for the CPU testbed, held against the real CPU server."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from loratwin.calibrate import calibrate
from loratwin.measure import Measurements
from loratwin.measure.environments import cpu_server_unavailable
from loratwin.measure.live import ProfilingSettings, command, materials
from loratwin.measure.live.server import free_port

pytestmark = pytest.mark.vllm
MEASUREMENTS = Path(__file__).parents[2] / "resources" / "cpu-micro-llama"
ADAPTERS = [f"team {number}" for number in range(6)]
TARGET_MS = 500


def loratwin(*words):
    finished = subprocess.run(
        [sys.executable, "-m", "loratwin", *map(str, words), "--json"], stdout=subprocess.PIPE
    )
    return json.loads(finished.stdout)


@contextmanager
def serving(words, variables, log):
    port = free_port()
    with log.open("w") as stream:
        server = subprocess.Popen(
            [*words, "--port", str(port)],
            env=variables,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        for _ in range(900):
            assert server.poll() is None, log.read_text()[-3000:]
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_printed_line_serves_the_plan_and_one_slot_does_worse(tmp_path):
    if reason := cpu_server_unavailable():
        pytest.skip(reason)
    settings = ProfilingSettings(model="micro", device="cpu", ranks=(8,))
    vllm = command.find_vllm(settings)
    variables = command.server_environment(settings, vllm, [])
    model = materials.prepare_model(settings, tmp_path)
    weights = materials.prepare_adapters(settings, tmp_path, model, vllm, variables) / "rank8"
    calibrate(Measurements.load(MEASUREMENTS)).save(tmp_path / "profile.json")
    rates, table, out = tmp_path / "rates.csv", tmp_path / "adapters.csv", tmp_path / "plan"
    rates.write_text("adapter,rate\n" + "".join(f"{name},0.5\n" for name in ADAPTERS))
    table.write_text("adapter,rank,path\n" + "".join(f"{n},8,{weights}\n" for n in ADAPTERS))

    plan = loratwin(
        *("plan", rates, "--adapters", table, "--profile", tmp_path / "profile.json", "--out", out),
        *("--ttft-p99", f"{TARGET_MS}ms"),
    )
    assert plan["meets_target"] and len(plan["gpus"]) == 1
    # The testbed's model is only a shape, so it has no weights or tokenizer to load.
    _, _, _, *flags = shlex.split((out / "serve.sh").read_text().splitlines()[-1])
    line = [vllm, "serve", model, *flags, "--load-format", "dummy", "--skip-tokenizer-init"]

    measured_ms = []
    for slots in (plan["gpus"][0]["max_loras"], 1):
        with serving([*line, "--max-loras", str(slots)], variables, tmp_path / "log") as url:
            result = loratwin("replay", out, "--url", url, "--slots", slots, "--duration", "40s")
        print(f"{slots} slots: {result}")
        measured_ms.append(result["measured"]["p99_ttft_ms"])
        assert measured_ms[-1] <= TARGET_MS or not result["meets_target"]
    # Whether either meets the target depends on the machine, but one slot is far slower on any.
    assert measured_ms[0] < measured_ms[1] / 2
