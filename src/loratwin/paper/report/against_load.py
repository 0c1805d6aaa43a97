"""fig7 for a live profile, whose runs vary the load on a few servers and not the slots."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.theme import GREY, save_figure
from loratwin.core.twin import simulate_scenario
from loratwin.paper.report.curves import coloured, legend_above, point_keys, tidy
from loratwin.paper.report.inputs import FigureInputs
from loratwin.paper.report.latency_panels import PANELS, latency_figure

MAX_SERVERS = 4
_SERVER = ["slots", "adapters", "ranks"]
_LOADS = 14
_RING: dict[str, Any] = {
    "marker": "o",
    "markersize": 8,
    "markerfacecolor": "none",
    "markeredgewidth": 0.8,
    "linestyle": "none",
}


def runs_over_loads(inputs: FigureInputs) -> pd.DataFrame:
    """The runs of servers measured at several loads; none if a scenario varies the slots."""
    runs = inputs.measured_runs()
    if (runs.groupby(["rates", "ranks", "adapters"])["slots"].nunique() > 1).any():
        return runs[:0]
    servers = [rows for _, rows in runs.groupby(_SERVER) if rows["rates"].nunique() > 1]
    return pd.concat(servers[:MAX_SERVERS]) if servers else runs[:0]


def draw_against_load(inputs: FigureInputs, runs: pd.DataFrame, path: str | Path) -> None:
    inputs = inputs.as_long_as(runs)
    data = against_load_data(inputs, runs)
    figure, panels = latency_figure(data, "offered_req_s", "Offered load (requests/s)")
    for axes, column in zip(panels, PANELS, strict=True):
        for _, rows, colour in coloured(data):
            held_out = rows[rows["split"] == "test"]
            axes.plot(held_out["offered_req_s"], held_out[column], color=colour, **_RING)
    ring = Line2D([], [], color=GREY, label="held out of the fit", **_RING)
    keys = [*panels[0].get_legend_handles_labels()[0], *point_keys(data), ring]
    legend_above(figure, keys, columns=3)
    setting = (
        f"{inputs.duration_s:,.0f} s a run. Latency is over finished requests. A line draws other "
        "random requests than its points did; table1 compares runs on the same ones."
    )
    save_figure(figure, data, path, f"{setting} {inputs.provenance(data)}")


def against_load_data(inputs: FigureInputs, runs: pd.DataFrame) -> pd.DataFrame:
    simulated, measured = [], []
    for (slots, adapters, _), rows in runs.groupby(_SERVER):
        series = f"{adapters} adapters, {slots} slots"
        heaviest = rows.sort_values("offered_req_s")["scenario"].iloc[-1]
        for factor in np.linspace(0.08, 1.08, _LOADS):
            scenario = replace(heaviest, rates_per_s=np.multiply(heaviest.rates_per_s, factor))
            summary = simulate_scenario(
                inputs.profile, scenario, adapters, slots, inputs.duration_s, inputs.seed
            ).summary()
            figures = {name: summary[name] for name in ("offered_req_s", *PANELS)}
            cell = {"series": series, "adapters": adapters, "slots": slots}
            simulated.append(cell | figures | {"split": None, "client_limited": False})
        measured.append(rows.assign(series=series))
    return tidy(simulated, measured)
