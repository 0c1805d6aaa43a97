"""What every study is given, what it hands back, and the intervals over its seeds."""

import math
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, load_profile
from loratwin.core.search import Slo
from loratwin.core.theme import new_figure, save_figure
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.workload import Scenario, Traffic
from loratwin.measure import Measurements
from loratwin.paper.learn.score import measured_grids
from loratwin.paper.pipeline.trace import TraceSettings
from loratwin.paper.report.tables import half_width, save_table
from loratwin.paper.studies import plots
from loratwin.paper.sweep import scenario_grid

PAPER_RATES_PER_S = (3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125)
SLO = Slo(headroom=0)
SLO_WORDS = "p99 TTFT ≤ 2 s and mean TPOT ≤ 100 ms"
# The paper's rule forgives a share of the run, and so ever longer waits. This one does not.
STABLE = Slo(ttft_ms=10_000, tpot_ms=1000, headroom=0)
STABLE_WORDS = "a stable queue, with p99 TTFT ≤ 10 s"
_USUAL_DURATION_S = 1200.0


@dataclass(frozen=True)
class Context:
    llama: Profile
    qwen: Profile
    measurements: Mapping[str, Measurements]  # the paper's runs, by profile name
    seeds: tuple[int, ...] = (0, 1, 2)
    duration_s: float = _USUAL_DURATION_S
    # How many of the paper's scenarios a study that sweeps them takes.
    scenarios: int = 40
    # Of `studies.testbed`, if the config names one.
    own_profile: Profile | None = None
    trace: Any = None

    @classmethod
    def load(
        cls, profiles: Sequence[str], measurements: Sequence[str], settings: Mapping, seed: int
    ) -> Self:
        """From a job's files, and the config's `studies`."""
        llama, qwen = map(load_profile, profiles)
        measured = {each.testbed.name: each for each in map(Measurements.load, measurements)}
        seeds = tuple(range(seed, seed + settings["seeds"]))
        return cls(llama, qwen, measured, seeds, settings["duration_s"], settings["scenarios"])

    def on_testbed(self, profile_path: str | None, trace: Mapping | None) -> Self:
        if not profile_path:
            return self
        profile = load_profile(profile_path)
        return replace(
            self, own_profile=profile, trace=trace and TraceSettings(**trace).read(profile)
        )

    @property
    def profile(self) -> Profile:
        return self.own_profile or self.llama

    @property
    def length_factor(self) -> float:
        """For a study whose runs have a length of their own."""
        return self.duration_s / _USUAL_DURATION_S

    def measured(self) -> list[tuple[Profile, Measurements]]:
        return [(profile, self.measurements[profile.name]) for profile in (self.llama, self.qwen)]

    def measured_grids(self) -> Iterator[tuple[Profile, Scenario, pd.DataFrame]]:
        """Each test scenario of the published runs, with a row for each of its cells."""
        for profile, measurements in self.measured():
            for scenario, cells in measured_grids(measurements.runs).items():
                yield profile, scenario, cells

    def traffic_note(self, duration_s: float) -> str:
        return "Your trace" if self.trace else f"{duration_s:,.0f} s of made-up traffic on one seed"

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

    @classmethod
    def of_runs(
        cls,
        runs: Iterable[Mapping[str, Any]] | pd.DataFrame,
        x: str,
        series: str,
        headings: Mapping[str, str],
        provenance: str,
        log_scale: Collection[str] = (),
    ) -> Self:
        """A panel of lines for each other column in `headings`, and their means over `seed`."""
        runs, panels = pd.DataFrame(runs), [name for name in headings if name not in (x, series)]
        if missing := [name for name in ("seed", x, series, *panels) if name not in runs]:
            raise InputError(f"The study's runs have no {missing[0]!r}. Give it in every row.")
        columns = len(panels) if len(panels) < 4 else 2
        rows = math.ceil(len(panels) / columns)
        figure, axes = new_figure(rows, columns, 0.6 + 2.2 * rows)
        for axis, column in zip(axes, panels, strict=False):
            plots.draw_lines(axis, runs, x, column, series)
            axis.set(xlabel=headings.get(x, x), ylabel=headings[column])
            if column in log_scale:
                plots.log_values(axis, headings[column])
        plots.share_legend(figure, axes)
        shown = {series: series, x: x, **headings}
        return cls(figure, runs, with_intervals(runs, [series, x], panels), provenance, shown)

    def save(self, figure_path: str | Path, table_path: str | Path) -> None:
        save_figure(self.figure, self.figure_data, figure_path, self.provenance)
        save_table(self.table, table_path, self.provenance, self.headings)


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
    table = grouped.mean().join(half_width(grouped).add_suffix("_ci"))
    return table[[column for name in figures for column in (name, f"{name}_ci")]].reset_index()
