"""The three panels of fig7, against whatever its runs vary."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from loratwin.core.theme import new_figure
from loratwin.paper.report.curves import draw_series, from_zero

PANELS = {
    "total_tok_s": ("(a) Throughput", "Throughput (tokens/s)"),
    "mean_tpot_ms": ("(b) Token latency", "Mean time per output token (ms)"),
    "mean_ttft_ms": ("(c) First token", "Mean time to first token (ms)"),
}


def latency_figure(data: pd.DataFrame, x: str, x_label: str) -> tuple[Figure, Any]:
    figure, panels = new_figure(1, 3, height_in=3.2)
    for axes, (column, (title, label)) in zip(panels, PANELS.items(), strict=True):
        draw_series(axes, data, x, column)
        axes.set(title=title, xlabel=x_label, ylabel=label)
        if column == "mean_ttft_ms":  # starving multiplies it by thousands
            axes.set(yscale="log", xlim=(0, None))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            from_zero(axes, x_label, label)
    return figure, panels
