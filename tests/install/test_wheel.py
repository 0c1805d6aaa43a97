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


def run(*words, cwd=None, **variables):
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    variables |= {name: value for name, value in os.environ.items() if name not in dropped}
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(package):
    return {path for path in package.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder whose `env/` has the wheel, and only what that depends on."""
    home = tmp_path_factory.mktemp("wheel") / "with spaces"
    run(*UV, "build", "--wheel", "--out-dir", home, ROOT)
    run(*UV, "venv", "--python", PYTHON, home / "env")
    pins = ("--constraint", ROOT / "envs" / "requirements.txt")
    run(*UV, "pip", "install", "--python", home / "env", *pins, next(home.glob("*.whl")))
    return home


def test_installed_commands_and_pipeline_work(home):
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
    quick = [home / "env/bin/snakemake", "--cores", "all", "--configfile", "workflow/quick.yaml"]
    run(*quick, cwd=project)
    assert "for another config" in (project / "results/quick/reproduced.md").read_text()
    run(*quick, "--report", "report.html", cwd=project)
    assert "The memory cost of slots" in (project / "report.html").read_text()
    assert files_of(package) == installed, "a read-only install would fail"


def test_last_commit_installs_with_every_input_of_the_default_run(home):
    package, project = home / "commit", home / "project of the commit"
    wanted = f"git+{ROOT.as_uri()}"
    run(*UV, "pip", "install", "--python", home / "env", "--no-deps", "--target", package, wanted)
    run(home / "env/bin/loratwin", "init", project, PYTHONPATH=str(package))
    jobs = run(home / "env/bin/snakemake", "--dry-run", cwd=project, PYTHONPATH=str(package))
    assert f"{package}/loratwin/checkout/resources/cpu-micro-llama" in jobs
