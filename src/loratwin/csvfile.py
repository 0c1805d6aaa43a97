"""CSV as people and spreadsheets save it, and as spreadsheets can safely open it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loratwin.errors import InputError
from loratwin.files import read_bytes

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’\xa0\u202f])\d{3}(\1\d{3})*")
MAX_TABLE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Header:
    line: int  # counted from 1
    delimiter: str
    names: list[str]


def column_key(name: str) -> str:
    """`Prompt Tokens`, `prompt-tokens` and `prompt_tokens` are one column."""
    return re.sub(r"[\s\-_]+", "_", name.strip("\ufeff\u200b \t\xa0").lower())


def guess_encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def find_header(lines: Sequence[str], score: Callable[[list[str]], int]) -> Header:
    """The early line, and the delimiter, whose column keys score highest."""
    best, best_score = Header(1, ",", []), (-1, -1)
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for delimiter in _DELIMITERS:
            try:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            line_score = (score([column_key(name) for name in names]), len(names) > 1)
            if line_score > best_score:
                best, best_score = Header(number, delimiter, names), line_score
    return best


def read_rows(path: Path, required: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line number, by column key."""
    content = read_bytes(path, MAX_TABLE_BYTES)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV.")
    text = content.decode(guess_encoding(content), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    header = find_header(lines, lambda keys: len(set(required) & set(keys)))
    keys = [column_key(name) for name in header.names]
    if missing := [name for name in required if name not in keys]:
        raise InputError(
            f"{path} has no column {missing[0]!r}. Give a header with: {', '.join(required)}."
        )
    if repeated := [key for key in keys if key and keys.count(key) > 1]:
        raise InputError(f"{path} has the column {repeated[0]!r} twice. Remove one.")
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    rows = []
    try:
        for record in reader:
            line, cells = header.line + reader.line_num, [cell.strip() for cell in record]
            if any(cells[len(keys) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(keys)} columns. "
                    f"Put quotes around any cell that holds {header.delimiter!r}."
                )
            if any(cells):
                cells += [""] * len(keys)
                rows.append((line, {key: cells[i] for i, key in enumerate(keys) if key}))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {header.line + reader.line_num}: {error}. Check its quotes."
        ) from error
    return rows


def parse_number(text: str, is_count: bool) -> float:
    """With a decimal point or comma, and thousands marks. Raises ValueError otherwise.

    A count has no fraction, so 1,024 and 1.024 are both 1024. Elsewhere 1,024 reads two ways.
    """
    if _GROUPED.fullmatch(text):
        if is_count:
            return float(re.sub(r"\D", "", text))
        if "," in text:
            raise ValueError(text)
    if "," in text and "." in text:  # the later mark is the decimal one
        text = text.replace("," if text.rfind(",") < text.rfind(".") else ".", "")
    return float(text.replace(",", "."))


def whole_number(name: str, text: str) -> int:
    """Spreadsheets write 16 as 16.0, as 16,00 or as 1.6E+01."""
    with suppress(ValueError):
        if text.lstrip("+-").isdecimal():
            return int(text)
        if (number := parse_number(text, is_count=True)).is_integer():
            return int(number)
    raise InputError(f"{name} is {text!r}: give a whole number.")


def csv_text(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name, "")) for name in columns] for row in rows)
    return stream.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
