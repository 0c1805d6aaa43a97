"""Which column plays which role, by its name or by the user's `--columns`."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.tables.read import read_tables
from loratwin.core.tables.source import Source
from loratwin.core.tables.table import Column, Table, column_key
from loratwin.core.traces.layouts import ADAPTER_WORDS, LAYOUTS, MEAN_WORDS, NAMES, Layout

NO_COLUMN = "-"  # `--columns rate=-` says that no column has that role
# Where records spell these differently, each takes the first that it has.
_FROM_SEVERAL_KEYS = ("model", "prompt_tokens", "output_tokens", "cached_tokens")
# Any one of several columns may mark a failure, or tell two servers apart.
_FROM_EVERY_KEY = ("status", "errors", "instance")
_MAIN_ROLES = ("time", "adapter", "prompt_tokens", "output_tokens")
_MAY_BE_MEANS = ("rate", "prompt_tokens", "output_tokens", "cached_tokens")
_MAX_NAME_LETTERS, _LAST = 1000, 1000


@dataclass(frozen=True)
class Rows:
    """The rows of some tables, by role."""

    keys: dict[Table, dict[str, list[str]]]
    notes: list[str]
    mapped: Collection[str] = ()  # the keys that the user named

    def __len__(self) -> int:
        return sum(map(len, self.keys))

    def __contains__(self, role: str) -> bool:
        return any(role in keys for keys in self.keys.values())

    def __getitem__(self, role: str) -> Column:
        return Column.of({table: keys.get(role, []) for table, keys in self.keys.items()})

    @property
    def name(self) -> str:
        first, *more = self.keys
        return first.name + (f" (with {len(more):,} more)" if more else "")

    def keys_of(self, role: str) -> list[str]:
        return list(dict.fromkeys(key for keys in self.keys.values() for key in keys.get(role, [])))

    def each(self, role: str) -> list[Column]:
        """A column for each key that has the role."""
        return [Column.of({table: [key] for table in self.keys}) for key in self.keys_of(role)]

    def describe(self) -> dict[str, str]:
        """The keys that give a request its time, adapter and lengths."""
        keys = {role: self.keys_of(role) for role in _MAIN_ROLES}
        keys["adapter"] = keys["adapter"] or self.keys_of("model")
        return {role: " or ".join(keys[role]) for role in keys if keys[role]}

    def ignored_keys(self, used_roles: Sequence[str]) -> tuple[str, ...]:
        used = {key for role in used_roles for key in self.keys_of(role)}
        every = dict.fromkeys(key for table in self.keys for key in table.keys)
        return tuple(key for key in every if key not in used)


def parse_mapping(text: str) -> dict[str, str]:
    """From `time=ts,adapter=model name`."""
    mapping = {}
    for pair in filter(str.strip, text.split(",")):
        role, _, name = pair.partition("=")
        if column_key(role) not in NAMES or not name.strip():
            raise InputError(
                f"--columns has {pair!r}. Write ROLE=COLUMN, with roles from: {', '.join(NAMES)}."
            )
        mapping[column_key(role)] = name
    return mapping


def read_rows(
    paths: Sequence[str | Path | Source],
    needs: Callable[[dict[str, list[str]]], Sequence[str]],
    mapping: dict[str, str],
    encoding: str | None,
    report: Callable[[str], None] = lambda _: None,
    unread_roles: Sequence[str] = (),
    ignored: Collection[str] = (),
) -> Rows:
    """`needs` gives the roles that a table must have, from those that it has."""
    chosen = {role: column_key(name) for role, name in mapping.items() if name.strip() != NO_COLUMN}

    def is_known(key: str) -> bool:
        role = None if key in ignored else role_of(key)
        return key in chosen.values() or role not in (None, *unread_roles)

    def roles_of(table: Table) -> dict[str, list[str]]:
        for role, key in chosen.items():
            if role not in NAMES or key not in table.keys:
                raise InputError(
                    f"{table.name} has no column {key!r} for {role}. {table.list_keys()}"
                )
        found = _by_role([key for key in table.keys if key not in (*chosen.values(), *ignored)])
        keys = {role: found[role] for role in found if role not in (*mapping, *unread_roles)}
        keys |= {role: [key] for role, key in chosen.items()}
        if missing := [role for role in needs(keys) if role not in keys]:
            raise InputError(
                f"{table.name} has no column for {' or '.join(missing)}. {table.list_keys()} "
                f"Rename one, or map a log's with --columns {missing[0]}=NAME."
            )
        return keys

    tables, notes = read_tables(paths, is_known, roles_of, encoding=encoding, report=report)
    return Rows({table: roles_of(table) for table in tables}, notes, list(chosen.values()))


def role_of(key: str) -> str | None:
    return (_role_of(key) or [None])[0]


def layout_of(table: Table) -> Layout:
    def has(name: str) -> bool:
        return any(_is_named(key, name) for key in table.keys)

    return next(layout for layout in LAYOUTS if all(map(has, layout.told_by.split())))


def require_plain_names(column: Column) -> None:
    """Names go into commands and pages, so they are short and printable."""
    is_bad = column.matches(rf".*[\x00-\x1f\x7f-\x9f].*|.{{{_MAX_NAME_LETTERS}}}.+")
    column.require(~is_bad, ", which is too long or holds a control character. Rename it.")
    is_no_name = column.matches(r'#(REF!|VALUE!|NAME\?|DIV/0!)|[\[{]".*')
    column.require(~is_no_name, ", a formula's error or a JSON list or object. Give one name.")


def _by_role(keys: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for (role, place), key in sorted((its, key) for key in keys if (its := _role_of(key))):
        # A bare `name` may be a span's or a user's, so it counts only where nothing else does.
        is_fallback = role in _FROM_SEVERAL_KEYS and key != "name" and place < _LAST
        # An id beside an empty name is no other spelling: it is often 0 for the base model.
        is_fallback |= role == "adapter" and key.endswith("name")
        if role not in found or is_fallback or role in _FROM_EVERY_KEY:
            found.setdefault(role, []).append(key)
    if names := found.get("adapter"):  # an object comes after the name within it
        names.sort(key=lambda key: f"{key}.name" in keys)
    return found


@lru_cache(4096)
def _role_of(key: str) -> tuple[str, int] | None:
    """The role, and how far down its list of names the key is."""
    for role, names in NAMES.items():
        for place, name in enumerate(names):
            if _is_named(key, name):
                return role, place
    if re.fullmatch(ADAPTER_WORDS, key.replace("_", "")):
        return "adapter", len(NAMES["adapter"])
    if (bare := re.sub(MEAN_WORDS, "", key)) != key and role_of(bare) in _MAY_BE_MEANS:
        return str(role_of(bare)), _LAST
    return None


def _is_named(key: str, name: str) -> bool:
    key, name = key.replace("_", ""), name.replace("_", "")
    return key == name or ("." in name and key.endswith(f".{name}"))
