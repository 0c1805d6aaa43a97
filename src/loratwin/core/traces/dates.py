"""Dates as seconds since 1970, in the forms that servers, databases and spreadsheets write.

A text is cut into its time of day and the rest, which is its day and time zone. Even a long log has
few distinct days, so all of them can be looked at before any is read.
"""

import re
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.tables.table import Column, Table
from loratwin.core.units import DAY_S

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])([0-2]\d|3[01])"
COMPACT_DATE = rf"20[0-4]\d{_MONTH_AND_DAY}([T_ -]?([01]\d|2[0-3])([0-5]\d([0-5]\d([.,]?\d+)?)?)?)?"
_CLOCK = (
    r"(?is)^(?P<day>|.*?\D)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?[\s\x{a0}\x{202f}]*(?P<half>[ap]\.?m\b\.?)?"
    r"(?P<zone>(?:[ a-z+-].*)?)$"
)
# Other spellings, rewritten to what `_CLOCK` finds.
_REWRITES = (
    (r"^(\d{4})(\d\d)(\d\d)[T_ -]?(\d\d)(\d\d)(\d\d)[.,]?(\d+)", r"\1-\2-\3 \4:\5:\6.\7"),
    (r"^(\d{4})(\d\d)(\d\d)[T_ -]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4})(\d\d)(\d\d)[T_ -]?(\d\d)(\d\d)", r"\1-\2-\3 \4:\5"),
    (r"^(\d{4})(\d\d)(\d\d)[T_ -]?(\d\d)$", r"\1-\2-\3 \4:00"),
    (r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3"),
    (r"^((?:[\d./-]{8,11}|\d\d-\pL{3}-\d+)[ T_])(\d\d?)[.-](\d\d)[.-](\d\d)", r"\1\2:\3:\4"),
    (r"^\[(.*)\]$", r"\1"),
    (r"^([^:]*)$", r"\1 00:00"),
)
_YEAR_FIRST = re.compile(r"(?:[^\W\d]+,? )?(\d{4})\D{1,2}(\d\d?)\D{1,2}(\d\d?)\D{0,2}")
_YEAR_LAST = re.compile(r"(?:[^\W\d]+,? )?(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)\D{0,2}")
_ZONE_HOURS = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {"EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6}
_ZONE_HOURS |= {"PST": -8, "PDT": -7}
_OFFSET = re.compile(r"([+-])(\d\d?):?(\d\d)?\b")
# Stand in for a day or a year that the log does not give. A leap year has every day.
_NO_DAY, _NO_YEAR = datetime(1900, 1, 1, tzinfo=UTC), 1904
_WANTED = ". Give a date such as 2026-05-12 13:05:59.2, or give --time-format"


class Dates(NamedTuple):
    seconds: NDArray[np.float64]
    has_year: bool
    note: str


def read_dates(column: Column, time_format: str | None) -> Dates:
    note = "Dates without a time zone are taken as UTC."
    if time_format:
        seconds = column.map(lambda texts, _: _with_format(texts, time_format), np.float64)
        column.require(~np.isnan(seconds), f", which does not fit --time-format {time_format!r}.")
    else:
        seconds, order_note = _with_any_format(column)
        note += order_note
    has_year = seconds.min() >= 0
    longest_s = DAY_S / 2 if seconds.max() < _NO_DAY.timestamp() + 2 * DAY_S else 182 * DAY_S
    if not has_year and np.ptp(seconds) > longest_s:
        raise column.refuse_cell(
            int(seconds.argmin()),
            ", and the times span too long to be put in order without the day and year. Add them.",
        )
    return Dates(seconds, has_year, note)


def _with_format(texts: pa.Array, time_format: str) -> NDArray[np.float64]:
    try:
        dates = pd.to_datetime(texts.to_pandas(), format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(
            f"--time-format is {time_format!r} ({error}). Give one such as '%d/%m/%Y %H:%M:%S'."
        ) from error
    return np.asarray((dates - pd.Timestamp(0, tz=UTC)).dt.total_seconds(), np.float64)


def _with_any_format(column: Column) -> tuple[NDArray[np.float64], str]:
    days: dict[str, int] = {}

    def split(texts: pa.Array, _: Table) -> NDArray:
        parts = np.zeros(len(texts), [("seconds", "f8"), ("day", "i4")])
        parts["seconds"], day_texts = _iso_seconds(texts) or _clock_seconds(texts)
        numbers = [days.setdefault(day, len(days)) for day in day_texts.dictionary.to_pylist()]
        parts["day"] = np.array(numbers)[day_texts.indices.to_numpy()]
        return parts

    parts = column.map(split, [("seconds", "f8"), ("day", "i4")])
    year_last = {code: m for code, day in enumerate(days) if (m := _YEAR_LAST.fullmatch(day))}
    is_day_first = _is_day_first(list(year_last.values()))
    if is_day_first is None and len({match.groups() for match in year_last.values()}) > 1:
        raise column.refuse_cell(
            int(np.isin(parts["day"], list(year_last)).argmax()),
            ", whose day and month could be either way round. Give --time-format, such as "
            "'%d/%m/%Y %H:%M:%S'.",
        )
    starts_s = np.array([_day_start_s(day, bool(is_day_first)) for day in days])
    seconds = parts["seconds"] + starts_s[parts["day"]]
    if np.isnan(seconds).any():
        hint = "; a spreadsheet that saves times as mm:ss.0 drops the rest"
        is_cut = column.matches(r"\d\d:\d\d[.,]\d").any()
        column.require(~np.isnan(seconds), f"{_WANTED}{hint * bool(is_cut)}.")
    order = f" The {'day' if is_day_first else 'month'} comes first; see --time-format."
    return seconds, order * bool(year_last)


def _iso_seconds(texts: pa.Array) -> tuple[NDArray, pa.DictionaryArray] | None:
    """The quick way for the usual form. It gives the same result as the other."""
    for kind in (pa.timestamp("ns", "UTC"), pa.timestamp("ns")):
        try:
            texts[:1].cast(kind)
            whole, nanoseconds = np.divmod(texts.cast(kind).cast(pa.int64()).to_numpy(), 10**9)
        except pa.ArrowInvalid:
            continue
        return whole + nanoseconds / 1e9, pa.repeat("1970-01-01", len(texts)).dictionary_encode()
    return None


def _clock_seconds(texts: pa.Array) -> tuple[NDArray, pa.DictionaryArray]:
    """Seconds from midnight in UTC, or NaN, and the text of each day."""
    for pattern, replacement in _REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    day, hour, minute, second, half, zone = (
        field.fill_null("") for field in pc.extract_regex(texts, _CLOCK).flatten()
    )

    def number(digits: pa.Array) -> NDArray[np.float64]:
        padded = pc.replace_substring(pc.utf8_lpad(digits, 1, "0"), ",", ".")
        return padded.cast(pa.float64()).to_numpy()

    hours, has_day = number(hour), np.asarray(pc.not_equal(day, ""))
    is_pm = np.asarray(pc.starts_with(half, "p", ignore_case=True))
    hours = np.where(np.asarray(pc.equal(half, "")), hours, hours % 12 + 12 * is_pm)
    seconds = hours * 3600 + number(minute) * 60 + number(second)
    # 05:59 alone may be hours and minutes, or minutes and seconds.
    seconds[~has_day & np.asarray(pc.equal(second, ""))] = np.nan
    zones = zone.dictionary_encode()
    tails = [_zone_and_rest(tail) for tail in zones.dictionary.to_pylist()]
    seconds -= np.array([offset_s for offset_s, _ in tails])[zones.indices.to_numpy()]
    rests = pa.array([rest for _, rest in tails]).take(zones.indices)
    days = pc.utf8_trim(pc.binary_join_element_wise(day, rests, ""), " :,_@")
    return seconds, days.dictionary_encode()


@cache
def _zone_and_rest(tail: str) -> tuple[float, str]:
    """The zone's offset in seconds, and what else follows the time of day, such as the year."""
    tail = re.sub(r"\(.*\)|\[.*\]", "", tail)
    words = re.findall(r"[A-Za-z]+", tail)
    rest = "".join(f" {year}" for year in re.findall(r"(?<![\d+-])\d{4}\b", tail))
    if offset := _OFFSET.search(tail):
        minutes = int(offset[2]) * 60 + int(offset[3] or 0)
        return minutes * (60 if offset[1] == "+" else -60), rest
    if len(words) > 1 or re.sub(r"[A-Za-z\s]|\d{4}", "", tail):
        return np.nan, ""
    return 3600 * _ZONE_HOURS.get(words[0].upper(), np.nan) if words else 0, rest


def _is_day_first(dates: list[re.Match]) -> bool | None:
    """None if no day over 12 settles it, or if the year may come first, as in 26/05/12."""
    firsts, seconds, years = ({int(date[part]) for date in dates} for part in (1, 3, 4))
    if len(firsts) == 1 and len(years) > 1 and max(years) < 100:
        return None
    first_is_day = max(firsts, default=0) > 12
    if first_is_day != (max(seconds, default=0) > 12):
        return first_is_day
    return True if dates and not first_is_day and all(date[2] == "." for date in dates) else None


def _day_start_s(text: str, is_day_first: bool) -> float:
    try:
        if date := _YEAR_FIRST.fullmatch(text):
            year, month, day = map(int, date.groups())
        elif date := _YEAR_LAST.fullmatch(text):
            month, day, year = (int(date[part]) for part in (1, 3, 4))
            month, day = (day, month) if is_day_first or month > 12 else (month, day)
            year += 2000 if year < 100 else 0
        elif not text:
            return _NO_DAY.timestamp()
        else:
            year, month, day = _with_month_name(text)
        return datetime(year, month, day, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError, ArithmeticError):
        return np.nan


def _with_month_name(text: str) -> tuple[int, int, int]:
    # dateutil fills in what is missing, so two different fillings show whether anything is.
    one, other = (
        parser.parse(text, default=datetime(_NO_YEAR, month, month), ignoretz=True)
        for month in (1, 3)
    )
    if one != other or not re.search(r"[A-Za-z]{3}", text):
        raise ValueError(text)
    return one.year, one.month, one.day
