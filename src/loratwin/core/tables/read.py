"""From paths to tables. A file's format is told from its content, never from its name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from loratwin.core.errors import InputError
from loratwin.core.tables import grid, parquet, records
from loratwin.core.tables.source import MAX_UNPACKED_BYTES, Source, find_sources, too_large
from loratwin.core.tables.table import IsWanted, Table, column_key

MAX_ROWS = 20_000_000


@dataclass(frozen=True)
class _Reading:
    """A table whose rows are not read yet. Both iterators yield numbers of rows."""

    table: Table
    quick_count: Iterable[int] = ()
    read: Iterable[int] = ()


def read_tables(
    paths: Sequence[str | Path | Source],
    is_known: IsWanted,
    require: Callable[[Table], object],
    *,
    keep_unknown: bool = False,
    encoding: str | None = None,
    max_rows: int = MAX_ROWS,
    report: Callable[[str], None] = lambda _: None,
) -> tuple[list[Table], list[str]]:
    """A table for each file or sheet, and what was assumed in reading them, in sentences.

    `is_known` says which column keys mean something, which tells a header from a title above it.
    `require` may refuse a table by its keys, and is called as early as they are known.
    """
    is_wanted = (lambda _: True) if keep_unknown else is_known
    notes: list[str] = []
    with ExitStack() as scratch:
        sources = find_sources(paths, encoding, scratch)
        readings: list[tuple[Source, _Reading]] = []
        for source in sources:
            report(f"Opening {source.name}")
            readings += [
                (source, each) for each in _open(source, is_known, is_wanted, scratch, notes)
            ]
        if not readings:
            raise InputError(f"{sources[0].name} is empty. Give a file with a header and rows.")
        for source, reading in readings:
            if reading.table.keys:
                require(Table(reading.table.name, keys=[*reading.table.keys, *source.partition]))
        # Counting is many times quicker than parsing, so too long a log is refused at once.
        for _ in _within(max_rows, [(r.table, r.quick_count) for _, r in readings]):
            report("Counting the rows")
        for table, rows in _within(max_rows, [(r.table, r.read) for _, r in readings]):
            report(f"Reading {table.name}: {rows:,} rows")
    for source, reading in readings:
        _add_partition(reading.table, source.partition, is_wanted)
    tables = [reading.table for _, reading in readings]
    tables = [table for table in tables if table.batches] or tables[:1]
    for table in tables:
        require(table)
    return tables, notes + _encoding_notes(sources)


def _open(
    source: Source, is_known: IsWanted, is_wanted: IsWanted, scratch: ExitStack, notes: list[str]
) -> list[_Reading]:
    start = source.start(8)
    if source.path.stat().st_size > MAX_UNPACKED_BYTES:
        raise too_large(source.name)
    if start.startswith(b"PAR1"):
        source = source.unpacked(scratch)
        keys, rows = parquet.describe_parquet(source)
        table = Table(source.name, "row", keys=keys)
        return [_Reading(table, [rows], parquet.read_parquet(source, table, is_wanted))]
    if start.startswith(b"PK\x03\x04"):
        tables, others = grid.read_workbook(source.unpacked(scratch), is_known, is_wanted)
        notes += [
            f"The sheet {name!r} of {source.name} has other columns, so it is not read."
            for name in others
        ]
        return [_Reading(table, [len(table)], [len(table)]) for table in tables]
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{source.name} is an old or locked workbook. Save it as xlsx or CSV.")
    first = next(filter(bytes.strip, source.blocks()), b"")
    if not first:
        return []
    if b"\0" in first[:512]:
        raise InputError(
            f"{source.name} is no text, or UTF-16 without its mark. Give CSV, JSON, Parquet or "
            "xlsx, or give --encoding."
        )
    is_json = records.is_json(first)
    del first  # it may be one long line
    if not is_json:
        header = grid.find_csv_header(source, is_known)
        if header.names and header.names[0].startswith('{"'):
            raise InputError(f"{source.name} has text before its JSON. Remove that text.")
        if not header.keys:
            raise InputError(f"{source.name} has no header. Name its columns in the first line.")
        table = Table(source.name, "line", header.delimiter, list(filter(None, header.keys)))
        rows_read = grid.read_csv(source, header, table, is_wanted)
        return [_Reading(table, grid.count_csv_rows(source, header), rows_read)]
    if records.is_json_lines(source):
        table = Table(source.name)
        rows_read = records.read_json_lines(source, table, is_wanted)
        return [_Reading(table, records.count_json_lines(source), rows_read)]
    table = Table(source.name, "record")
    return [_Reading(table, (), records.read_json(source, table, is_wanted))]


def _within(
    max_rows: int, counts_by_table: list[tuple[Table, Iterable[int]]]
) -> Iterator[tuple[Table, int]]:
    total = 0
    for number, (table, counts) in enumerate(counts_by_table):
        for count in counts:
            total += count
            if total > max_rows:
                whole = f"{table.name}, with the files before it," if number else table.name
                raise InputError(f"{whole} is over the limit of {max_rows:,} rows. Give a part.")
            yield table, total


def _add_partition(table: Table, partition: dict[str, str], is_wanted: IsWanted) -> None:
    for name, text in partition.items():
        if (key := column_key(name)) not in table.keys and is_wanted(key):
            table.fill(key, "" if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text))


def _encoding_notes(sources: list[Source]) -> list[str]:
    names: dict[str, list[str]] = {}
    for source in sources:
        encoding = source.encoding or source.found_encoding or "utf-8"
        if column_key(encoding).replace("_", "") not in ("utf8", "utf8sig"):
            names.setdefault(encoding, []).append(source.name)
    return [
        f"{first}{f' and {len(more):,} more are' if more else ' is'} read as {encoding}; "
        "see --encoding."
        for encoding, (first, *more) in names.items()
    ]
