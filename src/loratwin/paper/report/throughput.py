"""fig1: throughput against the number of adapters, as one thing at a time changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from loratwin.core.search.bisection import highest_count
from loratwin.core.theme import GREY, new_figure
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Lengths, Scenario
from loratwin.paper.report.curves import (
    coloured,
    draw_points,
    from_zero,
    legend_above,
    line_width,
    point_keys,
    tidy,
)
from loratwin.paper.report.inputs import FigureInputs

_STAR: dict[str, Any] = {"marker": "*", "markersize": 10, "linestyle": "none", "zorder": 4}
_RATES = "(c) Rates"
_STARVED = (0, (2, 1.5))
# A curve's adapters grow by this factor until it serves under this share, or has this many times
# the sweep's most.
_STRIDE, _LAST_SERVED_SHARE, _REACH = 1.3, 0.6, 16


@dataclass(frozen=True)
class Curve:
    scenario: Scenario
    slots: int
    output_factor: float = 1.0


def draw_throughput(inputs: FigureInputs, path: str | Path) -> None:
    runs, drawn = inputs.measured_runs(), [curve.scenario for _, _, curve in _curves(inputs)]
    inputs = inputs.as_long_as(runs[runs["scenario"].isin(drawn)])
    data = throughput_data(inputs)
    figure, panels = new_figure(2, 2, height_in=5.6)
    for axes, (title, rows) in zip(panels, data.groupby("panel", sort=False), strict=True):
        for name, series, colour in coloured(rows):
            line = series[series["source"] == "simulated"]
            _draw_curve(axes, line, name, colour, line_width(rows, name, "adapters", "total_tok_s"))
            draw_points(axes, series, "adapters", "total_tok_s", colour)
        if title == _RATES:  # whose knees lie far apart
            axes.set_xscale("log", base=2)
        from_zero(axes, "Adapters (N)", "Throughput (tokens/s)")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_title(title, pad=17)
        corner = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0, "borderpad": 0}
        axes.legend(ncols=4, handlelength=1.2, columnspacing=1.2, handletextpad=0.5, **corner)
    keys = [
        Line2D([], [], color=GREY, label="serves"),
        Line2D([], [], color=GREY, label="starves", linestyle=_STARVED),
        Line2D([], [], color=GREY, label="best that serves", **_STAR),
    ]
    legend_above(figure, keys + point_keys(data))
    base = inputs.scenario()
    setting = (
        f"Unless varied: rates {base.rates_text} req/s, ranks {base.ranks_text}, "
        f"{inputs.slots} slots (or N, if fewer), {inputs.duration_s:,.0f} s a simulated run."
    )
    inputs.save(figure, data, path, setting)


def throughput_data(inputs: FigureInputs) -> pd.DataFrame:
    runs = inputs.measured_runs()
    lines: dict[Curve, list[dict[str, Any]]] = {}
    simulated, measured = [], []
    for panel, series, curve in _curves(inputs):
        if curve not in lines:
            lines[curve] = _simulated(inputs, curve)
        names = {"panel": panel, "series": series}
        simulated += [names | row for row in lines[curve]]
        same = runs["scenario"].isin([curve.scenario]) & (curve.output_factor == 1)
        same &= runs["slots"] == runs["adapters"].clip(upper=curve.slots)
        same &= runs["adapters"] <= lines[curve][-1]["adapters"]
        measured.append(runs[same].assign(**names, best=False))
    return tidy(simulated, measured)


def _curves(inputs: FigureInputs) -> Iterator[tuple[str, str, Curve]]:
    base = Curve(inputs.scenario(), inputs.slots)
    for rank in _at_most_four(inputs.all_ranks):
        ranks = tuple(lower for lower in inputs.all_ranks if lower <= rank)
        scenario = replace(base.scenario, ranks=ranks)
        yield "(a) Largest rank", str(rank), replace(base, scenario=scenario)
    for factor in (0.5, 1, 2):
        name = f"{_lengths(inputs, factor).output_tokens.mean():.0f} tokens"
        yield "(b) Mean output length", name, replace(base, output_factor=factor)
    for factor in (0.5, 1, 4, 16):
        scenario = inputs.scenario(factor)
        yield _RATES, f"×{factor:g}", replace(base, scenario=scenario)
    for slots in sorted({max(1, round(base.slots * factor)) for factor in (0.25, 0.5, 1, 2)}):
        yield "(d) Slots (G)", str(slots), replace(base, slots=slots)


def _at_most_four(values: Sequence[int]) -> list[int]:
    return sorted({values[round(spot)] for spot in np.linspace(0, len(values) - 1, 4)})


def _lengths(inputs: FigureInputs, output_factor: float) -> Lengths:
    lengths = inputs.profile.lengths
    room_tokens = inputs.profile.engine.max_model_len - lengths.prompt_tokens
    output_tokens = np.clip(np.rint(lengths.output_tokens * output_factor), 1, room_tokens)
    return Lengths(lengths.prompt_tokens, output_tokens, lengths.generated_share)


def _simulated(inputs: FigureInputs, curve: Curve) -> list[dict[str, Any]]:
    lengths, rows = _lengths(inputs, curve.output_factor), dict[int, dict[str, Any]]()

    def served_share(adapters: int) -> float:
        workload = curve.scenario.workload(adapters, lengths, inputs.duration_s, inputs.seed)
        server = ServerConfig(min(curve.slots, adapters), max_rank=max(curve.scenario.ranks))
        outcome = simulate(inputs.profile, workload, server)
        status, total_tok_s = "no_memory", np.nan
        if outcome.status != "no_memory":
            status = "ok" if outcome.served_share >= inputs.served_share else "starved"
            total_tok_s = outcome.total_tok_s
        cell = {"adapters": adapters, "slots": server.slots, "total_tok_s": total_tok_s}
        rows[adapters] = cell | {"status": status, "best": False, "client_limited": False}
        return outcome.served_share

    adapters, most = math.ceil(inputs.all_adapters[0] / 2), _REACH * inputs.all_adapters[-1]
    while served_share(adapters) >= _LAST_SERVED_SHARE and adapters < most:
        adapters = math.ceil(_STRIDE * adapters)
    if last := max((count for count in rows if rows[count]["status"] == "ok"), default=0):
        between = (last + 1, last + 1, min(adapters, math.ceil(_STRIDE * last)))
        highest_count(lambda count: served_share(count) >= inputs.served_share, *between, 0.03)
        serving = (row for row in rows.values() if row["status"] == "ok")
        max(serving, key=lambda row: row["total_tok_s"])["best"] = True
    return [rows[count] for count in sorted(rows)]


def _draw_curve(axes: Any, line: pd.DataFrame, name: str, colour: str, width: float) -> None:
    adapters, total_tok_s = line["adapters"], line["total_tok_s"]
    axes.plot(adapters, total_tok_s, color=colour, linestyle=_STARVED, linewidth=0.8 * width)
    served_tok_s = total_tok_s.where(line["status"] == "ok")
    axes.plot(adapters, served_tok_s, color=colour, label=name, linewidth=width)
    best = line["best"].astype(bool)
    edge = {"markeredgecolor": "white", "markeredgewidth": 0.5}
    axes.plot(adapters[best], total_tok_s[best], color=colour, **_STAR, **edge)
