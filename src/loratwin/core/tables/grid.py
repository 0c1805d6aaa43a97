"""Tables with a header above their rows: CSV, and the sheets of a workbook."""

import codecs
import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from loratwin.core.errors import InputError
from loratwin.core.tables.source import Source
from loratwin.core.tables.table import BATCH_ROWS, IsWanted, Table, cell_text, column_key

MAX_CELL_LETTERS = 16 * 2**20
MAX_WORKBOOK_BYTES = 2**30
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER_BYTES = 2**16
# What psql, sqlcmd and Markdown put under the header, and under the last row.
_RULE_OR_FOOTER = re.compile(r"[-+:]*---[-+: ]*|\(\d+ rows?( affected)?\)")


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    names: list[str]

    @property
    def keys(self) -> list[str]:
        keys = [column_key(name) for name in self.names]
        while keys and not keys[-1]:
            keys.pop()
        return keys

    @property
    def suspects(self) -> tuple[str, ...]:
        """First cells that may begin a blank row, or the header again."""
        return "", "\t", self.names[0]


def find_csv_header(source: Source, is_known: IsWanted) -> Header:
    """The early line, and the delimiter, that give the most known columns."""
    lines = chain.from_iterable(map(io.BytesIO, source.blocks()))
    candidates = []
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        text = line[:_LONGEST_HEADER_BYTES].decode(errors="ignore")
        for delimiter in _DELIMITERS:
            names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append(Header(number, delimiter, names))
    return max(candidates, key=lambda header: _score(header, is_known))


def count_csv_rows(source: Source, header: Header) -> Iterator[int]:
    """The rows in each block, without parsing: lines that are not empty and end outside quotes."""
    yield -header.line
    open_quotes = 0
    for block in source.blocks():
        letters = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(letters == ord("\n"))
        ends = ends[letters[ends - 1] != ord("\n")]
        if open_quotes or b'"' in block:
            quotes = np.flatnonzero(letters == ord('"'))
            ends = ends[(np.searchsorted(quotes, ends) + open_quotes) % 2 == 0]
            open_quotes = (open_quotes + len(quotes)) % 2
        yield len(ends)


def read_csv(source: Source, header: Header, table: Table, is_wanted: IsWanted) -> Iterator[int]:
    """Adds the rows to `table`, and yields how many after each batch."""
    wanted, lines_read = _wanted_columns(table, header, is_wanted), header.line
    blocks = _without_first_lines(source.blocks(), header.line)
    for block in blocks:
        if not table.sample:
            lines = block[:_LONGEST_HEADER_BYTES].decode(errors="ignore").split("\n")[:-1]
            _keep_sample(table, header, list(csv.reader(lines, delimiter=header.delimiter)))
        columns = _plain_columns(block, header)
        if columns is None:
            yield from _read_row_by_row(chain([block], blocks), lines_read, header, table, wanted)
            return
        places = lines_read + 1 + np.arange(len(columns[0]))
        table.add(places, {key: columns[index] for key, index in wanted.items()})
        lines_read += len(places)
        yield len(places)


def _keep_sample(table: Table, header: Header, rows: list[list[str]]) -> None:
    whole = [row for row in rows if len(row) >= len(header.keys) and row != header.names]
    for index, key in enumerate(header.keys):
        table.keep_sample(key, map(itemgetter(index), whole))


def _without_first_lines(blocks: Iterator[bytes], lines: int) -> Iterator[bytes]:
    for block in blocks:
        *skipped, rest = block.split(b"\n", lines)
        lines -= len(skipped)
        if rest:
            yield rest


def _plain_columns(block: bytes, header: Header) -> list[pa.Array] | None:
    """The cells, parsed in one go, if each line is one whole row that needs no second look."""
    if b'"' in block or block.startswith(codecs.BOM_UTF8) or len(block) > MAX_CELL_LETTERS:
        return None
    names = [str(index) for index in range(len(header.keys))]
    try:
        rows = arrow_csv.read_csv(
            pa.BufferReader(block),
            arrow_csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
            arrow_csv.ParseOptions(delimiter=header.delimiter, quote_char=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in rows.columns]
    first = pc.utf8_ltrim(columns[0], " ")
    is_suspect = pc.or_(
        pc.is_in(first, pa.array(header.suspects)), pc.match_substring(first, "---")
    )
    return None if len(rows) != block.count(b"\n") or pc.any(is_suspect).as_py() else columns


def _read_row_by_row(
    blocks: Iterator[bytes], lines_read: int, header: Header, table: Table, wanted: dict[str, int]
) -> Iterator[int]:
    lines = chain.from_iterable(io.StringIO(block.decode(), newline="\n") for block in blocks)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LETTERS))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    keys, width, suspects = header.keys, len(header.keys), header.suspects
    rows: list[list[str]] = []
    places: list[int] = []
    line, batch_start = lines_read + 1, lines_read
    try:
        for row in reader:
            start, line = line, lines_read + reader.line_num + 1
            is_plain = len(row) == width and line - start == 1 and row[0] not in suspects
            if (is_plain and "---" not in row[0]) or _is_data(table, start, row, keys):
                rows.append(row)
                places.append(start)
            if line - batch_start >= BATCH_ROWS:
                table.add(
                    places, {key: list(map(itemgetter(i), rows)) for key, i in wanted.items()}
                )
                yield len(rows)
                rows, places, batch_start = [], [], line
    except csv.Error as error:
        raise table.refuse(
            line,
            f"a quote is broken ({error}). Put quotes around the whole cell, and double any "
            "quote within it.",
        ) from error
    table.add(places, {key: list(map(itemgetter(i), rows)) for key, i in wanted.items()})
    yield len(rows)


