"""A table in memory: the cells of the wanted columns as text, and the place each row came from.

Rows are held in batches, and a batch holds each distinct text of a column once. So 20 million rows
fit in memory, and a text is parsed once for all the rows of a batch that have it.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from loratwin.core.errors import InputError

BATCH_ROWS, SAMPLE_ROWS, _THINNED_BATCHES = 8192, 200, 4
# How databases, gateways and spreadsheets write that there is no value. In lower case.
NOTHING = (
    *("", "-", "--", "na", "n/a", "#n/a", "<na>", "nan", "nat", "nil", "<nil>", "none"),
    *("null", "(null)", "<null>", "\\n", "undefined"),
    *("[null]", "ᴺᵁᴸᴸ", "<none>", "(none)", "(blank)", "(empty)", "[]", "{}"),
)

IsWanted = Callable[[str], bool]


def column_key(name: str) -> str:
    """`Prompt Tokens`, `prompt-tokens` and `prompt_tokens` are one column."""
    key = re.sub(r"[\s\-_]+", "_", name.strip("\ufeff\u200b \t\n\xa0").lower())
    return re.sub(r"_[(\[]([\w/]{1,20})[)\]]$", r"_\1", key)  # `Time (ms)` is `time_ms`


class Batch(NamedTuple):
    places: NDArray[np.int32]  # each row's line or number
    cells: dict[str, pa.DictionaryArray]


@dataclass(eq=False)
class Table:
    """The rows of one file, or of one sheet of a workbook."""

    name: str
    row_noun: str = "line"
    delimiter: str | None = None  # None if the format tells numbers from text
    keys: list[str] = field(default_factory=list)  # of all columns, wanted or not
    batches: list[Batch] = field(default_factory=list)
    sample: dict[str, list[str]] = field(default_factory=dict)  # the first cells of all columns

    def __len__(self) -> int:
        return sum(len(batch.places) for batch in self.batches)

    def add(self, places: Sequence[int] | NDArray, cells: dict[str, list | pa.Array]) -> None:
        if len(places):
            encoded = {key: _encoded(values) for key, values in cells.items()}
            self.batches.append(Batch(np.asarray(places, np.int32), encoded))

    def keep_sample(self, key: str, values: Iterable) -> None:
        if key not in self.sample:
            plain = (None if isinstance(v, dict | list) else v for v in islice(values, SAMPLE_ROWS))
            self.sample[key] = [cell_text(value)[:200].strip() for value in plain]

    def fill(self, key: str, text: str) -> None:
        """Add a column that has one text in every row."""
        self.keys.append(key)
        for places, cells in self.batches:
            cells[key] = _same(text, len(places))

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        for places, cells in self.batches:
            texts = {key: values.to_pylist() for key, values in cells.items()}
            for row, place in enumerate(places.tolist()):
                yield place, {key: texts[key][row] if key in texts else "" for key in self.keys}

    def digest(self) -> bytes:
        """The same for two tables whose wanted cells are the same."""
        by_key: dict[str, Any] = defaultdict(hashlib.sha256)
        for _, cells in self.batches:  # which may be cut anywhere
            for key, values in cells.items():
                by_key[key].update(
                    "\0".join([*values.dictionary_decode().to_pylist(), ""]).encode()
                )
        return b"".join(key.encode() + by_key[key].digest() for key in sorted(by_key))

    def refuse(self, place: int, problem: str) -> InputError:
        return InputError(f"{self.name}, {self.row_noun} {place}: {problem}")

    def refuse_repeated(self, keys: list[str], is_wanted: IsWanted) -> None:
        if repeated := [key for key in keys if key and is_wanted(key) and keys.count(key) > 1]:
            raise InputError(f"{self.name} has the column {repeated[0]!r} twice. Remove one.")

    def list_keys(self) -> str:
        return f"It has: {', '.join(repr(key[:60]) for key in self.keys[:30]) or 'none'}."


class Chunk(NamedTuple):
    table: Table
    key: str
    places: NDArray[np.int32]
    cells: pa.DictionaryArray


@dataclass(frozen=True)
class Column:
    """One value for each row of some tables. Rows are counted from 0, through all of them."""

    chunks: list[Chunk]

    @classmethod
    def of(cls, keys_by_table: dict[Table, list[str]]) -> "Column":
        """In each row, the first of its table's keys that has a value."""
        chunks = []
        for table, keys in keys_by_table.items():
            for places, cells in table.batches:
                present = [key for key in keys if key in cells]
                merged = _first_values([cells[key] for key in present], len(places))
                chunks.append(Chunk(table, (present or keys or [""])[0], places, merged))
        return cls(chunks)

    def __len__(self) -> int:
        return sum(len(chunk.places) for chunk in self.chunks)

    def map(self, convert: Callable[[pa.Array, Table], Any], dtype: DTypeLike) -> NDArray:
        """Each row's value, from a function of a batch's distinct texts."""
        values, start = np.empty(len(self), dtype), 0
        for table, _, places, cells in self.chunks:
            distinct = np.asarray(convert(cells.dictionary, table), dtype)
            values[start : start + len(places)] = distinct[cells.indices.to_numpy()]
            start += len(places)
        return values

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        return self.map(lambda texts, _: fully_match(texts, pattern), bool)

    def all_match(self, pattern: str) -> bool:
        return all(fully_match(chunk.cells.dictionary, pattern).all() for chunk in self.chunks)

    def thinned(self) -> "Column":
        """Some of its batches, from all over it."""
        return Column(self.chunks[:: 1 + len(self.chunks) // _THINNED_BATCHES])

    def is_empty(self) -> NDArray[np.bool_]:
        return self.map(lambda texts, _: is_nothing(texts), bool)

    def texts(self) -> NDArray[np.object_]:
        return self.map(lambda texts, _: texts.to_pylist(), object)

    def hashes(self) -> NDArray[np.int64]:
        """Equal for equal texts, within this process, and never negative."""
        return self.map(lambda texts, _: list(map(hash, texts.to_pylist())), np.int64) & (2**63 - 1)

    def codes(self, most_texts: int) -> tuple[NDArray[np.int32], list[str]] | None:
        """Each row's index among the distinct texts, and those texts; None if they are too many."""
        known: dict[str, int] = {}

        def number(texts: pa.Array, _: Table) -> list[int]:
            if len(known) > most_texts:
                return [0] * len(texts)
            return [known.setdefault(text, len(known)) for text in texts.to_pylist()]

        codes = self.map(number, np.int32)
        return (codes, list(known)) if len(known) <= most_texts else None

    def where(self, is_kept: NDArray[np.bool_]) -> "Column":
        chunks, start = [], 0
        for chunk in self.chunks:
            mask = is_kept[start : start + len(chunk.places)]
            start += len(mask)
            if mask.all():
                chunks.append(chunk)
            elif mask.any():
                cells = _encoded(chunk.cells.filter(mask).dictionary_decode())
                chunks.append(chunk._replace(places=chunk.places[mask], cells=cells))
        return Column(chunks)

    def after(self, other: "Column") -> "Column":
        """Each text of `other`, a space, and then this column's."""
        chunks = []
        for first, chunk in zip(other.chunks, self.chunks, strict=True):
            texts = (each.cells.dictionary_decode() for each in (first, chunk))
            chunks.append(chunk._replace(cells=_encoded(pc.binary_join_element_wise(*texts, " "))))
        return Column(chunks)

    def without(self, pattern: str) -> "Column":
        chunks = []
        for chunk in self.chunks:
            texts = pc.replace_substring_regex(chunk.cells.dictionary, pattern, "")
            chunks.append(chunk._replace(cells=_encoded(texts.take(chunk.cells.indices))))
        return Column(chunks)

    def place(self, row: int) -> tuple[Table, int]:
        chunk, within = self._find(row)
        return chunk.table, int(chunk.places[within])

    def refuse(self, row: int, problem: str) -> InputError:
        table, place = self.place(row)
        return table.refuse(place, problem)

    def refuse_cell(self, row: int, mend: str) -> InputError:
        chunk, within = self._find(row)
        return self.refuse(row, f"{chunk.key} is {chunk.cells[within].as_py()[:40]!r}{mend}")

    def require(self, is_good: NDArray[np.bool_], mend: str) -> None:
        if not is_good.all():
            raise self.refuse_cell(int(is_good.argmin()), mend)

    def _find(self, row: int) -> tuple[Chunk, int]:
        for chunk in self.chunks:
            if row < len(chunk.places):
                return chunk, row
            row -= len(chunk.places)
        raise IndexError(row)


def fully_match(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, f"(?is)^(?:{pattern})$"))


def is_nothing(texts: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(pc.ascii_lower(texts), pa.array(NOTHING)))


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        # JSON can hold half of a surrogate pair, which is no text.
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), default=str)
    return "" if value is None else str(value)


def _encoded(values: list | pa.Array) -> pa.DictionaryArray:
    if isinstance(values, list):
        values = _as_texts(values)
    return pc.utf8_trim(values.fill_null(""), " \t\r\n\xa0\u200b\u202f\u3000").dictionary_encode()


def _as_texts(values: list) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {int}, {float}):
        try:
            return pa.array(values).cast(pa.string())
        except (OverflowError, UnicodeError):
            pass
    return pa.array(map(cell_text, values), pa.string(), size=len(values))


def _same(text: str, rows: int) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [cell_text(text)])


def _first_values(columns: list[pa.DictionaryArray], rows: int) -> pa.DictionaryArray:
    if len(columns) == 1:
        return columns[0]
    if not columns:
        return _same("", rows)
    merged, *others = (column.dictionary_decode() for column in columns)
    for other in others:
        merged = pc.if_else(is_nothing(merged) & ~is_nothing(other), other, merged)
    return merged.dictionary_encode()
