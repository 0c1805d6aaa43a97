"""One look for every figure: measured values are points, and simulated ones are lines."""

import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from cycler import cycler
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from loratwin.core.storage.files import atomic_path, write_text

# Okabe and Ito's colour-blind-safe colours, without the yellow that vanishes on white.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#5A5A5A"
POINTS: dict[str, Any] = {
    "linestyle": "none",
    "marker": "o",
    "markersize": 4,
    "markeredgecolor": "white",
    "markeredgewidth": 0.5,
    "zorder": 3,
}
LINE_WIDTH = 1.4
PAGE_WIDTH_IN = 7.2

_NOTE_PT, _NOTE_LINE_IN, _NOTE_LETTERS_PER_IN = 6.5, 0.115, 19.5
_STYLE: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "font.family": "DejaVu Sans",  # ships with matplotlib, so every machine draws alike
    "font.size": 8,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "lines.linewidth": LINE_WIDTH,
    "pdf.fonttype": 42,
}
# Without these, each file carries the time and the library's version.
_NO_METADATA = {
    ".pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    ".png": {"Software": None},
}


def new_figure(
    rows: int = 1,
    columns: int = 1,
    height_in: float = 3.0,
    width_in: float = PAGE_WIDTH_IN,
    **subplot_options: Any,
) -> tuple[Figure, list[Any]]:
    """A figure, and its axes as a flat list in reading order."""
    mpl.rcParams.update(_STYLE)
    figure = Figure(figsize=(width_in, height_in), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **subplot_options).flat)


def save_figure(figure: Figure, data: pd.DataFrame, path: str | Path, provenance: str) -> None:
    """Write `path` as .pdf and .png with `provenance` at the foot, and `data` as .csv."""
    _add_note(figure, provenance)
    figure.draw_without_rendering()  # lays it out, once for both formats
    figure.set_layout_engine(None)
    for suffix, metadata in _NO_METADATA.items():
        with atomic_path(Path(path).with_suffix(suffix)) as scratch:
            figure.savefig(scratch, dpi=200, metadata=metadata)
    text = data.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    write_text(Path(path).with_suffix(".csv"), text)


def _add_note(figure: Figure, note: str) -> None:
    """Grow the figure by a strip at its foot, so that the note covers nothing."""
    width_in, height_in = figure.get_size_inches()
    lines = textwrap.wrap(note, int(width_in * _NOTE_LETTERS_PER_IN))
    strip_in = _NOTE_LINE_IN * len(lines) + 0.08
    height_in += strip_in
    figure.set_size_inches(width_in, height_in)
    share = strip_in / height_in
    figure.set_layout_engine(ConstrainedLayoutEngine(rect=(0, share, 1, 1 - share)))
    corner = (0.06 / width_in, 0.05 / height_in)
    figure.text(*corner, "\n".join(lines), size=_NOTE_PT, color=GREY, va="bottom", parse_math=False)
