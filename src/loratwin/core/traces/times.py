"""Times as seconds from the earliest: numbers in any unit and from any origin, or dates."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from loratwin.core.errors import InputError
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.table import Column
from loratwin.core.traces.columns import Rows, layout_of
from loratwin.core.traces.dates import COMPACT_DATE, read_dates
from loratwin.core.units import format_duration

MAX_SPAN_S = 366 * 86_400
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# 2001 to 2128. No two units overlap here, so the size of an epoch time gives its unit.
_EPOCH_RANGE_S = (1e9, 5e9)
_SPREADSHEET_DAYS = (40_000, 60_000)
_NUMBER = r"[+-]?[\d.,]+(e[+-]?\d+)?|\d{1,3}([ '’\x{a0}\x{202f}]\d{3})+([.,]\d+)?"
_DOTTED_DATE = r"\d\d?\.\d\d?\.\d{2,4}\.?|\d{4}\.\d\d?\.\d\d?\.?"
# As in `time_ms`, and in `timeMs`, whose key is in lower case.
_UNIT_IN_NAME = re.compile(r"(?<=_)[mun]?s$|(?:(?<=time)|(?<=stamp)|(?<=arrival))[mun]s$|^[mun]?s$")
_ROUNDED_TO_S = (86_400, 3600, 1800, 900, 600, 300, 60, 30, 15, 10, 5)


class TimeOptions(NamedTuple):
    unit: str | None = None
    format: str | None = None
    is_exact: bool = False


class Times(NamedTuple):
    seconds: NDArray[np.float64]  # from the earliest
    started_at: datetime | None
    note: str


def time_column(rows: Rows) -> Column:
    """The times, joined to the dates where a log has a column for each."""
    if "time" not in rows:
        return rows["date"]
    times = rows["time"]
    if "date" in rows and (times.matches(r"\d\d?:\d\d.{0,20}") | times.is_empty()).all():
        # A workbook's dates are times at midnight.
        return times.after(rows["date"].without(r"[ T]00:00:00(\.0+)?$"))
    return times


def read_times(rows: Rows, column: Column, numbers: NumberReader, options: TimeOptions) -> Times:
    if options.format or _holds_dates(column, options):
        seconds, has_year, note = read_dates(column, options.format)
        first_s = seconds.min()
        # Seconds since 1970 keep microseconds and no more.
        times = Times(np.round(seconds - first_s, 6), _clock(first_s) if has_year else None, note)
    else:
        values = numbers.any(column)
        column.require(np.isfinite(values), ". Give a number, like the other rows'.")
        times = _from_numbers(rows, column, values, options.unit)
    if not 1e-3 <= (last_s := times.seconds.max()) <= MAX_SPAN_S:
        (table, first), (other, last) = (
            column.place(int(row)) for row in (times.seconds.argmin(), times.seconds.argmax())
        )
        end = last if other is table else f"{other.name}, {other.row_noun} {last}"
        raise InputError(
            f"{table.name} spans {last_s:,.6g} s, from {table.row_noun} {first} to {end}. "
            "A log must span some time, and under a year: check those times, and --time-unit."
        )
    return times


def in_order(time_s: NDArray, adapter: NDArray, ranks: NDArray, *columns: NDArray) -> NDArray:
    """The rows by time. Ties go by what the rows hold, so that neither names nor order matter."""
    order = np.argsort(time_s, kind="stable")
    is_new = np.diff(time_s[order], prepend=-np.inf, append=np.inf) > 0
    if not len(tied := np.flatnonzero(~(is_new[:-1] & is_new[1:]))):
        return order
    contents = _hashed(time_s, *columns)
    of_adapter = _hashed(np.bincount(adapter + 1, contents >> 40, len(ranks) + 1), [0, *ranks])
    rows = order[tied]
    keys = is_new.cumsum()[tied] << 32 | (contents[rows] ^ of_adapter[adapter[rows] + 1]) >> 32
    order[tied] = rows[np.lexsort((adapter[rows], keys))]
    return order


def _hashed(*columns: ArrayLike) -> NDArray[np.int64]:
    """A number of 63 bits for each row."""
    mixed = np.uint64(0)
    for column in columns:
        mixed = pd.util.hash_array(np.asarray(column, float).view(np.uint64) ^ mixed)
    return np.asarray(mixed >> 1).view(np.int64)


def spread_rounded(times: Times, order: NDArray) -> Times:
    """Where a log drops the seconds, a minute's requests would otherwise arrive in one burst."""
    seconds = times.seconds
    if (seconds % 1).any():
        return times
    distinct = np.unique(seconds)
    step_s = _rounded_to_s(distinct, times.started_at) if len(distinct) < len(seconds) else None
    if step_s is None:
        is_crowded = len(seconds) > 5 * len(distinct) and (np.diff(distinct) == 1).any()
        note = " All are whole seconds, so each second's requests arrive at once."
        return times._replace(note=times.note + note * bool(is_crowded))
    seconds = seconds.copy()
    seconds[order] += step_s * np.random.Generator(np.random.SFC64(0)).random(len(seconds))
    steps = "minutes" if step_s == 60 else f"steps of {format_duration(step_s)}"
    note = f" All are whole {steps}, so requests are spread at random within theirs"
    return Times(
        seconds - seconds.min(), times.started_at, f"{times.note}{note}; see --exact-times."
    )


