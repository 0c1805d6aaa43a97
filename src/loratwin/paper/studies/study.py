"""What every study is given, what it hands back, and the intervals over its seeds."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, load_profile
from loratwin.core.search import Slo
from loratwin.core.theme import save_figure
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.workload import Scenario, Traffic
from loratwin.measure import Measurements
from loratwin.paper.learn.score import measured_grids
from loratwin.paper.report.tables import save_table
from loratwin.paper.sweep import scenario_grid

PAPER_RATES_PER_S = (3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125)
SLO = Slo(headroom=0)
SLO_WORDS = "p99 TTFT ≤ 2 s and mean TPOT ≤ 100 ms"


@dataclass(frozen=True)
class Context:
    llama: Profile
    qwen: Profile
    # The published runs by profile name; empty without them.
    measurements: Mapping[str, Measurements] = field(default_factory=dict)
    seeds: tuple[int, ...] = (0, 1, 2)
    duration_s: float = 1200.0
    # How many of the paper's scenarios a study that sweeps them takes.
    scenarios: int = 40

    @classmethod
    def load(
        cls, profiles: Sequence[str], measurements: Sequence[str], settings: Mapping, seed: int
    ) -> Self:
        """From a job's files, and the config's `studies`."""
        llama, qwen = map(load_profile, profiles)
        measured = {each.testbed.name: each for each in map(Measurements.load, measurements)}
        seeds = tuple(range(seed, seed + settings["seeds"]))
        return cls(llama, qwen, measured, seeds, settings["duration_s"], settings["scenarios"])

    @property
    def profiles(self) -> tuple[Profile, Profile]:
        return self.llama, self.qwen

    def measured(self) -> list[tuple[Profile, Measurements]]:
        """The testbeds that have published runs."""
        known = (profile for profile in self.profiles if profile.name in self.measurements)
        return [(profile, self.measurements[profile.name]) for profile in known]

    def require_measured(self) -> list[tuple[Profile, Measurements]]:
        if not self.measurements:
            raise InputError("This needs the paper's real runs: add --config published=download.")
        return self.measured()

    def measured_grids(self) -> Iterator[tuple[Profile, Scenario, pd.DataFrame]]:
        """Each test scenario of the published runs, with a row for each of its cells."""
        for profile, measurements in self.measured():
            for scenario, cells in measured_grids(measurements.runs).items():
                yield profile, scenario, cells

    def seeds_note(self, duration_s: float | None = None) -> str:
        return (
            f"Runs of {duration_s or self.duration_s:,.0f} s on {len(self.seeds)} seeds; bands "
            "and whiskers span the seeds, and ± is the 95% interval of their mean."
        )


@dataclass(frozen=True)
class Finding:
    figure: Figure
    figure_data: pd.DataFrame
    table: pd.DataFrame
    # What is measured and what simulated, on what, and under which assumptions.
    provenance: str
    headings: Mapping[str, str]

    def save(self, figure_path: str | Path, table_path: str | Path) -> None:
        save_figure(self.figure, self.figure_data, figure_path, self.provenance)
        shown = {}
        for place, (column, heading) in enumerate(self.headings.items()):
            shown[column] = heading
            if f"{column}_ci" in self.table:
                shown[f"{column}_ci"] = "±" + " " * place  # the spaces keep the headings distinct
        save_table(self.table, table_path, self.provenance, shown)


def short_name(profile: Profile) -> str:
    return "Llama" if "llama" in profile.name else "Qwen"


def sampled_scenarios(count: int) -> list[Scenario]:
    """The same sample of the paper's 1,200 at every seed."""
    scenarios = scenario_grid(PAPER_RATES_PER_S, (8, 16, 32))
    return random.Random(0).sample(scenarios, min(count, len(scenarios)))


def run_warm(profile: Profile, traffic: Traffic, slots: int, **server: Any) -> Outcome:
    """With a short max_model_len, so that only the slots themselves can stop the server."""
    config = ServerConfig(slots, max_model_len=4096, cold_start=False, **server)
    return simulate(profile, traffic, config)


def with_intervals(runs: pd.DataFrame, keys: Sequence[str], columns: Iterable[str]) -> pd.DataFrame:
    """The mean over the seeds of each column but `keys`, and in `<column>_ci` its ± at 95%."""
    figures = [column for column in columns if column not in keys]
    by_seed = runs.groupby([*keys, "seed"], sort=False)[figures].mean()
    grouped = by_seed.groupby(list(keys), sort=False)
    # Equal values leave a rounding error, which a table would print.
    half_widths = (grouped.sem() * stats.t.ppf(0.975, grouped.count() - 1)).round(10)
    table = grouped.mean().join(half_widths.add_suffix("_ci"))
    return table[[column for name in figures for column in (name, f"{name}_ci")]].reset_index()
