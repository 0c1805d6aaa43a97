"""CSV, JSON Lines, JSON and Parquet, gzipped or not, as one kind of table.

The format is told from the content, never from the file's name.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd

from loratwin.csvfile import column_key, find_header, guess_encoding
from loratwin.errors import InputError

MAX_ROWS = 20_000_000
MAX_FILE_BYTES = 16 * 2**30
_HEAD_BYTES = 2**18
_MAX_JSON_BYTES = 256 * 2**20  # for what must be parsed whole
_KEYS_WITHIN_RECORDS = 1000


class Table(NamedTuple):
    path: Path
    keys: list[str]
    # Reads some columns, by key. The index is each row's line, or its number in formats without.
    read: Callable[[list[str]], pd.DataFrame]
    row_noun: str = "line"

    def refuse(self, row: Any, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.row_noun} {row}: {problem}")


def open_table(path: Path, known_keys: set[str]) -> Table:
    """`known_keys` tell a CSV's header from a title above it."""
    with _reading(path) as stream:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 16 GiB. Give a part of it.")
        head = stream.read(_HEAD_BYTES)
    if head.startswith(b"PAR1"):
        return _parquet_table(path)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"BZh", b"(\xb5/\xfd")):
        raise InputError(f"{path} is a workbook or an archive. Give CSV, JSON Lines or Parquet.")
    encoding = guess_encoding(head)
    text = head.decode(encoding, errors="replace")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with a header and rows.")
    if text.lstrip().startswith(("{", "[")):
        return _json_table(path, encoding, text)
    return _csv_table(path, encoding, text, known_keys)


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device. Save it to a file first.")
        with path.open("rb") as stream:
            is_gzipped = stream.peek(2).startswith(b"\x1f\x8b")
            yield gzip.GzipFile(fileobj=stream) if is_gzipped else stream  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the file.") from error
    except UnicodeError as error:
        raise InputError(f"{path} mixes encodings ({error}). Save it as UTF-8.") from error


def _too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Give its busiest days.")


def _csv_table(path: Path, encoding: str, head: str, known_keys: set[str]) -> Table:
    lines = io.StringIO(head, newline=None).readlines()
    header = find_header(lines, lambda keys: len(known_keys & set(keys)))
    keys = [column_key(name) for name in header.names]

    def read(wanted: list[str]) -> pd.DataFrame:
        if repeated := [key for key in wanted if keys.count(key) > 1]:
            raise InputError(f"{path} has the column {repeated[0]!r} twice. Remove one.")
        with _reading(path) as stream:
            text = io.TextIOWrapper(stream, encoding)
            for _ in range(header.line - 1):
                text.readline()
            try:
                table = pd.read_csv(
                    text,
                    sep=header.delimiter,
                    usecols=[keys.index(key) for key in wanted],
                    dtype=str,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    index_col=False,
                    nrows=MAX_ROWS + 1,
                )
            except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
                raise InputError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
        if len(table) > MAX_ROWS:
            raise _too_many_rows(path)
        table.columns = sorted(wanted, key=keys.index)
        table.index += header.line + 1
        return table.apply(lambda cells: cells.str.strip())

    return Table(path, keys, read)


def _parquet_table(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    @contextmanager
    def opened() -> Iterator[Any]:
        try:
            with _reading(path) as stream:
                yield pq.ParquetFile(stream)
        except pa.ArrowException as error:
            raise InputError(f"{path} is damaged Parquet ({error}). Export it again.") from error

    with opened() as file:
        names = {column_key(name): name for name in file.schema_arrow.names}
        if file.metadata.num_rows > MAX_ROWS:
            raise _too_many_rows(path)

    def read(wanted: list[str]) -> pd.DataFrame:
        with opened() as file:
            table = file.read([names[key] for key in wanted]).replace_schema_metadata().to_pandas()
        return table.set_axis(wanted, axis=1).set_axis(range(1, len(table) + 1))

    return Table(path, list(names), read, "row")


def _json_table(path: Path, encoding: str, head: str) -> Table:
    first_line, *more = re.split(r"\s*[\r\n]", head.strip(), maxsplit=1)
    is_lines = bool(more) and first_line.startswith("{") and first_line.endswith("}")
    whole = None if is_lines else _whole_json(path, encoding)

    def records() -> Iterator[tuple[int, dict]]:
        numbered = _json_lines(path, encoding) if whole is None else enumerate(whole, 1)
        for number, record in numbered:
            if not isinstance(record, dict):
                raise table.refuse(number, "this is no JSON object. Give one for each request.")
            if number > MAX_ROWS:
                raise _too_many_rows(path)
            yield number, record

    def read(wanted: list[str]) -> pd.DataFrame:
        spellings = [names[key] for key in wanted]
        rows = {number: tuple(map(record.get, spellings)) for number, record in records()}
        return pd.DataFrame(rows.values(), list(rows), wanted, dtype=object)

    table = Table(path, [], read, "line" if is_lines else "record")
    first = islice(records(), _KEYS_WITHIN_RECORDS)
    names = {column_key(name): name for _, record in first for name in record}
    return table._replace(keys=list(names))


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with _reading(path) as stream:
        for number, line in enumerate(io.TextIOWrapper(stream, encoding), 1):
            try:
                if not line.isspace():
                    yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({error}). Mend or remove the line."
                ) from error


def _whole_json(path: Path, encoding: str) -> list:
    """A list of objects, or one object of parallel lists, as `vllm bench serve` saves."""
    with _reading(path) as stream:
        content = stream.read(_MAX_JSON_BYTES + 1)
        if len(content) > _MAX_JSON_BYTES:
            raise InputError(f"{path} is one JSON value of over 256 MiB. Give JSON Lines.")
        text = content.decode(encoding)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it there.") from error
    if isinstance(value, list):
        return value
    lists = {name: cells for name, cells in value.items() if isinstance(cells, list)}
    if len(lists) == 1 and all(isinstance(cell, dict) for cell in next(iter(lists.values()))):
        return next(iter(lists.values()))  # {"data": [...]}, as APIs answer
    rows = max(map(len, lists.values()), default=0)
    columns = {name: cells for name, cells in lists.items() if len(cells) == rows}
    parallel = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return parallel if len(columns) > 1 else [value]
