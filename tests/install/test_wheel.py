"""The package as a user installs it: outside the checkout, under a path with spaces."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy import LLAMA

pytestmark = pytest.mark.wheel
ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
PYTHON = os.environ.get("LORATWIN_TEST_PYTHON", sys.executable)


def run(*words, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(package):
    return {path for path in package.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands_and_pipeline_work(source, tmp_path):
    home = tmp_path / "with spaces"
    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", home, ROOT)
        wanted = next(home.glob("*.whl"))
    else:
        wanted = f"git+{ROOT.as_uri()}"
    run(*UV, "venv", "--python", PYTHON, home / "env")
    pins = ("--constraint", ROOT / "envs" / "requirements.txt")
    run(*UV, "pip", "install", "--compile-bytecode", "--python", home / "env", *pins, wanted)
    package = next(home.glob("env/lib/*/site-packages/loratwin"))
    installed, project = files_of(package), home / "project"

    def ask(words):
        command = [home / "env/bin/loratwin", *words.split(), "--profile", LLAMA, "--json"]
        return json.loads(run(*command, cwd=project))

    run(home / "env/bin/loratwin", "init", project)
    assert ask("simulate --rates 0.1 --ranks 8 --adapters 8 --slots 8")["status"] == "ok"
    assert ask("recommend --rates 0.4 --ranks 8")["adapters"] >= 16
    assert ask("memory --slots 8 --rank 8")["starts"]
    assert ask("plan examples/requests.csv.gz --adapters examples/adapters.csv")["meets_target"]
    # The two sources hold the same files, so one whole run is enough.
    flags = ["--configfile", "workflow/quick.yaml"] if source == "wheel" else ["--dry-run"]
    run(home / "env/bin/snakemake", "--cores", "all", *flags, cwd=project)
    assert (project / "results/quick/reproduced.md").exists() == (source == "wheel")
    assert files_of(package) == installed, "a read-only install would fail"
