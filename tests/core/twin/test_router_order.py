"""The routers' order, against llm-d's public runs of replicas with shared prefixes."""

import os
from pathlib import Path

import pandas as pd
import pytest

from loratwin.core.estimate.constants import shipped_constants
from loratwin.measure.fit_estimates.sites import routed_runs


def test_prefix_aware_router_beats_the_others_at_every_rate_as_measured():
    if not (path := os.environ.get("LORATWIN_GPU_RUNS")):
        pytest.skip("set LORATWIN_GPU_RUNS to the public runs (see docs/maintaining.md)")
    rows = []
    for run in routed_runs(Path(path)):
        experiment, name, rate = run.run_id.split()
        kind = name.partition("-")[0] if name.startswith(("load", "random")) else "prefix-aware"
        simulated = run.simulate(shipped_constants())
        rows.append((experiment, int(rate), kind, simulated.ttft_ms, run.measured.ttft_ms))
    table = pd.DataFrame(rows, columns=["experiment", "rate", "router", "simulated", "measured"])
    table = table.pivot_table(index=["experiment", "rate"], columns="router", aggfunc="max")
    print(table.round())
    assert len(table) == 25
    for ttft_ms in (table["simulated"], table["measured"]):
        assert (ttft_ms["prefix-aware"] < ttft_ms[["load", "random"]].min(axis=1)).all()
