"""Bars and lines whose whiskers and bands span the seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from loratwin.core.theme import GREY, PALETTE, new_figure


def bar_panels(
    runs: pd.DataFrame, labels: Mapping[str, str], y: str, hue: str | None, height_in: float
) -> Figure:
    """A panel for each column that `labels` names, with a bar for each value of `y`."""
    figure, axes = new_figure(1, len(labels), height_in, sharey=True)
    for axis, (column, label) in zip(axes, labels.items(), strict=True):
        draw_bars(axis, runs, column, y, hue)
        axis.set(xlabel=label, ylabel="")
    if hue:
        share_legend(figure, axes, columns=3)
    return figure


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
