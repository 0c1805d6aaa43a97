"""One table as CSV, Markdown and LaTeX."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from loratwin.core.storage.files import write_text

_LATEX = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": "$<$",
        ">": "$>$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "×": r"$\times$",
        "·": r"$\cdot$",
        "µ": r"$\mu$",
        "–": "--",
    }
)


def save_table(
    table: pd.DataFrame, path: str | Path, caption: str, headings: Mapping[str, str] | None = None
) -> None:
    """Write `path` as .csv, .md and .tex. `caption` must say what is measured or simulated.

    The CSV has every column under its own name. With `headings`, the two forms for readers have
    only those columns, under those headings, each followed by its interval `<column>_ci` if any.
    """
    path = Path(path)
    text = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    write_text(path.with_suffix(".csv"), text)
    shown = _shown(table, headings) if headings else table
    write_text(path.with_suffix(".md"), to_markdown(shown, caption))
    write_text(path.with_suffix(".tex"), to_latex(shown, caption))


def half_width(values: Any) -> Any:
    """Of the 95% interval of a mean, for a column or for groups."""
    # Equal values leave a rounding error, which a table would print.
    return (values.sem() * stdtrit(values.count() - 1, 0.975)).round(10)


def _shown(table: pd.DataFrame, headings: Mapping[str, str]) -> pd.DataFrame:
    pairs = [
        pair
        for column, heading in headings.items()
        for pair in ((column, heading), (f"{column}_ci", "±"))
        if pair[0] in table
    ]
    return table[[column for column, _ in pairs]].set_axis([name for _, name in pairs], axis=1)


def to_markdown(table: pd.DataFrame, caption: str) -> str:
    rows = [[cell.replace("|", r"\|") for cell in row] for row in _rows(table)]
    rows.insert(1, ["---:" if numeric else "---" for numeric in _numeric_columns(table)])
    return "\n".join([caption, "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def to_latex(table: pd.DataFrame, caption: str) -> str:
    head, *body = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in _rows(table)
    )
    alignment = "".join("r" if numeric else "l" for numeric in _numeric_columns(table))
    lines = [
        r"% Needs \usepackage{booktabs,adjustbox}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption.translate(_LATEX)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def _numeric_columns(table: pd.DataFrame) -> list[bool]:
    return [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]


def _rows(table: pd.DataFrame) -> list[list[str]]:
    body = ([_cell(value) for value in row] for row in table.itertuples(index=False))
    return [list(map(str, table.columns)), *body]


def _cell(value: object) -> str:
    """Three significant digits, but every digit before the point."""
    if pd.isna(value):
        return "–"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return str(value)
    number = float(value)
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
