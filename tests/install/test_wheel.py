"""The package as a user installs it: outside the checkout, under a path with spaces."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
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


def write_the_docs_examples(project):
    """Gives the arguments of the page's `snakemake` commands."""
    page = (ROOT / "docs/extending.md").read_text()
    for name, text in re.findall(r"Save \w+ as `(.*)`:\n\n```\w+\n((?s:.*?))```", page):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    return [shlex.split(line) for line in re.findall(r"^snakemake (.*)", page, re.MULTILINE)]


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
    write_the_docs_examples(project)
    (project / "studies/policies.py").unlink()
    run(*quick, cwd=project)
    verdict = project / "results/quick/reproduced.md"
    assert "for another config" in verdict.read_text()
    shutil.copytree(project / "results/quick/snapshot", project / "results/expected")
    study = project / "studies/tail.py"
    study.write_text(study.read_text().replace("[0.1] * 64", "[0.2] * 64"))
    run(*quick, cwd=project)
    assert verdict.read_text().startswith("NOT reproduced: studies/tail differ")
    run(*quick, "--report", "report.html", cwd=project)
    assert "The memory cost of slots" in (project / "report.html").read_text()
    assert files_of(package) == installed, "a read-only install would fail"


def test_the_docs_examples_of_extending_work_as_written(home):
    project, snakemake = home / "extended", home / "env/bin/snakemake"
    run(home / "env/bin/loratwin", "init", project)
    commands = write_the_docs_examples(project)
    assert len(commands) == 3
    for words in commands:
        run(snakemake, *words, cwd=project)

    def table(name):
        return pd.read_csv(project / "results" / name)

    by_slots = table("studies/tail_table.csv").groupby("slots").p99_ttft_ms.mean()
    assert by_slots[16] > 10 * by_slots[64]
    assert (project / "results/studies/tail.png").stat().st_size
    assert table("studies/policies_table.csv").query("slots == 48").e2e_ms.nunique() == 3
    assert table("mine/studies/placement_table.csv").workload.tolist() == ["Your trace"]
    assert table("mine/studies/study_routing_table.csv").Placement[0] >= 2
    assert "forest" in set(table("mine/l40s-qwen/tables/table2.csv").model)
    profile = json.loads((project / "results/mine/l40s-qwen/profile.json").read_text())
    log = pd.read_csv(project / "examples/requests.csv.gz")
    means = pd.DataFrame(profile["trace_lengths"]).mean().tolist()
    assert means == pytest.approx(log[["prompt_tokens", "output_tokens"]].mean().tolist(), rel=0.03)


def test_last_commit_installs_with_every_input_of_the_default_run(home):
    package, project = home / "commit", home / "project of the commit"
    wanted = f"git+{ROOT.as_uri()}"
    run(*UV, "pip", "install", "--python", home / "env", "--no-deps", "--target", package, wanted)
    run(home / "env/bin/loratwin", "init", project, PYTHONPATH=str(package))
    jobs = run(home / "env/bin/snakemake", "--dry-run", cwd=project, PYTHONPATH=str(package))
    assert f"{package}/loratwin/checkout/resources/cpu-micro-llama" in jobs
