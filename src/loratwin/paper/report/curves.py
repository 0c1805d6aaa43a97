"""Drawing a tidy table, whose `source` column says which rows are simulated or measured."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from loratwin.core.theme import GREY, LINE_WIDTH, PALETTE, POINTS, new_figure

_HOLLOW: dict[str, Any] = {**POINTS, "markerfacecolor": "white", "markeredgewidth": 0.9}


def tidy(simulated: list[dict[str, Any]], measured: list[pd.DataFrame]) -> pd.DataFrame:
    """One table, with the columns of the simulated rows."""
    lines = pd.DataFrame(simulated)
    columns = ["source", *lines.columns]
    points = [table.assign(source="measured") for table in measured if len(table)]
    return pd.concat([lines.assign(source="simulated"), *points], ignore_index=True)[columns]


def coloured(data: pd.DataFrame) -> list[tuple[str, pd.DataFrame, str]]:
    """Each series' name, rows and colour, in order of first appearance."""
    groups = enumerate(data.groupby("series", sort=False))
    return [(str(name), rows, PALETTE[turn % len(PALETTE)]) for turn, (name, rows) in groups]


def panel_figure(
    data: pd.DataFrame,
    x: str,
    x_label: str,
    panels: Mapping[str, tuple[str, str]],
    height_in: float,
) -> Figure:
    """Every series against `x`, in a panel for each column, which has a title and a label."""
    figure, grid = new_figure(1, len(panels), height_in)
    for axes, (column, (title, label)) in zip(grid, panels.items(), strict=True):
        draw_series(axes, data, x, column)
        axes.set(title=title, xlabel=x_label, ylabel=label)
        if column == "mean_ttft_ms":  # starving multiplies it by thousands
            axes.set(yscale="log", xlim=(0, None))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            from_zero(axes, x_label, label)
    return figure


def draw_series(axes: Any, data: pd.DataFrame, x: str, y: str) -> None:
    for name, rows, colour in coloured(data):
        line = rows[rows["source"] == "simulated"]
        axes.plot(
            line[x], line[y], color=colour, label=name, linewidth=line_width(data, name, x, y)
        )
        draw_points(axes, rows, x, y, colour)


def line_width(data: pd.DataFrame, name: str, x: str, y: str) -> float:
    """Wide if the next series runs along this one, which it would otherwise hide."""
    lines = dict(list(data[data["source"] == "simulated"].groupby("series", sort=False)))
    following = list(lines)[list(lines).index(name) + 1 :]
    if not following:
        return LINE_WIDTH
    own, above = lines[name], lines[following[0]]
    is_hidden = np.allclose(np.interp(above[x], own[x], own[y]), above[y], rtol=0.01)
    return LINE_WIDTH * (2.2 if is_hidden else 1)


def draw_points(axes: Any, rows: pd.DataFrame, x: str, y: str, colour: str) -> None:
    points = rows[rows["source"] == "measured"]
    limited = _client_limited(points)
    axes.plot(points[x][~limited], points[y][~limited], color=colour, **POINTS)
    axes.plot(points[x][limited], points[y][limited], **{**_HOLLOW, "markeredgecolor": colour})


def from_zero(axes: Any, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    if axes.get_xscale() == "linear":
        axes.set_xlim(left=0)
    # A level line would otherwise run along the top edge.
    axes.set_ylim(0, max(axes.get_ylim()[1], 1.05 * axes.dataLim.y1))
    if axes.get_ylim()[1] >= 1000:
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def series_keys(axes: Any) -> list[Line2D]:
    return axes.get_legend_handles_labels()[0]


def point_keys(data: pd.DataFrame) -> list[Line2D]:
    """Legend entries for the kinds of measured point that `data` has."""
    limited = _client_limited(data[data["source"] == "measured"])
    keys = []
    if not limited.all():
        keys.append(Line2D([], [], color=GREY, label="measured", **POINTS))
    if limited.any():
        style = {**_HOLLOW, "markeredgecolor": GREY}
        keys.append(Line2D([], [], label="measured, limited by the client", **style))
    return keys


def legend_above(figure: Figure, keys: list[Any], columns: int | None = None) -> None:
    place: dict[str, Any] = {"loc": "outside upper center", "ncols": columns or len(keys)}
    figure.legend(handles=keys, columnspacing=1.2, handletextpad=0.5, **place)


def _client_limited(points: pd.DataFrame) -> pd.Series:
    return points.get("client_limited", pd.Series(False, points.index)).astype(bool)
