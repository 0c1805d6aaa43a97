"""Numbers and names from the cells of a table, however they were typed."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.csvfile import parse_number
from loratwin.traces.tables import Table

_NOTHING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_MAX_NAME_LETTERS = 1000


def whole_numbers(table: Table, cells: pd.Series, low: int, high: int) -> NDArray[np.float64]:
    """NaN where the cell is empty."""

    def parse(text: str) -> float:
        number = parse_number(text, is_count=True)
        return number if low <= number <= high and number.is_integer() else math.inf

    return _parsed(table, cells, parse, f"a whole number from {low:,} to {high:,}")


def real_numbers(table: Table, cells: pd.Series, high: float) -> NDArray[np.float64]:
    def parse(text: str) -> float:
        number = parse_number(text, is_count=False)
        return number if 0 <= number <= high else math.inf

    return _parsed(table, cells, parse, f"a number from 0 to {high:,}, with a decimal point")


def is_blank(cells: pd.Series) -> NDArray[np.bool_]:
    return np.asarray(cells.isna() | (cells.astype(object) == ""))


def distinct_texts(table: Table, cells: pd.Series) -> tuple[NDArray, list[str]]:
    """Each cell's index among the distinct texts, in order of first use; -1 where it is empty."""
    codes, values = _distinct(cells)
    texts = [_text(value) for value in values]
    for code, text in enumerate(texts):
        if len(text) > _MAX_NAME_LETTERS or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
            raise table.refuse(
                cells.index[(codes == code).argmax()],
                f"{cells.name} {text[:40]!r} is too long or holds a control character. Rename it.",
            )
    kept = list(dict.fromkeys(filter(None, texts)))
    places = {text: place for place, text in enumerate(kept)}
    return np.array([*(places.get(text, -1) for text in texts), -1], np.int32)[codes], kept


def refuse_total_row(table: Table, names: pd.Series, numbers: NDArray) -> None:
    """A spreadsheet's total would pass for one more adapter."""
    is_named = len(names) > 1 and re.fullmatch(
        r"(grand )?(totals?|sum):?", str(names.iloc[-1]).lower()
    )
    if is_named and math.isclose(numbers[-1], np.nansum(numbers[:-1]), rel_tol=0.01):
        raise table.refuse(names.index[-1], "this row is the total of the others. Remove it.")


def _text(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value)


def _distinct(cells: pd.Series) -> tuple[NDArray, list]:
    try:
        codes, values = pd.factorize(cells)
    except TypeError:  # lists or objects in the cells
        codes, values = pd.factorize(cells.map(str, na_action="ignore"))
    return codes, list(values)


def _parsed(
    table: Table, cells: pd.Series, parse: Callable[[str], float], wanted: str
) -> NDArray[np.float64]:
    """Parses each distinct value once. `parse` refuses one by raising, or with infinity."""
    codes, values = _distinct(cells)
    numbers = np.full(len(values) + 1, np.nan)
    for code, value in enumerate(values):
        # A stored float is written so that its point cannot be taken for a thousands mark.
        text = f"{value:.17e}" if isinstance(value, float) else str(value).strip()
        try:
            numbers[code] = np.nan if text.lower() in _NOTHING else parse(text)
        except (ValueError, OverflowError):
            numbers[code] = math.inf
        if math.isinf(numbers[code]):
            row = cells.index[(codes == code).argmax()]
            raise table.refuse(row, f"{cells.name} is {str(value)[:40]!r}. Give {wanted}.")
    return numbers[codes]
