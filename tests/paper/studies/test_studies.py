import re
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from support.toy import LLAMA, QWEN

from loratwin.core.profile import load_profile
from loratwin.paper.studies import calibration, compression
from loratwin.paper.studies.study import (
    Context,
    with_intervals,
)


def test_interval_is_over_seeds_and_not_over_rows():
    runs = pd.DataFrame({"key": "a", "seed": [0, 0, 1, 2], "figure": [0, 2, 2, 3]})
    row = with_intervals(runs, ["key"], ["figure"]).iloc[0]
    assert (row.figure, row.figure_ci) == pytest.approx((2, 4.303 / np.sqrt(3)), rel=1e-3)


def test_entropy_coding_loses_nothing_and_fewer_bits_lose_more():
    model = load_profile(LLAMA).model
    plain, coded, coarse = (
        compression.measure_codec(model, compression.Codec(*kind), rank=4, seed=0)
        for kind in ((8, False), (8, True), (4, True))
    )
    assert plain.size_share == pytest.approx(0.5, abs=0.01)
    assert coarse.size_share < coded.size_share < plain.size_share
    assert 0 < plain.error_pct == coded.error_pct < 2 < coarse.error_pct


def test_scaled_profile_takes_no_cost_from_the_model_that_it_predicts():
    llama, qwen = load_profile(LLAMA), load_profile(QWEN)
    spoiled = qwen.with_changes(
        step={"base_ms": 99}, load={"cpu_ms": 99}, memory={"kv_tokens_without_slots": 1}
    )
    assert calibration.scaled_profile(llama, qwen) == calibration.scaled_profile(llama, spoiled)
    assert calibration.scaled_profile(llama, llama).step == llama.step


# For each study: the columns that name a row, a figure, and two rows of which the first is lower.
ORDERED = {
    "criterion": ("criterion", "adapters_pct", "SLO at 99%", "Share 0.8"),
    "fidelity": ("steps", "throughput_error_pct", None, None),
    "analytic": ("against", "share_of_best_pct", None, None),
    "eviction": ("policy", "loads_per_request", "Offline (Belady)", "FIFO"),
    "pool": ("variant", "offered_req_s", "Fixed slots", "Pool, kernels sized to the batch"),
    "scheduling": ("policy", "recomputed_pct", "FCFS (vLLM)", "Feedback, 0.5 s"),
    "online": ("method", "in_time_pct", "Online, one restart", "Clairvoyant"),
    "compression": ("codec", "size_pct", "4 bits, Huffman", "8 bits"),
    "offload": ("variant", "total_tok_s", "100 Gbit/s, speed 0.25", "3,200 Gbit/s, speed 1"),
    "calibration": ("model", "tpot_pct", None, None),
    "lengths": ("case", "total_tok_s", "Nothing changes", "Both change"),
}


# Fewer points on a curve, and shorter runs where a study would take the paper's hour.
SMALLER = {
    "criterion": {"_DURATION_S": 900},
    "calibration": {"RUN_COUNTS": ()},
    "eviction": {"SLOTS": (16, 48)},
    "pool": {"SLOTS": (32, 96, 384)},
    "scheduling": {"SLOTS": (24, 32)},
}


@pytest.fixture
def few_runs(published):
    """Those fitted on, and the lightest test grid."""

    def fewer(runs):
        tests = runs[runs.split == "test"]
        return runs[
            (runs.split == "fit") | (runs.rates == tests.rates[tests.offered_req_s.idxmin()])
        ]

    return {name: replace(each, runs=fewer(each.runs)) for name, each in published.items()}


@pytest.mark.parametrize("name", ORDERED)
def test_small_study_gives_a_labelled_figure_and_a_table_with_intervals(
    name, tmp_path, monkeypatch, drawn_once, few_runs
):
    small = Context(load_profile(LLAMA), load_profile(QWEN), few_runs, (0, 1), 180, scenarios=3)
    monkeypatch.setattr("loratwin.measure.calibrate.from_steps._ROUNDS", 0)
    study = import_module(f"loratwin.paper.studies.{name}")
    for constant, value in SMALLER.get(name, {}).items():
        monkeypatch.setattr(study, constant, value)
    finding = study.run(small)
    finding.save(tmp_path / "figure.png", tmp_path / "table.csv")
    key, figure, lower, higher = ORDERED[name]
    table = pd.read_csv(tmp_path / "table.csv")
    assert table[figure].notna().all() and table[f"{figure}_ci"].notna().any()
    assert re.search("imulated|measured on the real", (tmp_path / "table.md").read_text())
    if lower:
        means = table.groupby(key)[figure].mean()
        assert means[lower] < means[higher]
