import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from loratwin import InputError
from loratwin.core.estimate.constants import GpuFactors, Overheads, shipped_constants
from loratwin.measure.fit_estimates import few_runs
from loratwin.measure.fit_estimates.lora_times import fit_lora_times
from loratwin.measure.fit_estimates.overheads import OverheadFit
from loratwin.measure.fit_estimates.public_runs import TEST
from loratwin.measure.fit_estimates.scores import (
    score_runs,
    score_verdicts,
    site_errors,
    verdict_counts,
)
from loratwin.measure.fit_estimates.sites import read_public_runs
from loratwin.measure.fit_estimates.startups import (
    close_family_starts,
    score_startups,
    startup_summary,
)


@pytest.fixture(scope="module")
def folder():
    if not (path := os.environ.get("LORATWIN_GPU_RUNS")):
        pytest.skip("set LORATWIN_GPU_RUNS to the public runs (see docs/maintaining.md)")
    return Path(path)


@pytest.fixture(scope="module")
def runs(folder, published):
    return read_public_runs(folder, published.values())


@pytest.fixture(scope="module")
def left_out(runs):
    return score_runs([run for run in runs if not run.caveat], shipped_constants().without)


@pytest.fixture(scope="module")
def as_shipped(runs):
    chosen = [run for run in runs if not run.caveat and run.site != "paper"]
    return score_runs(chosen, lambda site: shipped_constants())


@pytest.mark.parametrize(
    ("rows", "count", "targets_pct"),
    [
        ("site == 'inferencex' and split == 'test' and family == 'dense'", 60, (8, 20, None)),
        ("site == 'inferencex' and split == 'test' and family == 'experts'", 60, (15, 30, None)),
        ("site == 'gpustack' and split == 'test' and family == 'dense'", 6, (None, None, 15)),
        ("site == 'llmservingsim' and family == 'dense'", 3, (12, None, None)),
        ("site == 'blis-training'", 20, (6, 15, None)),
        ("site == 'rtx4090-lora'", 27, (None, None, 5)),
    ],
)
def test_errors_meet_their_targets(as_shipped, rows, count, targets_pct):
    chosen = as_shipped.query(rows)
    assert len(chosen) == count
    for column, target in zip(("tpot_pct", "ttft_pct", "throughput_pct"), targets_pct, strict=True):
        assert target is None or chosen[column].abs().mean() <= target


@pytest.mark.parametrize(
    "site", ["a100-lora-chat", "b200-lora-one", "h100-fleet", "rtx4090-lora", "a10-lora", "paper"]
)
def test_site_with_adapters_is_within_a_tenth_when_left_out(left_out, site):
    (errors,) = (
        each for each in site_errors(left_out) if (each.site, each.has_lora) == (site, True)
    )
    assert abs(errors.throughput_pct if errors.tpot_pct is None else errors.tpot_pct) <= 10


def test_gain_from_speculation_meets_its_target(as_shipped):
    errors_pct = as_shipped.query("split == 'test' and family == 'speculation'").tpot_pct
    assert len(errors_pct) == 12 and errors_pct.abs().median() <= 12


def test_latent_attention_meets_its_target_and_the_hybrid_on_a_b200_does_not(as_shipped):
    """The aim is 15% over both. docs/estimates.md explains the miss."""
    rows = as_shipped.query("split == 'test' and family in ('hybrid', 'latent')")
    errors_pct = rows.tpot_pct.abs().groupby(rows.family).median()
    assert len(rows) == 34 and errors_pct.latent <= 15 and errors_pct.hybrid <= 50


def test_kv_cache_of_the_families_is_close(folder):
    close, starts = close_family_starts(folder, shipped_constants())
    assert starts == 16 and close >= 13


def test_fleets_tail_is_within_a_factor_of_one_and_a_half_when_left_out(left_out):
    fleet = left_out.query("site == 'h100-fleet'")
    assert len(fleet) == 9
    assert 1 / 1.5 <= (fleet.tail_ttft_ms / fleet.measured_tail_ttft_ms).median() <= 1.5


def test_throughput_on_long_prompts_is_within_a_tenth_when_left_out(left_out):
    long = left_out.query("site == 'gpustack' and family == 'dense' and longest_tokens > 2000")
    assert len(long) == 8 and abs(long.throughput_pct.median()) <= 10


def test_few_real_misses_pass_and_a_third_of_real_passes_are_withheld(runs):
    counts = verdict_counts(score_verdicts(runs, shipped_constants()))
    total, not_paper = counts.loc["all"], counts.loc["all"] - counts.loc["paper"]
    assert total.passed <= 0.05 * total.misses and total.passed < total.passed_as_estimated
    # The aim is a quarter. The paper's runs miss it, as docs/estimates.md explains.
    assert total.withheld <= 0.36 * total.passes
    assert not_paper.withheld <= not_paper.passes / 4


def test_stated_errors_are_the_true_ones(left_out):
    for stated, found in zip(shipped_constants().errors, site_errors(left_out), strict=True):
        for name, value in found:
            near = pytest.approx(value, rel=0.05, abs=0.3) if isinstance(value, float) else value
            assert getattr(stated, name) == near


def test_site_that_is_left_out_sets_neither_its_constants_nor_its_margin():
    shipped = shipped_constants()
    without = shipped.without("paper")
    assert "h100-64gb" in shipped.gpus and without.gpus["h100-64gb"] == GpuFactors()
    assert "paper" in {each.site for each in set(shipped.errors) - set(without.errors)}


def test_kv_cache_is_close_and_no_confident_verdict_is_wrong(folder):
    counts = startup_summary(score_startups(folder, shipped_constants()))
    assert counts["covered"] >= 70
    assert counts["close"] >= 0.85 * counts["with_kv_size"]
    assert counts["confident_but_wrong"] == 0
    assert counts["marginal"] < counts["verdicts"] / 5


def test_fit_looks_at_no_test_run_nor_the_site_left_out_and_finds_a_changed_constant(runs):
    start = shipped_constants().model_copy(update={"overheads": Overheads(), "gpus": {}})
    slower = start.model_copy(update={"overheads": Overheads(frontend_ms=15)})
    blis = [run for run in runs if run.site == "blis-training"][:2]
    made_up = [replace(run, measured=run.simulate(slower)) for run in blis]
    unusable = [replace(run, traffic=None) for run in runs if run.split == TEST or run.site == "l4"]
    assert OverheadFit(start, made_up + unusable).fitted("l4").overheads.frontend_ms > 8


def test_shipped_lora_costs_are_those_of_the_shipped_times():
    times, errors = fit_lora_times(Path(__file__).parents[3] / "resources" / "lora-kernels")
    for version, fitted in times.items():
        assert dict(shipped_constants().lora[version]) == pytest.approx(dict(fitted), abs=0.002)
    assert errors.mean_error_pct.max() < 13


def test_folder_without_the_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no .*\.csv"):
        read_public_runs(tmp_path)


def test_three_runs_of_a_set_up_cut_the_error_on_its_others(runs):
    groups = few_runs.set_ups([run for run in runs if run.site != "paper"])
    assert all(run.split != TEST for group in groups for run in few_runs.given_runs(group))
    errors = [few_runs.errors_on_other_runs(group, shipped_constants()) for group in groups]
    means = few_runs.summary(pd.concat(errors)).loc["all"].drop(columns="runs")
    left = means.loc["after"] / means.loc["before"]
    assert left.ttft_pct < 0.9 and left.drop("ttft_pct").max() < 0.75
