"""fig7: throughput and latency against slots, from the twin and from the real server."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.theme import save_figure
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.paper.report.against_load import draw_against_load, runs_over_loads
from loratwin.paper.report.curves import legend_above, point_keys, tidy
from loratwin.paper.report.inputs import FigureInputs, whole_steps
from loratwin.paper.report.latency_panels import PANELS, latency_figure

MAX_SCENARIOS = 4


def draw_twin_against_real(inputs: FigureInputs, path: str | Path) -> None:
    if len(runs := runs_over_loads(inputs)):
        draw_against_load(inputs, runs, path)
        return
    data = twin_against_real_data(inputs)
    figure, panels = latency_figure(data, "slots", "Slots (G)")
    keys = [*panels[0].get_legend_handles_labels()[0], *point_keys(data)]
    legend_above(figure, keys, columns=min(len(keys), 3))
    adapters, duration_s = data[["adapters", "duration_s"]].iloc[0]
    setting = (
        f"{adapters:.0f} adapters, {duration_s:,.0f} s a run; rates in req/s. Latency is over "
        "finished requests. A line ends where vLLM no longer starts."
    )
    if (data["source"] == "measured").any():
        setting += " These are the lightest measured scenarios; * marks one of the calibration set."
    save_figure(figure, data, path, f"{setting} {inputs.provenance(data)}")


def twin_against_real_data(inputs: FigureInputs) -> pd.DataFrame:
    runs = _runs_to_draw(inputs)
    if runs.empty:
        scenarios = [inputs.scenario(factor) for factor in (0.5, 1, 2)]
        adapters = inputs.adapters
    else:
        scenarios = list(dict.fromkeys(runs["scenario"]))
        adapters = int(runs["adapters"].max())
    duration_s = inputs.as_long_as(runs).duration_s
    fitted = set(runs.loc[runs["split"] == "fit", "scenario"])
    names = {
        each: f"rates {each.rates_text}; ranks {each.ranks_text}{' *' * (each in fitted)}"
        for each in scenarios
    }
    simulated = [
        {"series": names[each]} | row
        for each in scenarios
        for row in _simulated(inputs, each, adapters, duration_s)
    ]
    return tidy(simulated, [runs.assign(series=[names[each] for each in runs["scenario"]])])


def _runs_to_draw(inputs: FigureInputs) -> pd.DataFrame:
    """At the nearest number of adapters, the lightest scenarios: heavy ones measure the client."""
    runs = inputs.measured_runs()
    runs = runs[runs["slots"].between(1, runs["adapters"])]
    nearest = min(runs["adapters"], key=lambda count: abs(count - inputs.adapters), default=0)
    runs = runs[runs["adapters"] == nearest].sort_values(["offered_req_s", "max_rank", "slots"])
    lightest = runs.drop_duplicates("rates")["scenario"].head(MAX_SCENARIOS)
    return runs[runs["scenario"].isin(lightest)]


def _simulated(
    inputs: FigureInputs, scenario: Scenario, adapters: int, duration_s: float
) -> list[dict[str, Any]]:
    rows = []
    for slots in sorted({*whole_steps(adapters, 32), min(adapters, inputs.all_slots[0])}):
        cell = {"adapters": adapters, "slots": slots}
        outcome = simulate_scenario(
            inputs.profile, scenario, adapters, slots, duration_s, inputs.seed
        )
        summary, starts = outcome.summary(), outcome.status != "no_memory"
        figures = {name: summary[name] if starts else np.nan for name in PANELS}
        rows.append(
            {**cell, "duration_s": duration_s, **figures, "split": None, "client_limited": False}
        )
    return rows
