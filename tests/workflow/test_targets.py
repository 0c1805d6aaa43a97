import os
import re
import subprocess

import pytest
from measure.published.made_up import write_archive, write_checkout
from workflow.project import LLAMA, ROOT, Project

from loratwin import load_profile

IMPORTED = f"results/quick/published/measurements/{LLAMA}"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def source(tmp_path):
    return write_checkout(tmp_path / "authors")


def test_figure_needs_neither_the_sweep_nor_the_models(project):
    assert project.planned("fig7") == {"compile_twin", "copy_profile", "draw_fig7", "fig7"}


def test_bad_config_stops_with_one_line_before_any_job(project):
    output = project.run("--config", "publised=download", check=False)
    assert output.splitlines()[-1].startswith("Bad config: publised: unknown key.")
    assert "Traceback" not in output
    assert not project.results.exists()


def test_published_runs_replace_the_shipped_profile(project, source):
    planned = project.planned("table1", "--config", f"published={source}")
    assert {"import_published", "calibrate", "validate"} <= planned
    assert "copy_profile" not in planned


def test_estimated_testbed_gets_a_profile_that_says_so(project):
    testbeds = "testbeds=[{name: mine, gpu_type: l4, model: qwen2.5-3b, max_model_len: 4096}]"
    project.run("table1", "--config", testbeds)
    profile = load_profile(project.results / "mine" / "profile.json")
    assert (profile.name, profile.engine.max_model_len) == ("mine", 4096)
    assert "estimated, not measured" in (project.results / "mine/tables/table1.md").read_text()


def test_fit_of_estimates_asks_for_the_public_runs(project):
    output = project.run("fit_estimates", check=False)
    assert "estimates={runs: FOLDER}" in output and "Traceback" not in output


def test_own_profile_gets_its_own_sweep(project):
    profile = ROOT / "src" / "loratwin" / "core" / "profile" / "shipped" / f"{LLAMA}.json"
    testbeds = f"testbeds=[{{name: mine, profile: '{profile}', sweep: {{shards: 3}}}}]"
    assert "testbed=mine, shard=2" in project.run("--dry-run", "sweep", "--config", testbeds)


def test_change_deep_in_the_published_source_imports_it_again(project, source):
    arguments = [IMPORTED, "--config", f"published={source}"]
    project.run(*arguments)
    assert not project.planned(*arguments)
    os.utime(next(source.rglob("*.npy")), (1, 1))
    assert project.planned(*arguments) == {"import_published"}


def test_truncated_archive_fails_with_a_message_that_names_it(project, source, tmp_path):
    archive = tmp_path / "raw.tar.xz"
    write_archive(source, archive)
    archive.write_bytes(archive.read_bytes()[:2000])
    output = project.run(IMPORTED, "--config", f"published={archive}", check=False)
    assert any(line.startswith("Error: ") and archive.name in line for line in output.splitlines())
    assert "Traceback" not in output


def test_download_takes_the_data_from_a_git_repository(project, source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in ("init", "add --force .", "commit --no-gpg-sign -m results"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    download = f"download={{url: '{source.as_uri()}', commit: '{commit}'}}"
    project.run(IMPORTED, "--config", "published=download", download)
    assert (project.folder / IMPORTED / "runs.csv").is_file()


def test_users_rule_joins_the_default_target_with_as_many_blas_threads_as_it_has(project):
    project.add_rule("import os\nprint('BLAS threads:', os.environ['OPENBLAS_NUM_THREADS'])\n")
    assert {"mine", "draw_fig7", "check_reproduced"} <= project.planned()
    assert "BLAS threads: 1" in project.run("mine", OPENBLAS_NUM_THREADS="8")


def test_killed_run_redoes_the_job_that_it_left_half_done(project):
    project.add_rule(
        "import os\nif 'KILL' in os.environ:\n"
        "    open(snakemake.output[0], 'w')\n    os.killpg(0, 9)\nprint('Done again')"
    )
    project.run("mine", check=False, KILL="1")
    project.run("--unlock")
    assert "Done again" in project.run("mine")


def test_rule_that_the_docs_add_joins_the_default_target(project):
    (rules,) = re.findall(r"```snakemake\n(.*?)```", (ROOT / "docs/pipeline.md").read_text(), re.S)
    snakefile = project.folder / "Snakefile"
    snakefile.write_text(snakefile.read_text().partition("rule project:")[0] + rules)
    assert {"feasible", "check_reproduced"} <= project.planned()


def test_key_that_the_projects_config_lacks_has_the_packages_default(project):
    (project.folder / "config.yaml").write_text(f"testbeds: [{LLAMA}]\nsweep: {{shards: 5}}")
    jobs = project.run("--dry-run", "sweep", "--config", "measure=false", quick=False)
    assert jobs.count("rule sweep_shard:") == 5
