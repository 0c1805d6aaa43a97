"""Which adapter each row names, which names mean the base model, and which rows are wanted."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.estimate.built_in import built_in
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.table import NOTHING, Column
from loratwin.core.traces.columns import Rows, require_plain_names
from loratwin.core.traces.layouts import PROVIDER_PREFIXES
from loratwin.core.workload import BASE_MODEL
from loratwin.core.workload.requests import MAX_RANK

MAX_PLANNED_ADAPTERS = 20_000
_MAX_DISTINCT_NAMES = 50 * MAX_PLANNED_ADAPTERS


@dataclass(frozen=True)
class Naming:
    base_model: str
    listed: Mapping[str, float]  # by --adapters, with their ranks
    only: Sequence[str] = ()
    exclude: Sequence[str] = ()
    aliases: Sequence[str] = ()  # of the base model

    def means_base_model(self, name: str) -> bool:
        model = self.base_model.lower()
        words = (*NOTHING, "false", model, model.rpartition("/")[2], *self.aliases)
        spellings = {name, name.lower(), (built_in(name) or [name])[0].lower()}
        return not spellings.isdisjoint(words) and name not in self.listed

    def ranks_of(self, names: Sequence[str], logged: NDArray) -> NDArray:
        return np.nan_to_num(list(map(self.listed.get, names, logged)))

    def is_wanted(self, name: str) -> bool:
        return (not self.only or _matches(name, self.only)) and not _matches(name, self.exclude)


class Named(NamedTuple):
    adapter: NDArray[np.int32]  # for each row
    names: tuple[str, ...]
    ranks: NDArray[np.float64]  # NaN where the rows give none
    notes: list[str]


def unwanted_rows(rows: Rows, naming: Naming) -> dict[str, NDArray[np.bool_]]:
    """By reason. A pattern may fit a row's adapter or its model."""
    if not (naming.only or naming.exclude):
        return {}
    roles = [role for role in ("adapter", "model") if role in rows]
    if not roles:
        raise InputError(
            f"{rows.name} names no model for --only or --except. Give --columns adapter=NAME."
        )
    is_chosen, is_excepted = np.zeros((2, len(rows)), bool)
    for column in (each for role in roles for each in rows.each(role)):
        codes, names = _codes(column)
        for matched, patterns in ((is_chosen, naming.only), (is_excepted, naming.exclude)):
            matched |= np.array([_matches(name, patterns) for name in names])[codes]
    reasons = {"not matched by --only": ~is_chosen} if naming.only else {}
    return reasons | {"matched by --except": is_excepted}


def read_names(rows: Rows, is_kept: NDArray, numbers: NumberReader, naming: Naming) -> Named:
    """The adapter of each kept row. Names are in alphabetical order."""
    column = name_column(rows).where(is_kept)
    require_plain_names(column)
    codes, texts = _codes(column)
    if "adapter" not in rows:
        texts = [text if text in naming.listed else _without_provider(text) for text in texts]
    ranks = dict.fromkeys(texts, np.nan)
    if "rank" in rows:
        row_ranks = numbers.whole(rows["rank"].where(is_kept), 0, MAX_RANK)
        highest = np.full(len(texts), np.nan)
        np.fmax.at(highest, codes, np.where(row_ranks > 0, row_ranks, np.nan))  # 0: the base model
        for text, rank in zip(texts, highest, strict=True):
            ranks[text] = np.fmax(ranks[text], rank)
    of_base = [t for t in ranks if not t or (naming.means_base_model(t) and np.isnan(ranks[t]))]
    names = sorted(set(ranks) - set(of_base))
    number_of = {name: number for number, name in enumerate(names)}
    adapter = np.array([number_of.get(text, BASE_MODEL) for text in texts], np.int32)[codes]
    notes = _notes(rows, is_kept, list(filter(None, of_base))) + _look_alike_notes(names)
    return Named(adapter, tuple(names), np.array([ranks[name] for name in names]), notes)


def names_without_requests(
    rows: Rows, is_left_out: NDArray, used: Collection[str], naming: Naming
) -> list[str]:
    """Names that only failed or empty rows have, such as a client's typing mistakes."""
    known = {*used, *naming.listed}
    texts = _codes(name_column(rows).where(is_left_out))[1]
    new = [text for text in texts if known.isdisjoint((text, _without_provider(text)))]
    return sorted(text for text in new if not naming.means_base_model(text))


def name_column(rows: Rows) -> Column:
    """The adapters' own column, or else the model's: vLLM serves each adapter as a model."""
    return Column.of(
        {table: keys.get("adapter", keys.get("model", [])) for table, keys in rows.keys.items()}
    )


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(repr(name[:60]) for name in names[:5]) + more


def _notes(rows: Rows, is_kept: NDArray, of_base: list[str]) -> list[str]:
    notes = []
    if of_base:
        verb = "is" if len(of_base) == 1 else "are"
        notes.append(f"{some_of(of_base)} {verb} taken to be the base model.")
    unnamed = [
        table.name for table, keys in rows.keys.items() if not {"adapter", "model"} & set(keys)
    ]
    if 0 < len(unnamed) < len(rows.keys):
        notes.append(f"The base model gets all of {some_of(unnamed)}, where no adapter is named.")
    if "adapter" in rows and "model" in rows and rows.keys_of("model") != ["name"]:
        models = sorted(filter(None, _codes(rows["model"].where(is_kept))[1]))
        if len(models) > 1:
            notes.append(f"The models {some_of(models)} are all planned as one; see --only.")
    return notes


def _look_alike_notes(names: list[str]) -> list[str]:
    """vLLM tells such names apart, but they are more often one name typed in two ways."""
    first_with: dict[str, str] = {}
    for name in names:
        first = first_with.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if first != name:
            return [
                f"Names that only look alike, such as {first!r} and {name!r}, are two adapters."
            ]
    return []


def _codes(column: Column) -> tuple[NDArray[np.int32], list[str]]:
    found = column.codes(_MAX_DISTINCT_NAMES)
    if found is None:
        raise column.refuse_cell(
            0,
            f", one of far more names than the limit of {MAX_PLANNED_ADAPTERS:,} adapters. "
            "Give their column with --columns adapter=NAME.",
        )
    return found


def _without_provider(name: str) -> str:
    prefix = next((prefix for prefix in PROVIDER_PREFIXES if name.startswith(prefix)), "")
    return name.removeprefix(prefix)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    spellings = {name.lower(), _without_provider(name).lower()}
    parts = [part.strip().lower() for whole in patterns for part in (whole, *whole.split(","))]
    return any(text == part or fnmatchcase(text, part) for text in spellings for part in parts)
