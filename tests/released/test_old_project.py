"""A project that `loratwin init` wrote at a released commit runs on today's package."""

import ast
import json
import re
import subprocess
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from measure.published.made_up import write_checkout
from workflow.checkout import LLAMA, Checkout

import loratwin

ARCHIVE = Path(__file__).with_name("5a4ea1d") / "project.tar.xz"
IMPORT = re.compile(r"^ *(from loratwin[\w.]* import (?:\([^)]*\)|.*))", re.MULTILINE)


class OldProject(Checkout):
    def __init__(self, folder):
        self.folder, self.results = folder, folder / "results" / "quick"
        subprocess.run(["tar", "-xf", ARCHIVE, "-C", folder], check=True)


@pytest.fixture
def project(tmp_path_factory):
    return OldProject(tmp_path_factory.mktemp("project"))


def test_every_name_that_the_workflow_imports_is_there(project):
    sources = [*project.folder.rglob("*.py"), *project.folder.rglob("*.smk")]
    statements = {found for path in sources for found in IMPORT.findall(path.read_text())}
    assert len({ast.parse(statement).body[0].module for statement in statements}) > 40
    for statement in sorted(statements):
        exec(statement, {})


def test_every_study_that_the_workflow_names_is_there(project):
    rules, names = (project.folder / "workflow/rules/studies.smk").read_text(), {}
    exec(rules.partition("\nrule ")[0], names)
    assert len(names["STUDY_MODULES"]) == 15
    for module in names["STUDY_MODULES"].values():
        assert callable(import_module(f"loratwin.studies.{module}").run)


def test_every_name_that_the_notebooks_use_is_there(project):
    notebooks = [json.loads(path.read_text()) for path in project.folder.rglob("*.ipynb")]
    code = "\n".join("".join(cell["source"]) for each in notebooks for cell in each["cells"])
    names = set(re.findall(r"\blt\.([\w.]*\w)", code))
    assert "Lengths.fixed" in names
    for name in names:
        reduce(getattr, name.split("."), loratwin)


def test_dry_run_plans_the_jobs_of_every_rule_file(project, tmp_path):
    config = [f"published={write_checkout(tmp_path)}", "measure=true", "profiling={device: cpu}"]
    planned = project.planned("all", "studies", "--config", *config)
    assert {"import_published", "measure_start", "calibrate", "sweep_shard"} <= planned
    assert {"train_models", "draw_fig7", "run_study", "check_reproduced"} <= planned


@pytest.mark.old_project
def test_quick_config_runs_to_the_end(project):
    testbeds = f"testbeds=[{LLAMA}, {{name: cpu, measurements: resources/cpu-micro-llama}}]"
    project.run("all", "study_analytic", "--config", testbeds)
    results = [f"{name}/figures/fig{n}.png" for name in (LLAMA, "cpu") for n in (1, 2, 3, 4, 7, 8)]
    results += ["cpu/validation.csv", "studies/study_analytic.png", "notebooks/twin.ipynb"]
    for name in (*results, "reproduced.md"):
        assert (project.results / name).stat().st_size, name
