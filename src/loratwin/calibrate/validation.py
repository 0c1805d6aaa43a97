"""The twin beside each measured run."""

import time
from typing import Any

import pandas as pd

from loratwin.measure import Measurements
from loratwin.profile import Profile
from loratwin.twin import Outcome, compile_now, simulate_scenario
from loratwin.workload import Scenario

_FIGURES = [
    "status",
    "kv_tokens",
    "total_tok_s",
    "mean_tpot_ms",
    "mean_ttft_ms",
    "p50_ttft_ms",
    "p99_ttft_ms",
]


def simulate_run(profile: Profile, run: Any, seed: int = 0) -> Outcome:
    """The twin gets a run's settings, and nothing that the run measured."""
    scenario = Scenario.parse(run.rates, run.ranks)
    duration_s = 3600 if pd.isna(run.duration_s) else round(run.duration_s)
    seed += getattr(run, "seed", 0)  # so 0 replays what the client sent, where that is known
    # Timed runs are measured without a prefix cache, whatever the profile's server has.
    profile = profile.with_changes(engine={"prefix_caching": False})
    return simulate_scenario(profile, scenario, run.adapters, run.slots, duration_s, seed)


def validate(
    profile: Profile,
    measurements: Measurements,
    splits: tuple[str, ...] = ("fit", "test"),
    seed: int = 0,
) -> pd.DataFrame:
    """The table of runs, with the twin's figures in `twin_*` columns."""
    compile_now()
    runs = measurements.runs[measurements.runs.split.isin(splits)]
    rows = []
    for run in runs.itertuples():
        start_s = time.perf_counter()
        summary = simulate_run(profile, run, seed).summary()
        rows.append([*(summary[name] for name in _FIGURES), time.perf_counter() - start_s])
    twin = pd.DataFrame(rows, runs.index, [*_FIGURES, "wall_s"]).add_prefix("twin_")
    clean = (runs.status != "no_memory") & ~runs.client_behind & ~runs.queue_full
    return runs.join(twin).assign(clean=clean)
