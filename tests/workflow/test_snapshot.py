import pandas as pd
import pytest
from workflow.project import LLAMA, ROOT, default_config

from loratwin.measure import Measurements
from loratwin.paper.pipeline.config import checked_config
from loratwin.paper.pipeline.snapshot import (
    EXTRACTS,
    compare_snapshots,
    deciding_settings,
    take_snapshot,
)


def snapshot(folder, edit_labels=lambda labels: labels, **changes):
    """Of made-up results with 100 rows each, and a measured row where the real ones may have it."""
    config = checked_config(default_config() | {"testbeds": [LLAMA]} | changes)
    for testbed in config.testbeds:
        for name, extract in EXTRACTS.items():
            table = pd.DataFrame(dict.fromkeys(extract.keys, range(100)))
            table = table.assign(**dict.fromkeys(extract.values, 50.0), predict_ms=len(folder.name))
            if extract.keep:
                table[extract.keep[0]] = ["measured", *[extract.keep[1]] * 99]
            path = folder / testbed.name / extract.source
            path.parent.mkdir(parents=True, exist_ok=True)
            (edit_labels(table) if name == "labels" else table).to_csv(path, index=False)
    take_snapshot(folder, deciding_settings(config), folder / "snapshot")
    return folder / "snapshot"


def study_snapshot(folder, study, table, **changes):
    config = checked_config(default_config() | {"testbeds": [LLAMA]} | changes)
    snapshot(folder, **changes)
    (folder / "studies").mkdir()
    table.to_csv(folder / "studies" / f"{study}_table.csv", index=False)
    take_snapshot(folder, deciding_settings(config, [study]), folder / "with_study")
    return folder / "with_study"


STUDY = pd.DataFrame(
    {"against": "Twin", "share_pct": [80.0, 90], "share_pct_ci": 1.0, "timed_ms": 3.0}
)
MEASURED_ROW = STUDY[:1].assign(against="Measured")


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        (STUDY.assign(share_pct=[81, 89]), "Reproduced"),
        (STUDY.assign(share_pct_ci=9, timed_ms=9), "Reproduced"),
        (pd.concat([STUDY, MEASURED_ROW]), "NOT reproduced: studies/general"),
        (STUDY.assign(share_pct=[90, 80]), "NOT reproduced: studies/general"),
        (STUDY[:1], "NOT reproduced: studies/general"),
    ],
)
def test_studys_simulated_figures_are_compared(tmp_path, table, verdict):
    found = study_snapshot(tmp_path / "found", "general", table)
    expected = study_snapshot(tmp_path / "expected", "general", STUDY)
    assert compare_snapshots(found, expected).startswith(verdict)


def test_imported_summaries_are_held_against_the_shipped_ones(tmp_path):
    same, shipped = snapshot(tmp_path / "run"), ROOT / "resources" / LLAMA
    imported = Measurements.load(shipped)
    assert compare_snapshots(same, same, [(shipped, shipped)]).startswith("Reproduced")
    imported.runs.loc[3, "total_tok_s"] += 1
    imported.save(tmp_path / "imported")
    verdict = compare_snapshots(same, same, [(tmp_path / "imported", shipped)])
    assert verdict.startswith(f"NOT reproduced: {LLAMA}/shipped runs differ")


def test_study_with_other_settings_is_named_as_left_out(tmp_path):
    wider = {"general": default_config()["general"] | {"scenarios": 999}}
    found = study_snapshot(tmp_path / "found", "general", STUDY[:1], **wider)
    verdict = compare_snapshots(found, study_snapshot(tmp_path / "expected", "general", STUDY))
    assert verdict.startswith("Reproduced")
    assert "Nothing is expected with these settings for general." in verdict


def with_other_slots(rows):
    return lambda labels: labels.assign(slots=labels["slots"].mask(labels.index < rows, 16))


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (lambda labels: labels[::-1], "Reproduced"),
        (lambda labels: labels.assign(total_tok_s=50.5), "Reproduced"),
        (with_other_slots(2), "Reproduced"),
        (with_other_slots(3), f"NOT reproduced: {LLAMA}/labels"),
        (lambda labels: labels.assign(total_tok_s=55), "NOT reproduced"),
        (lambda labels: labels.assign(adapters=None), "NOT reproduced"),
        (lambda labels: labels[:90], "NOT reproduced"),
    ],
)
def test_only_differences_beyond_the_tolerances_count(tmp_path, edit, verdict):
    found, expected = snapshot(tmp_path / "found", edit), snapshot(tmp_path / "expected")
    assert compare_snapshots(found, expected).startswith(verdict)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"seed": 1}, "Not comparable"),
        ({"sweep": default_config()["sweep"] | {"duration_s": 60}}, "Not comparable"),
        ({"sweep": default_config()["sweep"] | {"shards": 3}}, "Reproduced"),
        ({"results": "elsewhere", "published": "download"}, "Reproduced"),
        ({"testbeds": default_config()["testbeds"]}, "Reproduced"),
    ],
)
def test_only_settings_that_decide_results_make_runs_incomparable(tmp_path, changes, verdict):
    found, expected = snapshot(tmp_path / "found", **changes), snapshot(tmp_path / "expected")
    assert compare_snapshots(found, expected).startswith(verdict)


def test_snapshot_holds_neither_measured_rows_nor_timings(tmp_path):
    table = pd.read_csv(snapshot(tmp_path) / LLAMA / "fig1.csv")
    assert len(table) == 99
    assert "predict_ms" not in table
