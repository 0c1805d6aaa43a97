"""One number as people write it, with a decimal point or comma, and thousands marks."""

import re
from contextlib import suppress

from loratwin.core.errors import InputError

# 1,024 and 1.024 are either a thousand and more, or little over one.
TWO_WAYS = r"[1-9]\d{0,2}[.,]\d{3}"
_GROUPED = re.compile(
    r"([+-]?[1-9]\d{0,2}([,. '’\xa0\u202f])\d{3}(?:\2\d{3})*|[1-9]\d?(,)(?:\d\d,)+\d{3})"
    r"(?:(?!\2|\3)[.,](\d+))?"
)
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def parse_number(text: str) -> float:
    """Reads a mark that could be either as a thousands mark. Raises ValueError for no number."""
    if grouped := _GROUPED.fullmatch(text):
        return float(f"{re.sub(r'[^-0-9]', '', grouped[1])}.{grouped[4] or 0}")
    if not _PLAIN.fullmatch(text):
        raise ValueError(text)
    return float(text.replace(",", "."))


def whole_number(name: str, text: str) -> int:
    """Spreadsheets write 16 as 16.0, as 16,00 or as 1.6E+01."""
    with suppress(ValueError):
        if text.lstrip("+-").isdecimal():
            return int(text)
        if (number := parse_number(text)).is_integer():
            return int(number)
    raise InputError(f"{name} is {text!r}: give a whole number.")
