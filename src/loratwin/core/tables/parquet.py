"""Parquet as a table. A field of a struct is a column too, such as `usage.prompt_tokens`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loratwin.core.errors import InputError
from loratwin.core.tables.source import Source
from loratwin.core.tables.table import BATCH_ROWS, SAMPLE_ROWS, IsWanted, Table, column_key

_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def describe_parquet(source: Source) -> tuple[list[str], int]:
    """The keys of its columns, and its number of rows."""
    with _opened(source) as file:
        names = _flattened(file.schema_arrow.empty_table()).column_names
        return [column_key(name) for name in names], file.metadata.num_rows


def read_parquet(source: Source, table: Table, is_wanted: IsWanted) -> Iterator[int]:
    """Adds the rows to `table`, and yields how many after each batch."""
    table.refuse_repeated(table.keys, is_wanted)
    with _opened(source) as file:
        names = _flattened(file.schema_arrow.empty_table()).column_names
        wanted = [name for name in names if is_wanted(column_key(name))]
        for batch in islice(file.iter_batches(SAMPLE_ROWS), 1):
            rows = _flattened(pa.Table.from_batches([batch]))
            for name, values in zip(names, rows.columns, strict=True):
                if not (pa.types.is_temporal(values.type) or pa.types.is_nested(values.type)):
                    table.keep_sample(column_key(name), values.to_pylist())
        start = 1
        for batch in file.iter_batches(8 * BATCH_ROWS, columns=wanted):
            rows = _flattened(pa.Table.from_batches([batch]))
            cells = {column_key(name): _cells(rows[name].combine_chunks()) for name in wanted}
            table.add(range(start, start + len(batch)), cells)
            start += len(batch)
            yield len(batch)


@contextmanager
def _opened(source: Source) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(source.path) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{source.name} is damaged Parquet ({error}). Export it again.") from error


def _flattened(rows: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in rows.schema.types):
        rows = rows.flatten()
    return rows


def _cells(values: pa.Array) -> list | pa.Array:
    if pa.types.is_nested(values.type):
        return values.to_pylist()
    if pa.types.is_duration(values.type):
        counts = values.cast(pa.int64()).cast(pa.float64(), safe=False)
        values = pc.divide(counts, _PER_SECOND[values.type.unit])
    elif pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))  # the same instant, in UTC
    texts = values.cast(pa.string())
    texts.validate(full=True)
    return texts
