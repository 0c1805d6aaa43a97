"""Runs over seeds, and their intervals."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from scipy import stats

from loratwin.core.profile import Profile
from loratwin.core.search import Slo, scenario_grid
from loratwin.core.theme import GREY, PALETTE
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.workload import Scenario, Traffic
from loratwin.paper.studies.frame import Context

PAPER_RATES_PER_S = (3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125)
SLO = Slo(headroom=0)
SLO_WORDS = "p99 TTFT ≤ 2 s and mean TPOT ≤ 100 ms"


def sampled_scenarios(count: int) -> list[Scenario]:
    """The same sample of the paper's 1,200 at every seed."""
    scenarios = scenario_grid(PAPER_RATES_PER_S, (8, 16, 32))
    return random.Random(0).sample(scenarios, min(count, len(scenarios)))


def run_warm(profile: Profile, traffic: Traffic, slots: int, **server: Any) -> Outcome:
    """With a short max_model_len, so that only the slots themselves can stop the server."""
    config = ServerConfig(slots, max_model_len=4096, cold_start=False, **server)
    return simulate(profile, traffic, config)


def half_width(values: Any) -> float:
    """Of the 95% interval of their mean."""
    values = pd.Series(values).dropna()
    if len(values) < 2:
        return np.nan
    # Equal values leave a rounding error, which a table would print.
    return round(float(stats.t.ppf(0.975, len(values) - 1) * values.sem()), 10)


def with_intervals(runs: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> pd.DataFrame:
    """Each figure's mean over the seeds, and in `<figure>_ci` its interval's half width."""
    by_seed = runs.groupby([*keys, "seed"], sort=False)[list(figures)].mean()
    grouped = by_seed.groupby(list(keys), sort=False)
    table = grouped.mean().join(grouped.agg(half_width).add_suffix("_ci"))
    return table[[column for name in figures for column in (name, f"{name}_ci")]].reset_index()


def interval_headings(headings: dict[str, str], table: pd.DataFrame) -> dict[str, str]:
    """Adds a ± column after each figure that has one."""
    shown = {}
    for place, (column, heading) in enumerate(headings.items()):
        shown[column] = heading
        if f"{column}_ci" in table:
            shown[f"{column}_ci"] = "±" + " " * place  # the spaces keep the headings distinct
    return shown


def seeds_note(context: Context, duration_s: float | None = None) -> str:
    return (
        f"Runs of {duration_s or context.duration_s:,.0f} s on {len(context.seeds)} seeds; bands "
        "and whiskers span the seeds, and ± is the 95% interval of their mean."
    )


def draw_lines(axis: Axes, runs: pd.DataFrame, x: str, y: str, hue: str) -> None:
    colours = [*PALETTE, GREY][: runs[hue].nunique()]
    finite = runs.replace(np.inf, np.nan)
    # Dashes too, since variants that change nothing lie on top of each other.
    sns.lineplot(
        finite, x=x, y=y, hue=hue, style=hue, palette=colours, errorbar=("pi", 100), ax=axis
    )


def draw_bars(axis: Axes, runs: pd.DataFrame, x: str, y: str, hue: str | None = None) -> None:
    colours = {"palette": list(PALETTE[: runs[hue].nunique()])} if hue else {"color": PALETTE[0]}
    style = {"errorbar": ("pi", 100), "err_kws": {"linewidth": 1}, **colours}
    sns.barplot(runs, x=x, y=y, hue=hue, ax=axis, **style)


def log_slots(axis: Axes, ticks: Sequence[int]) -> None:
    axis.set(xscale="log", xlabel="Slots")
    axis.set_xticks(ticks, map(str, ticks))
    axis.xaxis.set_minor_formatter(NullFormatter())


def log_values(axis: Axes, label: str) -> None:
    axis.set(yscale="log", ylabel=label)
    axis.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.yaxis.set_minor_formatter(NullFormatter())


def share_legend(figure: Figure, axes: Sequence[Axes], columns: int = 4) -> None:
    """One legend above the panels, instead of seaborn's in each."""
    entries: dict[str, Any] = {}
    for axis in axes:
        handles, labels = axis.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := axis.get_legend():
            legend.remove()
    place: Any = "outside upper center"  # missing from matplotlib's stubs
    figure.legend(entries.values(), entries, loc=place, ncols=columns)
