"""Arrival times: seconds or milliseconds from any origin, or dates in any time zone."""

import re
import warnings
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.errors import InputError
from loratwin.traces.tables import Table

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# 2001 to 2128. No two units overlap here, so the size of an epoch time gives its unit.
_EPOCH_RANGE_S = (1e9, 5e9)
_SPREADSHEET_DAYS = (40_000, 60_000)
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
_LOOSE_DATES_UP_TO = 200_000


class Times(NamedTuple):
    seconds: NDArray[np.float64]  # from the earliest
    started_at: datetime | None
    note: str


def read_times(table: Table, cells: pd.Series, unit: str | None) -> Times:
    if unit is not None and unit not in SECONDS_PER_UNIT:
        raise InputError(f"--time-unit is {unit!r}. Give one of: {', '.join(SECONDS_PER_UNIT)}.")
    if pd.api.types.is_datetime64_any_dtype(cells):
        return _from_dates(pd.to_datetime(cells, utc=True))
    first = str(cells.iloc[0]).strip()
    if _NUMBER.fullmatch(first) and not re.fullmatch(r"\d+\.\d+\.\d{4}", first):
        return _from_numbers(table, _numbers(table, cells), unit)
    return _from_dates(_dates(table, cells.astype(str)))


def _numbers(table: Table, cells: pd.Series) -> NDArray[np.float64]:
    try:
        numbers = cells.astype("float64").to_numpy()
    except (ValueError, TypeError, OverflowError):
        text = cells.astype(str)
        has_grouping = text.str.contains(r",.*[.,]").any()
        if not has_grouping and text.str.fullmatch(r"\d{1,3}(,\d{3})?").all():
            row = text.str.contains(",").idxmax()
            raise table.refuse(
                row, f"{cells.name} is {text[row]!r}, which reads two ways. Use a decimal point."
            ) from None
        plain = text.str.replace(",", "" if has_grouping else ".")
        numbers = pd.to_numeric(plain, errors="coerce").to_numpy(float)
    _refuse_unread(table, cells, ~np.isfinite(numbers), "a number, like the first row's")
    return numbers


def _from_numbers(table: Table, numbers: NDArray, unit: str | None) -> Times:
    first, last, (low_s, high_s) = numbers.min(), numbers.max(), _EPOCH_RANGE_S
    if unit is None and _SPREADSHEET_DAYS[0] < first < last < min(first + 2, _SPREADSHEET_DAYS[1]):
        raise InputError(
            f"{table.path}: times such as {first:g} look like a spreadsheet's day numbers. "
            "Format them as dates, or give --time-unit if they are not."
        )
    typical = np.median(numbers)
    epoch_units = [u for u, size_s in SECONDS_PER_UNIT.items() if low_s < typical * size_s < high_s]
    chosen = epoch_units[0] if epoch_units and unit in (None, epoch_units[0]) else unit or "s"
    seconds = (numbers - first) * SECONDS_PER_UNIT[chosen]
    if chosen in epoch_units and first * SECONDS_PER_UNIT[chosen] > low_s:
        started_at = datetime.fromtimestamp(first * SECONDS_PER_UNIT[chosen], UTC)
        return Times(seconds, started_at, f"Times are epoch {_UNIT_NAMES[chosen]}.")
    return Times(seconds, None, f"Times are read as {_UNIT_NAMES[chosen]}; see --time-unit.")


def _dates(table: Table, text: pd.Series) -> pd.Series:
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(dates.iloc[0]) and len(text) <= _LOOSE_DATES_UP_TO:
        dates = _loose_dates(table, text)
    wanted = "a date such as 2026-05-12 13:05:59.2"
    if re.fullmatch(r"\d\d:\d\d[.,]\d", text.iloc[0]):
        wanted += "; a spreadsheet that saves times as mm:ss.0 drops the rest"
    _refuse_unread(table, text, dates.isna().to_numpy(), wanted)
    return dates


def _loose_dates(table: Table, text: pd.Series) -> pd.Series:
    """Day first or month first. If the two give different gaps, a day over 12 must settle it."""

    def parse(is_day_first: bool) -> pd.Series:
        with warnings.catch_warnings(action="ignore"):
            options = {"format": "mixed", "utc": True, "errors": "coerce"}
            return pd.to_datetime(text, dayfirst=is_day_first, **options)

    parts = text.str.extract(r"^(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b").astype(float)
    is_day_first = bool((parts[0] > 12).any() or re.match(r"\d+\.\d+\.", text.iloc[0]))
    if not is_day_first and not (parts[1] > 12).any() and len(parts.dropna().drop_duplicates()) > 1:
        raise table.refuse(
            text.index[0],
            f"{text.name} is {text.iloc[0]!r}, whose day and month could be either way round. "
            "Write dates as 2026-05-12 13:05:59.",
        )
    # A bare time of day, or a stray word, would otherwise be read as some time today.
    return parse(is_day_first).where(text.str.contains(r"\d\D+\d+\D+\d+\D+\d|\d{4}"))


def _from_dates(dates: pd.Series) -> Times:
    first = dates.min()
    seconds = (dates - first).dt.total_seconds().to_numpy()
    started_at = first.to_pydatetime(warn=False) if 1900 < first.year < 3000 else None
    note = "Dates without a time zone are taken as UTC."
    # A spreadsheet drops the seconds, and a minute's requests would then arrive in one burst.
    if seconds.any() and not (seconds % 60).any() and dates.duplicated().any():
        seconds = seconds + 60 * np.random.Generator(np.random.SFC64(0)).random(len(seconds))
        seconds -= seconds.min()
        note += " All are whole minutes, so requests are spread at random within theirs."
    return Times(seconds, started_at, note)


def _refuse_unread(table: Table, cells: pd.Series, is_unread: NDArray, wanted: str) -> None:
    if is_unread.any():
        row = cells.index[is_unread.argmax()]
        raise table.refuse(row, f"{cells.name} is {str(cells[row])[:40]!r}. Give {wanted}.")
