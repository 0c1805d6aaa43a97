import json
import shutil

import pandas as pd
import pytest
from workflow.project import LLAMA, ROOT, Project


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.first_output = project.run()
    return project


def test_every_figure_and_table_comes_in_three_forms(built):
    folder = built.results / LLAMA
    for number in (1, 2, 3, 4, 7, 8):
        for suffix in ("pdf", "png", "csv"):
            assert (folder / "figures" / f"fig{number}.{suffix}").stat().st_size
    for number in (1, 2):
        for suffix in ("csv", "md", "tex"):
            assert (folder / "tables" / f"table{number}.{suffix}").stat().st_size


def test_shards_add_up_to_every_scenario_once(built):
    labels = pd.read_csv(built.results / LLAMA / "labels.csv")
    assert len(labels) == len(labels.drop_duplicates(["rates", "ranks"])) == 20 * 4


def test_run_is_held_against_the_real_runs_without_a_download(built):
    folder = built.results / LLAMA
    for number in (2, 3, 4, 7):
        assert "measured" in set(pd.read_csv(folder / "figures" / f"fig{number}.csv").source)
    assert len(pd.read_csv(folder / "validation.csv")) == 636
    assert {"forest", "null_model"} <= set(pd.read_csv(folder / "decisions.csv").model)
    errors = pd.read_csv(folder / "tables" / "table1.csv").query("basis == 'held-out runs'")
    assert (errors.twin < errors["null"])[errors["null"].notna()].sum() >= 10
    assert len(pd.read_csv(built.results / "estimates" / "table_estimates.csv")) > 10


def test_run_records_its_config_versions_and_seeds(built):
    record = json.loads((built.results / "run.json").read_text())
    assert record["config"]["sweep"]["duration_s"] == 600
    assert record["seeds"] == {"requests": 0, "models": 0}
    assert {"numba", "snakemake"} <= set(record["versions"]["packages"])


@pytest.mark.parametrize("name", ["twin", "results"])
def test_notebook_is_executed_but_committed_without_outputs(built, name):
    def has_outputs(folder):
        cells = json.loads((folder / "notebooks" / f"{name}.ipynb").read_text())["cells"]
        return any(cell.get("outputs") for cell in cells)

    assert has_outputs(built.results)
    assert not has_outputs(ROOT)


def test_second_run_does_nothing(built):
    assert "Nothing to be done" in built.run()


def test_report_has_captions(built):
    built.run("--report", "report.html")
    assert "The memory cost of slots" in (built.folder / "report.html").read_text()


def test_config_change_reruns_only_what_it_affects(built):
    planned = built.planned("--config", "figures={adapters: 128}")
    assert "draw_fig7" in planned
    assert not planned & {"sweep_shard", "train_models"}
    assert "sweep_shard" in built.planned("--config", "seed=1")


@pytest.mark.parametrize(
    ("module", "reruns", "keeps"),
    [
        ("paper/report/costs.py", "draw_fig2", {"draw_fig1", "sweep_shard", "train_models"}),
        ("paper/learn/families.py", "train_models", {"draw_fig1", "sweep_shard"}),
        ("core/twin/executor.py", "sweep_shard", {"copy_profile"}),
    ],
)
def test_code_change_reruns_only_what_it_affects(built, tmp_path, module, reruns, keeps):
    """As after an upgrade of the package."""
    package = shutil.copytree(ROOT / "src" / "loratwin", tmp_path / "loratwin")
    (package / "checkout").symlink_to(ROOT)
    with (package / module).open("a") as source:
        source.write("CHANGED = True\n")
    # The copy's shipped profiles have other paths, which the other triggers would notice.
    planned = built.planned("--rerun-triggers", "params", PYTHONPATH=str(tmp_path))
    assert reruns in planned
    assert not planned & keeps


def test_interrupted_sweep_resumes_from_its_finished_shards(built, tmp_path):
    folder = built.results / LLAMA
    lost = [folder / "labels.csv", folder / "sweep" / "1.csv"]
    for path in lost:
        path.rename(tmp_path / path.name)
    try:
        output = built.run("--dry-run", "sweep")
    finally:
        for path in lost:
            (tmp_path / path.name).rename(path)
    assert "shard=1" in output
    assert "shard=0" not in output


def test_last_rule_compares_with_the_expected_results(built):
    assert "Not comparable" in built.first_output
    shutil.copytree(built.results / "snapshot", built.folder / "results" / "expected")
    assert "Reproduced:" in built.run("--config", "require_reproduced=true")

    expected = built.folder / "results" / "expected" / LLAMA / "fig2.csv"
    pd.read_csv(expected).assign(total_tok_s=1).to_csv(expected, index=False)
    assert f"NOT reproduced: {LLAMA}/fig2" in built.run()
    failure = built.run("--config", "require_reproduced=true", check=False)
    assert f"NOT reproduced: {LLAMA}/fig2" in failure and "Traceback" not in failure
