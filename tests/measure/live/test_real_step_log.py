import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from support.vllm_cases import FOLDER, MODES, seeded_case, twin_steps

from loratwin.measure.environments import ensure_environment
from loratwin.measure.environments.commands import run, scheduler_python
from loratwin.measure.live.launch import INSIDE_FOLDER


@pytest.mark.vllm
@pytest.mark.skipif(sys.platform != "linux", reason="vLLM's packages are for Linux")
@pytest.mark.parametrize("mode", ["0.32.0-async", "0.35.0-async"])
def test_step_log_counts_async_steps_and_changes_none(mode, tmp_path):
    """The CPU server cannot schedule asynchronously, as a GPU server does."""
    cases = (seeded_case(mode, seed) for seed in range(200))
    case = next(case for case in cases if sum(len(step[1]) for step in twin_steps(case)) >= 3)
    given, taken, log = (tmp_path / name for name in ("cases.json", "steps.json", "log.jsonl"))
    given.write_text(json.dumps([case]))
    log.touch()
    python = scheduler_python(ensure_environment(f"scheduler-{MODES[mode][0]}"))
    variables = {
        "DRIVER_PATH": f"{FOLDER}{os.pathsep}{INSIDE_FOLDER}",
        "LORATWIN_STEP_LOG": str(log),
        "VLLM_CACHE_ROOT": str(tmp_path),
    }
    run([*python, Path(__file__).with_name("logged_driver.py"), given, taken], variables)

    (steps,) = json.loads(taken.read_text())
    description, *lines = map(json.loads, log.read_text().splitlines())
    logged = pd.DataFrame(lines)
    assert steps == twin_steps(case)
    assert description["engine"]["async_scheduling"]
    assert description["kv_tokens"] == case["blocks"] * case["block_tokens"]
    assert list(logged.decode_tokens + logged.prefill_tokens) == [
        sum(count for _, count in tokens) for tokens, _, _ in steps if tokens
    ]
    assert logged.preemptions.sum() == sum(len(preempted) for _, preempted, _ in steps)
