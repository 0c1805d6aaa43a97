"""Columns of numbers. All the cells of a file settle whether its 1.500 is one and a half."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from loratwin.core.tables.numerals import TWO_WAYS, parse_number
from loratwin.core.tables.table import Column, Table, fully_match, is_nothing

_PLAIN = r"-?\d+([.,]\d+)?(e[+-]?\d+)?"
_READS_TWO_WAYS = ", which reads two ways. Write it with no thousands mark, and a decimal point."


class NumberReader:
    """Reads cells as numbers, and as NaN where they are empty."""

    def __init__(self, columns: Iterable[Column]) -> None:
        """`columns` are all that hold numbers, since each may show a file's decimal mark."""
        seen: dict[Table, set[str]] = defaultdict(set)
        for column in columns:
            for chunk in column.chunks:
                seen[chunk.table] |= _decimal_marks(chunk.cells.dictionary)
        self._marks = seen

    def whole(self, column: Column, low: int, high: int) -> NDArray[np.float64]:
        # A count has no fraction, so 1.024 is 1024, unless all are written like 16.000.
        is_padded: dict[Table, bool] = defaultdict(lambda: True)
        for table, _, _, cells in column.chunks:
            texts = cells.dictionary
            is_padded[table] &= bool((fully_match(texts, r"\d+[.,]000") | is_nothing(texts)).all())

        def is_decimal(mark: str, table: Table) -> bool | None:
            if table.delimiter is None:
                return mark == "."
            if not is_padded[table] or (mark == table.delimiter and mark not in self._marks[table]):
                return False
            return self._is_decimal(mark, table)

        numbers = self._read(column, is_decimal)
        is_good = (low <= numbers) & (numbers <= high) & (numbers == np.rint(numbers))
        column.require(
            is_good | np.isnan(numbers), f". Give a whole number from {low:,} to {high:,}."
        )
        return numbers

    def real(self, column: Column, high: float) -> NDArray[np.float64]:
        numbers = self.any(column)
        is_good = (numbers >= 0) & (numbers <= high)
        column.require(is_good | np.isnan(numbers), f". Give a number from 0 to {high:,}.")
        return numbers

    def any(self, column: Column) -> NDArray[np.float64]:
        """Infinite where a cell is no number."""
        return self._read(column, self._is_decimal)

    def _is_decimal(self, mark: str, table: Table) -> bool | None:
        """None if the file does not tell."""
        if table.delimiter is None and mark == ".":
            return True
        if len(marks := self._marks[table]) == 1:
            return mark in marks
        # Semicolons separate the cells where commas are decimal marks.
        return True if mark == "." and table.delimiter != ";" and not marks else None

    def _read(
        self, column: Column, is_decimal: Callable[[str, Table], bool | None]
    ) -> NDArray[np.float64]:
        def convert(texts: pa.Array, table: Table) -> NDArray[np.float64]:
            if (large := _large_numbers(texts)) is not None:
                return large
            is_plain = fully_match(texts, _PLAIN)
            plain = pc.replace_substring(texts.filter(is_plain), ",", ".")
            numbers = np.full(len(texts), np.nan)
            numbers[is_plain] = plain.cast(pa.float64()).to_numpy()
            for index in np.flatnonzero(~is_plain & ~is_nothing(texts)):
                try:
                    numbers[index] = parse_number(texts[index].as_py())
                except ValueError:
                    numbers[index] = np.inf
            numbers[np.isinf(numbers)] = np.inf
            reads_two_ways = fully_match(texts, TWO_WAYS)
            for mark in ".," if reads_two_ways.any() else "":
                which = reads_two_ways & np.asarray(pc.match_substring(texts, mark))
                if not (verdict := is_decimal(mark, table)):
                    numbers[which] = -np.inf if verdict is None else np.rint(numbers[which] * 1000)
            return numbers

        numbers = column.map(convert, np.float64)
        column.require(numbers != -np.inf, _READS_TWO_WAYS)
        return numbers


def _large_numbers(texts: pa.Array) -> NDArray[np.float64] | None:
    """Times since 1970 are most of a log's distinct cells, and can be read in only one way."""
    try:
        numbers = texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return numbers if ((numbers >= 1000) & (numbers < np.inf)).all() else None


def _decimal_marks(texts: pa.Array) -> set[str]:
    """The marks that some text can only mean as a decimal one."""
    if (large := _large_numbers(texts)) is not None and (large % 1).any():
        return {"."}
    marks = set()
    for mark, other in (".,", ",."):
        fraction = rf"-?(\d*|\d{{1,3}}([{other} ']\d{{3}})+)[{mark}]\d+(e[+-]?\d+)?"
        if not fully_match(texts.filter(fully_match(texts, fraction)), TWO_WAYS).all():
            marks.add(mark)
    return marks
