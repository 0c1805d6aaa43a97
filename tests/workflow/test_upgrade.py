"""`loratwin init --upgrade`, on the projects that released versions wrote."""

import shutil
import subprocess

import pytest
from typer.testing import CliRunner
from workflow.project import ROOT, Project

from loratwin.cli import app
from loratwin.core.errors import InputError
from loratwin.paper.pipeline import project as projects
from loratwin.paper.pipeline.project import upgrade_project, write_project

RELEASES = ["5a4ea1d", "bf4be31"]
MEASURED = "resources/cpu-micro-llama"


def released(folder, release="bf4be31"):
    folder.mkdir()
    archive = ROOT / "tests" / "released" / release / "project.tar.xz"
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder


def files_of(folder):
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def append(folder, *names, text="\n"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("a") as file:
            file.write(text)


@pytest.mark.parametrize("release", RELEASES)
def test_untouched_project_becomes_a_new_one_with_its_config(tmp_path, release):
    old = released(tmp_path / "old", release)
    config = (old / "config.yaml").read_bytes()
    assert upgrade_project(old) == ([], [])
    write_project(tmp_path / "new")
    assert files_of(old) == files_of(tmp_path / "new") | {"config.yaml": config}
    planned = Project(old).planned("--config", "measure=false", quick=False)
    assert {"calibrate", "train_general", "run_notebook", "check_reproduced"} <= planned


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_that_the_user_edited_added_or_built_is_lost(tmp_path, release):
    old = released(tmp_path / "old", release)
    in_use = ["profiles/slurm/config.yaml", "notebooks/twin.ipynb", f"{MEASURED}/runs.csv"]
    added = ["workflow/rules/mine.smk", "envs/mine.yaml", "results/measured/labels.csv", "notes"]
    code = ["Snakefile", "workflow/one_node.sbatch", "workflow/scripts/fig2.py"]
    append(old, "config.yaml", *in_use, *added, *code)
    before = files_of(old)

    said = CliRunner().invoke(app, ["init", "--upgrade", str(old)]).output
    after = files_of(old)
    measured = [name for name in before if name.startswith(MEASURED)]
    assert all(after[name] == before[name] for name in ["config.yaml", *in_use, *added, *measured])
    assert all(after[f"before-upgrade/{name}"] == before[name] for name in code)
    assert all(name in said for name in [*in_use[:2], MEASURED, *code])
    assert "envs/requirements.txt" not in after

    jobs = Project(old).run("--dry-run", "--config", "measure=false", quick=False)
    assert " notebooks/twin.ipynb" in jobs and f"{ROOT}/notebooks/results.ipynb" in jobs
    assert f" {MEASURED}" in jobs and f"{ROOT}/{MEASURED}" not in jobs


def test_finished_measurements_are_not_repeated(tmp_path):
    old = released(tmp_path / "old")
    work = "results/measured/profiling/b82423f208128542"  # as bf4be31 named it
    append(old, *(f"{work}/{start}.json" for start in ("no-lora", "slots16-rank32")))
    upgrade_project(old)
    jobs = Project(old).run("--dry-run", "measure", "--config", "measure=true", quick=False)
    assert "Starts left to measure: 1 of 3" in jobs


def test_upgrade_that_was_cut_short_is_finished_by_the_next(tmp_path, monkeypatch):
    broken, whole = released(tmp_path / "broken"), released(tmp_path / "whole")
    for folder in (broken, whole):
        append(folder, "Snakefile", "workflow/one_node.sbatch", "envs/loratwin.yaml")
    upgrade_project(whole)
    copy = projects._copy

    def fail_last(source, target):
        if source.name == "project.smk":
            raise InputError("No space left on device.")
        copy(source, target)

    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr(projects, "_copy", fail_last)
        upgrade_project(broken)
    upgrade_project(broken)
    assert files_of(broken) == files_of(whole)


def test_files_behind_a_link_stay(tmp_path):
    old = released(tmp_path / "old")
    (old / "resources").symlink_to(shutil.move(old / "resources", tmp_path / "common"))
    before = files_of(tmp_path / "common")
    upgrade_project(old)
    assert files_of(tmp_path / "common") == before


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (upgrade_project, "already takes the workflow"),
        (lambda folder: append(folder, "src/loratwin/__init__.py"), "no project"),
        (lambda folder: (folder / "Snakefile").unlink(), "no project"),
        (lambda folder: append(folder, "Snakefile", "before-upgrade/Snakefile"), "overwritten"),
    ],
)
def test_other_folder_is_refused_unchanged(tmp_path, prepare, message):
    folder = released(tmp_path / "old")
    prepare(folder)
    before = files_of(folder)
    with pytest.raises(InputError, match=message):
        upgrade_project(folder)
    assert files_of(folder) == before
