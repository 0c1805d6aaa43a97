"""JSON Lines and JSON as tables. A nested key is a column too, such as `usage.prompt_tokens`."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.tables.source import Source
from loratwin.core.tables.table import BATCH_ROWS, IsWanted, Table, column_key

# For what must be parsed whole, and so fit in memory as Python objects.
MAX_JSON_BYTES, MAX_JSON_VALUES = 256 * 2**20, 30_000_000
# Keys under which APIs, OpenTelemetry, GuideLLM, Elasticsearch and Prometheus list their records.
_ENVELOPES = frozenset(
    {"data", "spans", "resourceSpans", "scopeSpans", "batches", "benchmarks", "requests"}
    | {"successful", "errored", "incomplete", "hits", "result"}
)
_WRAPPERS = _ENVELOPES | {"_source"}
_STATUS_OF_ENVELOPE = {"errored": "error", "incomplete": "cancelled"}
_DEEPEST_KEY, _MOST_KEYS_SEARCHED, _MOST_KEYS_LISTED = 12, 200, 1000
_SPACE = re.compile(r"\s*")


def is_json(start: bytes) -> bool:
    return bool(re.match(rb'\s*(\{|\[\s*[\[\]{"]|\[\s*$)', start))


def is_json_lines(source: Source) -> bool:
    lines = (line for block in source.blocks() for line in re.finditer(rb"(\S)(.*(\S))?", block))
    first, *second = (line.group(1, 3) for line in islice(lines, 2))
    return bool(second) and first == (b"{", b"}")


def count_json_lines(source: Source) -> Iterator[int]:
    for block in source.blocks():
        letters = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(letters == ord("\n"))
        yield int(np.count_nonzero(letters[ends - 1] != ord("\n")))


def read_json_lines(source: Source, table: Table, is_wanted: IsWanted) -> Iterator[int]:
    """Adds the records to `table`, and yields how many after each batch."""
    number = 0
    for block in source.blocks():
        places, values = [], []
        for line in block.decode().split("\n")[:-1]:
            number += 1
            if line and not line.isspace():
                try:
                    values.append(json.loads(line))
                except (ValueError, RecursionError) as error:
                    problem = f"not valid JSON ({getattr(error, 'msg', error)})"
                    raise table.refuse(number, f"{problem}. Mend or remove the line.") from error
                places.append(number)
        if any(type(value) is not dict or not _WRAPPERS.isdisjoint(value) for value in values):
            opened = [_records_in(value, is_wanted, table) for value in values]
            places = np.repeat(places, list(map(len, opened))).tolist()
            values = list(chain.from_iterable(opened))
        yield _add(table, places, values, is_wanted)


def read_json(source: Source, table: Table, is_wanted: IsWanted) -> Iterator[int]:
    """One value, or several after each other, as `jq` prints them."""
    content, commas = bytearray(), 0
    for block in source.blocks():
        commas += block.count(b",")
        if len(content) + len(block) > MAX_JSON_BYTES + 1 or commas > MAX_JSON_VALUES:
            raise InputError(
                f"{source.name} is one JSON document of over 256 MiB or {MAX_JSON_VALUES:,} "
                "values. Give JSON Lines."
            )
        content += block
    text = content.decode()
    del content
    try:
        values = json_values(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source.name} is not valid JSON ({error}). Mend it there.") from error
    records = _records_in(values, is_wanted, table)
    is_document = len(records) == 1 and isinstance(records[0], dict)
    numbered = enumerate(_listed_in(records[0], is_wanted, table) if is_document else records, 1)
    while batch := dict(islice(numbered, BATCH_ROWS)):
        yield _add(table, list(batch), list(batch.values()), is_wanted)


def json_values(text: str) -> list[Any]:
    """The values that follow each other in `text`."""
    position, values = 0, []
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = json.JSONDecoder().raw_decode(text, position)
        values.append(value)
    return values


def _records_in(value: Any, is_wanted: IsWanted, table: Table, depth: int = 0) -> list:
    """The records within lists and envelopes. A record itself is returned alone."""
    if depth > _DEEPEST_KEY:
        return [value]
    if isinstance(value, list):
        return [each for item in value for each in _records_in(item, is_wanted, table, depth + 1)]
    if not isinstance(value, dict):
        return [value]
    if isinstance(value.get("metric"), dict) and ("values" in value or "value" in value):
        return _prometheus_samples(value, table)
    if isinstance(value.get("_source"), dict):  # one of Elasticsearch's hits
        return [value["_source"]]
    keys = [key for key in value if key in _ENVELOPES and _lists_records(value[key])]
    others = (column_key(key) for key in value if key not in keys)
    if not keys or "usage" in value or sum(map(is_wanted, others)) > 2:
        return [value]
    records = []
    for key in keys:
        inner = _records_in(value[key], is_wanted, table, depth + 1)
        if status := _STATUS_OF_ENVELOPE.get(key):
            inner = [record | {"status": status} for record in inner]
        records += inner
    return records


def _lists_records(value: Any) -> bool:
    inner = [value[key] for key in _ENVELOPES & set(value)] if isinstance(value, dict) else [value]
    return any(
        isinstance(each, list) and all(isinstance(item, dict) for item in each) for each in inner
    )


def _prometheus_samples(series: dict, table: Table) -> list:
    labels = dict(series["metric"])
    metric = str(labels.pop("__name__", ""))
    if metric.endswith(("_total", "_count", "_sum", "_bucket")):
        raise InputError(f"{table.name} holds a counter, not a rate. Export rate(...) of it.")
    if metric.endswith(("_running", "_waiting", "_info", "_perc", "_created")):
        raise InputError(
            f"{table.name} holds {metric[:60]!r}, which is no rate. Export rate(...) of a counter "
            "of requests."
        )
    try:
        if "values" not in series:
            return [labels | {"rate": series["value"][1]}]
        return [labels | {"time": time, "rate": rate} for time, rate in series["values"]]
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(
            f"{table.name} has samples that are no pairs of time and rate. Export it again."
        ) from error


def _listed_in(document: dict, is_wanted: IsWanted, table: Table) -> Iterable:
    """One list of records under any key, or parallel lists, as `vllm bench serve` saves."""
    if _is_data_frame(document):
        rows_named = next(iter(document.values()))
        return ({name: cells[row] for name, cells in document.items()} for row in rows_named)
    lists = {name: cells for name, cells in document.items() if isinstance(cells, list) and cells}
    of_records = [cells for cells in lists.values() if isinstance(cells[0], dict)]
    if len(of_records) == 1 and "usage" not in document:
        return of_records[0]
    rows = max(map(len, lists.values()), default=0)
    for name, cells in lists.items():
        if len(cells) != rows and is_wanted(column_key(name)):
            raise InputError(
                f"{table.name}: {name} has {len(cells):,} values, and another list {rows:,}. "
                "Give one in each list for each request."
            )
    columns = {name: cells for name, cells in lists.items() if len(cells) == rows}
    parallel = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return parallel if len(columns) > 1 else [document]


def _is_data_frame(document: dict) -> bool:
    """pandas saves each column as an object whose keys are the rows' numbers."""
    first = next(iter(document.values()), None)
    if not (isinstance(first, dict) and first and all(map(str.isdecimal, first))):
        return False
    return all(isinstance(each, dict) and each.keys() == first.keys() for each in document.values())


