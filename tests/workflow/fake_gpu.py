"""A made-up GPU node: `nvidia-smi`, the fake vLLM, and a profiling plan of a few seconds."""

import json
import os
import sys

from workflow.checkout import ROOT

# Every job is a new interpreter, so each has to shorten the plan for itself.
_SHORT_PLAN = """
from loratwin.measure.live import efforts
from support.fake_session import shorten

shorten(dict.__setitem__, setattr)
brief = efforts._EFFORTS["cpu", "quick"]
layouts = (*brief.layouts, brief.layouts[0]._replace(slots=4))
efforts._EFFORTS["gpu", "quick"] = brief._replace(layouts=layouts)
"""
STARTS = 2


def fake_gpu(home, memory_mib=81559):
    """The environment in which one GPU is visible."""
    _write_program(home / "bin" / "nvidia-smi", f"echo '0, GPU-fake, {memory_mib}, Fake GPU'")
    return {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}


def fake_gpu_node(home):
    """The environment and the `--config` values with which the profiling rules really run."""
    server = ROOT / "tests" / "support" / "fake_vllm.py"
    for name in ("vllm", "python"):
        _write_program(home / "vllm" / name, f'exec "{sys.executable}" -I "{server}" "$@"')
    (home / "fault").write_text("")
    (home / "sitecustomize.py").write_text(_SHORT_PLAN)
    environment = fake_gpu(home) | {"FAKE_VLLM": str(home), "TMPDIR": str(home)}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (home, ROOT / "tests")))
    profiling = json.dumps({"vllm": str(home / "vllm" / "vllm")})
    return environment, ["measure=auto", f"profiling={profiling}"]


def _write_program(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)