def read_workbook(
    source: Source, is_known: IsWanted, is_wanted: IsWanted
) -> tuple[list[Table], list[str]]:
    """The sheets that have the best sheet's known columns, and the names of the other sheets."""
    import openpyxl

    try:
        with zipfile.ZipFile(source.path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{source.name} unpacks to over 1 GiB. Save it as CSV.")
        with source.open() as stream, warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            headers = {}
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                headers[sheet] = _sheet_header(sheet.values, is_known)
            best = max(headers.values(), key=lambda header: _score(header, is_known))
            known = set(filter(is_known, best.keys))
            chosen = [sheet for sheet in sheets if known <= set(headers[sheet].keys)]
            tables = []
            for sheet in chosen:
                table = Table(f"{source.name}, sheet {sheet.title!r}", "row")
                _read_sheet(sheet.values, headers[sheet], table, is_wanted)
                tables.append(table)
            return tables, [sheet.title for sheet in sheets if sheet not in chosen]
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{source.name} is an archive or a damaged workbook ({error}). Unpack it, or save it "
            "as xlsx or CSV."
        ) from error


def _score(header: Header, is_known: IsWanted) -> tuple[int, bool]:
    keys = set(header.keys)
    return sum(map(is_known, keys)), len(keys) > 1


def _wanted_columns(table: Table, header: Header, is_wanted: IsWanted) -> dict[str, int]:
    table.refuse_repeated(header.keys, is_wanted)
    return {key: index for index, key in enumerate(header.keys) if key and is_wanted(key)}


def _is_data(table: Table, line: int, row: list[str], keys: list[str]) -> bool:
    """False for a blank row, a rule or a footer, and the header again, as in joined files."""
    if not (text := " ".join(row).strip()) or _RULE_OR_FOOTER.fullmatch(text):
        return False
    if len(row) < len(keys) or "".join(row[len(keys) :]).strip():
        mend = f"Put quotes around any cell that holds {table.delimiter!r}."
        if len(row) < len(keys):
            mend = "Complete the row, or remove it."
        cells = "1 cell" if len(row) == 1 else f"{len(row)} cells"
        raise table.refuse(line, f"{cells} under {len(keys)} columns. {mend}")
    if any("\n" in cell for cell in row) and _holds_rows(row, table.delimiter or ","):
        raise table.refuse(
            line, "a quote opens here, and swallows the rows below. Close it, or double it."
        )
    return column_key(row[0]) != keys[0] or list(map(column_key, row[: len(keys)])) != keys


def _holds_rows(row: list[str], delimiter: str) -> bool:
    """Two stray quotes make one valid cell of all the rows between them."""

    def digits_first(cells: Sequence[str]) -> list[bool]:
        return [cell.lstrip(' "')[:1].isdigit() for cell in cells]

    shape = digits_first(row)
    lines = delimiter.join(row).split("\n")
    return any(shape) and sum(digits_first(line.split(delimiter)) == shape for line in lines) > 1


def _sheet_header(rows: Iterator[tuple], is_known: IsWanted) -> Header:
    early = enumerate(islice(rows, _HEADER_WITHIN_LINES), 1)
    headers = [Header(number, "", list(map(cell_text, row))) for number, row in early]
    return max(headers, key=lambda header: _score(header, is_known), default=Header(1, "", []))


def _read_sheet(rows: Iterator[tuple], header: Header, table: Table, is_wanted: IsWanted) -> None:
    table.keys = list(filter(None, header.keys))
    wanted = _wanted_columns(table, header, is_wanted)
    numbered = ((number, list(map(cell_text, row))) for number, row in enumerate(rows, 1))
    filled = (
        (number, row + [""] * (len(header.names) - len(row)))
        for number, row in islice(numbered, header.line, None)
        if "".join(row).strip() and row != header.names
    )
    while batch := dict(islice(filled, BATCH_ROWS)):
        _keep_sample(table, header, list(batch.values()))
        cells = {key: [row[index] for row in batch.values()] for key, index in wanted.items()}
        table.add(list(batch), dict(cells))
