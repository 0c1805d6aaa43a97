"""fig7: throughput and latency from the twin and from the real server.

It is drawn against the slots, or against the load for a live profile, whose runs vary only that.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.theme import GREY
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.paper.report.curves import (
    coloured,
    legend_above,
    panel_figure,
    point_keys,
    series_keys,
    tidy,
)
from loratwin.paper.report.inputs import FigureInputs, whole_steps

_MOST_SERIES, _LOADS = 4, 14
_SERVER = ["slots", "adapters", "ranks"]
_RING: dict[str, Any] = {"markersize": 8, "markerfacecolor": "none", "markeredgewidth": 0.8}
PANELS = {
    "total_tok_s": ("(a) Throughput", "Throughput (tokens/s)"),
    "mean_tpot_ms": ("(b) Token latency", "Mean time per output token (ms)"),
    "mean_ttft_ms": ("(c) First token", "Mean time to first token (ms)"),
}


def draw_twin_against_real(inputs: FigureInputs, path: str | Path) -> None:
    if len(runs := runs_over_loads(inputs)):
        _draw_against_load(inputs, runs, path)
        return
    data = twin_against_real_data(inputs)
    figure = panel_figure(data, "slots", "Slots (G)", PANELS, 3.2)
    keys = series_keys(figure.axes[0]) + point_keys(data)
    legend_above(figure, keys, columns=min(len(keys), 3))
    adapters, duration_s = data[["adapters", "duration_s"]].iloc[0]
    setting = (
        f"{adapters:.0f} adapters, {duration_s:,.0f} s a run; rates in req/s. Latency is over "
        "finished requests. A line ends where vLLM no longer starts."
    )
    if (data["source"] == "measured").any():
        setting += " These are the lightest measured scenarios; * marks one of the calibration set."
    inputs.save(figure, data, path, setting)


def twin_against_real_data(inputs: FigureInputs) -> pd.DataFrame:
    runs = _runs_to_draw(inputs)
    if runs.empty:
        scenarios = [inputs.scenario(factor) for factor in (0.5, 1, 2)]
        adapters = inputs.adapters
    else:
        scenarios = list(dict.fromkeys(runs["scenario"]))
        adapters = int(runs["adapters"].max())
    inputs = inputs.as_long_as(runs)
    fitted = set(runs.loc[runs["split"] == "fit", "scenario"])
    names = {
        each: f"rates {each.rates_text}; ranks {each.ranks_text}{' *' * (each in fitted)}"
        for each in scenarios
    }
    simulated = [
        _simulated(inputs, names[each], each, adapters, slots)
        for each in scenarios
        for slots in sorted({*whole_steps(adapters, 32), min(adapters, inputs.all_slots[0])})
    ]
    return tidy(simulated, [runs.assign(series=[names[each] for each in runs["scenario"]])])


def _runs_to_draw(inputs: FigureInputs) -> pd.DataFrame:
    """At the nearest number of adapters, the lightest scenarios: heavy ones measure the client."""
    runs = inputs.measured_runs()
    runs = runs[runs["slots"].between(1, runs["adapters"])]
    nearest = min(runs["adapters"], key=lambda count: abs(count - inputs.adapters), default=0)
    runs = runs[runs["adapters"] == nearest].sort_values(["offered_req_s", "max_rank", "slots"])
    lightest = runs.drop_duplicates("rates")["scenario"].head(_MOST_SERIES)
    return runs[runs["scenario"].isin(lightest)]


def runs_over_loads(inputs: FigureInputs) -> pd.DataFrame:
    """The runs of servers measured at several loads; none if a scenario varies the slots."""
    runs = inputs.measured_runs()
    if (runs.groupby(["rates", "ranks", "adapters"])["slots"].nunique() > 1).any():
        return runs[:0]
    servers = [rows for _, rows in runs.groupby(_SERVER) if rows["rates"].nunique() > 1]
    return pd.concat(servers[:_MOST_SERIES]) if servers else runs[:0]


def _draw_against_load(inputs: FigureInputs, runs: pd.DataFrame, path: str | Path) -> None:
    inputs = inputs.as_long_as(runs)
    data = _against_load_data(inputs, runs)
    figure = panel_figure(data, "offered_req_s", "Offered load (requests/s)", PANELS, 3.2)
    for axes, column in zip(figure.axes, PANELS, strict=True):
        for _, rows, colour in coloured(data):
            held_out = rows[rows["split"] == "test"]
            axes.plot(held_out["offered_req_s"], held_out[column], "o", color=colour, **_RING)
    ring = Line2D(
        [], [], linestyle="", marker="o", color=GREY, label="held out of the fit", **_RING
    )
    legend_above(figure, [*series_keys(figure.axes[0]), *point_keys(data), ring], columns=3)
    setting = (
        f"{inputs.duration_s:,.0f} s a run. Latency is over finished requests. A line draws other "
        "random requests than its points did; table1 compares runs on the same ones."
    )
    inputs.save(figure, data, path, setting)


def _against_load_data(inputs: FigureInputs, runs: pd.DataFrame) -> pd.DataFrame:
    simulated, measured = [], []
    for (slots, adapters, _), rows in runs.groupby(_SERVER):
        series = f"{adapters} adapters, {slots} slots"
        heaviest = rows.sort_values("offered_req_s")["scenario"].iloc[-1]
        for factor in np.linspace(0.08, 1.08, _LOADS):
            scenario = replace(heaviest, rates_per_s=np.multiply(heaviest.rates_per_s, factor))
            simulated.append(_simulated(inputs, series, scenario, adapters, slots))
        measured.append(rows.assign(series=series))
    return tidy(simulated, measured)


def _simulated(
    inputs: FigureInputs, series: str, scenario: Scenario, adapters: int, slots: int
) -> dict[str, Any]:
    cell: dict[str, Any] = {"adapters": adapters, "slots": slots, "duration_s": inputs.duration_s}
    outcome = simulate_scenario(inputs.profile, scenario, **cell, seed=inputs.seed)
    summary, starts = outcome.summary(), outcome.status != "no_memory"
    figures = {name: summary[name] if starts else np.nan for name in ("offered_req_s", *PANELS)}
    return {"series": series, **cell, **figures, "split": None, "client_limited": False}
