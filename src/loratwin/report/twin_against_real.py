"""fig7: throughput and latency against slots, from the twin and from the real server."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from loratwin.report.curves import draw_series, from_zero, legend_above, point_keys, tidy
from loratwin.report.subject import Subject, whole_steps
from loratwin.report.theme import new_figure, save_figure
from loratwin.twin import simulate_scenario
from loratwin.workload import Scenario

MAX_SCENARIOS = 4
_PANELS = {
    "total_tok_s": ("(a) Throughput", "Throughput (tokens/s)"),
    "mean_tpot_ms": ("(b) Token latency", "Mean time per output token (ms)"),
    "mean_ttft_ms": ("(c) First token", "Mean time to first token (ms)"),
}


def draw_twin_against_real(subject: Subject, path: str | Path) -> None:
    data = twin_against_real_data(subject)
    figure, panels = new_figure(1, 3, height_in=3.2)
    for axes, (column, (title, label)) in zip(panels, _PANELS.items(), strict=True):
        draw_series(axes, data, "slots", column)
        axes.set(title=title, xlabel="Slots (G)", ylabel=label)
        if column == "mean_ttft_ms":  # starving multiplies it by thousands
            axes.set(yscale="log", xlim=(0, None))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            from_zero(axes, "Slots (G)", label)
    keys = [*panels[0].get_legend_handles_labels()[0], *point_keys(data)]
    legend_above(figure, keys, columns=min(len(keys), 3))
    adapters, duration_s = data[["adapters", "duration_s"]].iloc[0]
    setting = (
        f"{adapters:.0f} adapters, {duration_s:,.0f} s a run; rates in req/s. Latency is over "
        "finished requests. A line ends where vLLM no longer starts."
    )
    if (data["source"] == "measured").any():
        setting += " These are the lightest measured scenarios; * marks one of the calibration set."
    save_figure(figure, data, path, f"{setting} {subject.provenance(data)}")


def twin_against_real_data(subject: Subject) -> pd.DataFrame:
    runs = _runs_to_draw(subject)
    if runs.empty:
        scenarios = [subject.scenario(factor) for factor in (0.5, 1, 2)]
        adapters = subject.adapters
    else:
        scenarios = list(dict.fromkeys(runs["scenario"]))
        adapters = int(runs["adapters"].max())
    duration_s = subject.as_long_as(runs).duration_s
    fitted = set(runs.loc[runs["split"] == "fit", "scenario"])
    names = {
        each: f"rates {each.rates_text}; ranks {each.ranks_text}{' *' * (each in fitted)}"
        for each in scenarios
    }
    simulated = [
        {"series": names[each]} | row
        for each in scenarios
        for row in _simulated(subject, each, adapters, duration_s)
    ]
    return tidy(simulated, [runs.assign(series=[names[each] for each in runs["scenario"]])])


def _runs_to_draw(subject: Subject) -> pd.DataFrame:
    """At the nearest number of adapters, the lightest scenarios: heavy ones measure the client."""
    runs = subject.measured_runs()
    runs = runs[runs["slots"].between(1, runs["adapters"])]
    nearest = min(runs["adapters"], key=lambda count: abs(count - subject.adapters), default=0)
    runs = runs[runs["adapters"] == nearest].sort_values(["offered_req_s", "max_rank", "slots"])
    lightest = runs.drop_duplicates("rates")["scenario"].head(MAX_SCENARIOS)
    return runs[runs["scenario"].isin(lightest)]


def _simulated(
    subject: Subject, scenario: Scenario, adapters: int, duration_s: float
) -> list[dict[str, Any]]:
    rows = []
    for slots in sorted({*whole_steps(adapters, 32), min(adapters, subject.all_slots[0])}):
        cell = {"adapters": adapters, "slots": slots}
        outcome = simulate_scenario(
            subject.profile, scenario, adapters, slots, duration_s, subject.seed
        )
        summary, starts = outcome.summary(), outcome.status != "no_memory"
        figures = {name: summary[name] if starts else np.nan for name in _PANELS}
        rows.append(
            {**cell, "duration_s": duration_s, **figures, "split": None, "client_limited": False}
        )
    return rows