def _add(table: Table, places: list[int], records: list, is_wanted: IsWanted) -> int:
    for place, record in zip(places, records, strict=True):
        if not isinstance(record, dict):
            raise table.refuse(place, "this is no JSON object. Give one for each row.")
    cells: dict[str, Any] = {}
    listed = set(table.keys)
    for key, values in _columns(records, "", is_wanted):
        if key not in listed and (len(listed) < _MOST_KEYS_LISTED or is_wanted(key)):
            listed.add(key)
            table.keys.append(key)
            table.keep_sample(key, values)
        if key in cells:  # spelled in two ways
            for row, (first, second) in enumerate(zip(cells[key], values, strict=True)):
                if None not in (first, second) and first != second:
                    raise table.refuse(places[row], f"{key!r} is given twice. Remove one.")
                cells[key][row] = second if first is None else first
        elif is_wanted(key):
            cells[key] = values
    table.add(places, cells)
    return len(places)


def _columns(records: list[dict], prefix: str, is_wanted: IsWanted) -> Iterator[tuple[str, list]]:
    counts = Counter(chain.from_iterable(records))
    # Where ids serve as keys, there are too many to look into each.
    common = dict(counts.most_common(_MOST_KEYS_SEARCHED))
    for name in counts:
        key = prefix + column_key(name)
        if name not in common and not is_wanted(key):
            continue
        values = [record.get(name) for record in records]
        if name in ("attributes", "tags"):
            values = list(map(_attributes, values))
        kinds = set(map(type, values))
        if dict in kinds and is_wanted(key):
            values = list(map(_without_bson_type, values))
        is_nested = dict in kinds and key.count(".") < _DEEPEST_KEY
        if not is_nested or is_wanted(key):
            yield key, values
        if is_nested:
            inner = [value if type(value) is dict else {} for value in values]
            yield from _columns(inner, f"{key}.", is_wanted)


def _without_bson_type(value: Any) -> Any:
    """`mongoexport` writes `{"$date": ...}` and `{"$numberLong": ...}` for plain values."""
    while type(value) is dict and len(value) == 1 and next(iter(value)).startswith("$"):
        (value,) = value.values()
    return value


def _attributes(value: Any) -> Any:
    """OTLP and Jaeger list attributes as `{"key": ..., "value": ...}`, and OTLP wraps the value."""
    if not isinstance(value, list):
        return value
    pairs = {str(p.get("key")): p.get("value") for p in value if isinstance(p, dict)}
    return {k: next(iter(v.values()), None) if isinstance(v, dict) else v for k, v in pairs.items()}
