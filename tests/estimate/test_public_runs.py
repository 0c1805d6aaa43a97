import os
from pathlib import Path

import pandas as pd
import pytest

from loratwin import InputError
from loratwin.estimate.constants import Overheads, shipped_constants
from loratwin.fitting import few_runs, overheads
from loratwin.fitting.lora_times import fit_lora_times
from loratwin.fitting.public_runs import TEST, PublicRun, read_public_runs
from loratwin.fitting.scores import group_errors, score_runs
from loratwin.fitting.startups import score_startups, startup_summary


@pytest.fixture(scope="module")
def folder():
    if not (path := os.environ.get("LORATWIN_GPU_RUNS")):
        pytest.skip("set LORATWIN_GPU_RUNS to the public runs (see docs/maintaining.md)")
    return Path(path)


@pytest.fixture(scope="module")
def runs(folder):
    return read_public_runs(folder)


@pytest.fixture(scope="module")
def scores(runs):
    return score_runs(runs, shipped_constants())


@pytest.mark.parametrize(
    ("rows", "count", "targets_pct"),
    [
        ("source == 'inferencex' and split == 'test' and not has_experts", 60, (8, 20, None)),
        ("source == 'inferencex' and split == 'test' and has_experts", 60, (15, 30, None)),
        ("source == 'gpustack' and split == 'test' and not has_experts", 6, (None, None, 15)),
        ("source == 'llmservingsim' and not has_experts", 3, (12, None, None)),
        ("source == 'blis-training'", 20, (6, 15, None)),
        ("source == 'rtx4090-lora'", 27, (None, None, 5)),
    ],
)
def test_errors_meet_their_targets(scores, rows, count, targets_pct):
    chosen = scores.query(f"{rows} and caveat == ''")
    assert len(chosen) == count
    for column, target in zip(("tpot_pct", "ttft_pct", "throughput_pct"), targets_pct, strict=True):
        assert target is None or chosen[column].mean() <= target


def test_verdicts_with_adapters_are_right(scores):
    assert scores.is_right.sum() >= 26


def test_stated_errors_are_the_true_ones(scores):
    for stated, found in zip(shipped_constants().errors, group_errors(scores), strict=True):
        for name, value in found:
            near = pytest.approx(value, rel=0.05, abs=0.3) if isinstance(value, float) else value
            assert getattr(stated, name) == near


def test_kv_cache_is_close_and_no_confident_verdict_is_wrong(folder):
    counts = startup_summary(score_startups(folder, shipped_constants()))
    assert counts["covered"] >= 70
    assert counts["close"] >= 0.85 * counts["with_kv_size"]
    assert counts["confident_but_wrong"] == 0
    assert counts["marginal"] < counts["verdicts"] / 5


def test_fit_looks_at_no_test_run_and_finds_a_changed_constant(runs, monkeypatch):
    start = shipped_constants().model_copy(update={"overheads": Overheads(), "gpus": {}})
    slower = start.model_copy(update={"overheads": Overheads(frontend_ms=15)})
    blis = [run for run in runs if run.source == "blis-training"][:3]
    made_up = [PublicRun(**vars(run) | {"measured": run.simulate(slower)}) for run in blis]
    unusable = [PublicRun(**vars(run) | {"replays": None}) for run in runs if run.split == TEST]
    monkeypatch.setattr(overheads, "_DESCENTS", 1)
    assert overheads.fit_overheads(start, made_up + unusable).overheads.frontend_ms > 8


def test_shipped_lora_costs_are_those_of_the_shipped_times():
    times, errors = fit_lora_times(Path(__file__).parents[2] / "resources" / "lora-kernels")
    for version, fitted in times.items():
        assert dict(shipped_constants().lora[version]) == pytest.approx(dict(fitted), abs=0.002)
    assert errors.mean_error_pct.max() < 13


def test_folder_without_the_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no .*\.csv"):
        read_public_runs(tmp_path)


def test_three_runs_of_a_set_up_cut_the_error_on_its_others(runs):
    groups = few_runs.set_ups(runs)
    assert all(run.split != TEST for group in groups for run in few_runs.given_runs(group))
    errors = [few_runs.errors_on_other_runs(group, shipped_constants()) for group in groups]
    means = few_runs.summary(pd.concat(errors)).loc["all"].drop(columns="runs")
    assert (means.loc["after"] < 0.85 * means.loc["before"]).all()