def _rounded_to_s(distinct: NDArray, started_at: datetime | None) -> int | None:
    common_s, least_s = np.gcd.reduce(distinct.astype(np.int64)), np.diff(distinct).min()
    for step_s in (step_s for step_s in _ROUNDED_TO_S if common_s % step_s == 0):
        if step_s >= 60:
            is_likely = len(distinct) > 2 and step_s in (60, least_s)
            if is_likely or (step_s == 60 and started_at):
                return step_s
        elif started_at and started_at.timestamp() % step_s == 0 and len(distinct) > 4:
            return step_s
    return None


def _holds_dates(column: Column, options: TimeOptions) -> bool:
    if options.unit is None and column.all_match(COMPACT_DATE):
        return True
    column = column.thinned()
    is_number = column.matches(_NUMBER)
    return bool(is_number.mean() < 0.5 or column.matches(_DOTTED_DATE).mean() > 0.5)


def _from_numbers(rows: Rows, column: Column, values: NDArray, unit: str | None) -> Times:
    first, last, (low_s, high_s) = values.min(), values.max(), _EPOCH_RANGE_S
    typical = np.median(values)
    epoch_units = [u for u, size_s in SECONDS_PER_UNIT.items() if low_s < typical * size_s < high_s]
    if epoch_units and column.all_match(r"\d([.,]\d{1,5})?e\+\d+"):
        raise column.refuse_cell(
            0, ", as a spreadsheet shortens it. Export it with all its digits."
        )
    if unit is None and not epoch_units:
        unit = _implied_unit(rows, values)
        is_days = _SPREADSHEET_DAYS[0] < first < last < _SPREADSHEET_DAYS[1]
        # No client sends many requests within a few seconds, half a day after its clock began.
        if unit is None and is_days and (last - first < 2 or len(values) > 500 * (last - first)):
            raise InputError(
                f"{rows.name}: times such as {first:g} look like a spreadsheet's day numbers. "
                "Format them as dates, or give --time-unit if they are not."
            )
        if unit is None and typical > 1e11:
            raise column.refuse_cell(
                0, ", which is no epoch time. Give --time-unit or --time-format."
            )
    chosen = unit or next(iter(epoch_units), "s")
    # To the microsecond, which times since 1970 keep, so that the origin does not matter.
    seconds = np.round((values - first) * SECONDS_PER_UNIT[chosen], 6)
    if chosen in epoch_units and (first_s := first * SECONDS_PER_UNIT[chosen]) > low_s:
        return Times(seconds, _clock(first_s), f"Times are epoch {_UNIT_NAMES[chosen]}.")
    return Times(seconds, None, f"Times are read as {_UNIT_NAMES[chosen]}; see --time-unit.")


def _implied_unit(rows: Rows, values: NDArray) -> str | None:
    """From the column's name, or from the layout."""
    units = set()
    for table, keys in rows.keys.items():
        suffix = _UNIT_IN_NAME.search(keys.get("time", [""])[0])
        by_layout = None if (values % 1).any() else layout_of(table).time_unit
        units.add(suffix[0] if suffix else by_layout)
    if len({unit or "s" for unit in units}) > 1:
        raise InputError(f"{rows.name}: the files' times have different units. Plan them apart.")
    return next(filter(None, units), None)


def _clock(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds < 32e9 else None
