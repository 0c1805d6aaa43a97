"""Refusing a column that bears on the load, by its name or its first values, but is not read."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from loratwin.core.errors import InputError
from loratwin.core.tables.numerals import parse_number
from loratwin.core.tables.table import NOTHING, Table
from loratwin.core.traces.columns import Rows, role_of

_REQUESTS = r"(req|request|call|query|querie|hit|invocation|arrival)s?"
# By what a column tells. Each is matched against the last part of its key.
_NAMES = {
    "rate": rf"(.*_)?([rq]p[smh]|freq(uency)?|{_REQUESTS}_?(rate|per_.+|/.+))(_.*)?"
    r"|((peak|max|min|median|p\d+|total|target|offered)_)?(rate|load)(_(peak|max|p\d+|hz|per_.+))?",
    "count": rf"(n|num|nb|no|number|total)_?(of_)?{_REQUESTS}|{_REQUESTS}_?(count|cnt|total|sum)"
    r"|n|best_of|hits|queries|weight|multiplicity|sampl(e|ing)_(rate|weight|interval|ratio)",
    "cached_tokens": r".*(cach|reuse).*(tok|len).*|.*(tok|len).*(cach|reuse).*|cached",
    "prompt_tokens": r"(?!.*(out|compl|gen|resp|decode))(.*(tok|len|size|isl|words|chars).*"
    r"|(.*_)?(prompts?|inputs?|in|context)(_.*)?)",
    "output_tokens": r"(?!.*(prompt|input|context))(.*(tok|len|size|osl|words|chars).*"
    r"|(.*_)?(outputs?|out|completions?|responses?)(_.*)?)",
}
_NOT_OF_THE_LOAD = r".*(limit|quota|remaining|cost|price|spend|tokenizer).*"
_VALUES = {
    "rate": r"([\d.,]+ *)?([rq]p[smh]|(req(uest)?s?)? *(/|per )(s|sec|second|min|minute|h|hour))",
    "instance": r"https?://[^/]+(/v1/?)?|[\w.-]+:\d{4,5}"
    r"|.*(vllm|pod|server|replica|node|host|gpu|worker|engine|instance)[\w.-]*\d[\w.-]*",
}
_MEANINGS = {
    "rate": "a rate of requests, or its unit",
    "count": "how many requests a row stands for",
    "cached_tokens": "cached tokens",
    "prompt_tokens": "a length",
    "output_tokens": "a length",
    "instance": "which server a row is of",
}
_MOST_SERVERS_SHARE = 0.25
# Totals that exceed their parts by this share count something else too.
_UNCOUNTED_SHARE = 0.05


def require_all_read(rows: Rows, ignored: Collection[str], needs_servers: bool) -> None:
    """Only a calibration `needs_servers`. To others, all the servers' traffic is one."""
    for table, keys in rows.keys.items():
        used = {key for its in keys.values() for key in its}
        for key in table.keys:
            if key in used or key in ignored or role_of(key):
                continue
            for role in _roles_told_by(table, key, keys):
                if role != "instance" or needs_servers:
                    raise InputError(
                        f"{table.name} has the column {key!r}, which seems to give "
                        f"{_MEANINGS[role]} and is not read. Give --columns {role}={key} to use "
                        f"it, or --ignore {key} if it does not bear on the load."
                    )
        _require_whole_total(table, keys, ignored)


def _roles_told_by(table: Table, key: str, keys: dict[str, list[str]]) -> Iterator[str]:
    """A role that has its column already is not told again, as by `total_tokens`."""
    name = key.rpartition(".")[2]
    cells = [cell for cell in table.sample.get(key, ()) if cell.lower() not in NOTHING]
    numbers = set(_numbers(cells))
    for role, pattern in _NAMES.items():
        is_open = role not in keys and (role != "count" or "rate" not in keys)
        is_telling = numbers - {0, 1} if role in ("count", "cached_tokens") else numbers
        is_named = re.fullmatch(pattern, name) and not re.fullmatch(_NOT_OF_THE_LOAD, key)
        if is_open and is_telling and is_named:
            yield role
    for role, pattern in _VALUES.items():
        if cells and all(re.fullmatch(pattern, cell.lower()) for cell in cells):
            distinct = len(set(cells))
            names_servers = role not in keys and 1 < distinct <= _MOST_SERVERS_SHARE * len(cells)
            is_usual_unit = not any(re.search(r"\d|m|h", cell.lower()) for cell in cells)
            if names_servers if role == "instance" else not is_usual_unit:
                yield role


def _require_whole_total(
    table: Table, keys: dict[str, list[str]], ignored: Collection[str]
) -> None:
    """A total above all the counts that are read shows tokens under a name that is not known."""
    parts = [key for role in keys if role.endswith("tokens") for key in keys[role]]
    counts = [_numbers(table.sample.get(key, ())) for key in parts]
    for key in table.keys:
        if key not in ignored and re.search(r"(^|\.)total_?token(s|_?count)$", key):
            totals = _numbers(table.sample.get(key, ()))
            is_whole = "rate" not in keys and sum(map(len, counts)) >= 2 * len(totals)
            if is_whole and sum(totals) > (1 + _UNCOUNTED_SHARE) * sum(map(sum, counts)):
                raise InputError(
                    f"{table.name}: {key} is more than {' and '.join(parts)} together, so another "
                    "column has tokens too. Name it with --columns reasoning_tokens=NAME or "
                    f"cached_tokens=NAME, or give --ignore {key}."
                )


def _numbers(cells: Collection[str]) -> list[float]:
    numbers = []
    for cell in cells:
        with suppress(ValueError):
            numbers.append(parse_number(cell))
    return numbers
