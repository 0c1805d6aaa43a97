"""Adapters' ranks and places, from a table or from a folder of PEFT adapters."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loratwin.errors import InputError, require_whole
from loratwin.files import MAX_DOCUMENT_BYTES, read_bytes
from loratwin.traces import cells, columns
from loratwin.traces.tables import open_table
from loratwin.workload.requests import MAX_RANK

_CONFIG_NAME = "adapter_config.json"
_DEEPEST_FOLDER = 3


class KnownAdapter(NamedTuple):
    rank: int
    path: Path | None = None
    base_model: str = ""


def read_adapters(path: Path) -> dict[str, KnownAdapter]:
    if path.name == _CONFIG_NAME:
        path = path.parent
    adapters = _from_folder(path) if path.is_dir() else _from_table(path)
    if not adapters:
        raise InputError(
            f"{path} holds no adapter. Give a table of adapter and rank, or a folder whose "
            f"subfolders each have an {_CONFIG_NAME}."
        )
    return adapters


def _from_folder(root: Path) -> dict[str, KnownAdapter]:
    """An adapter is named by its folder's path within `root`."""
    adapters = {}
    for name, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        within = folder.relative_to(root)
        subfolders.sort()
        if _CONFIG_NAME in files:
            adapter = within.as_posix() if within.parts else root.resolve().name
            adapters[adapter] = _from_config(folder / _CONFIG_NAME)
        if _CONFIG_NAME in files or len(within.parts) == _DEEPEST_FOLDER:
            subfolders.clear()  # those of an adapter are its checkpoints
    return adapters


def _from_config(path: Path) -> KnownAdapter:
    try:
        config = json.loads(read_bytes(path, MAX_DOCUMENT_BYTES))
        ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
    except InputError:
        raise
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f'{path} is not JSON with a rank "r". Mend or move it.') from error
    for rank in ranks:
        require_whole(f"{path}: r", rank, 1, MAX_RANK)
    base_model = str(config.get("base_model_name_or_path") or "")
    return KnownAdapter(max(ranks), path.parent.absolute(), base_model)


def _from_table(path: Path) -> dict[str, KnownAdapter]:
    table = open_table(path, columns.KNOWN_KEYS)
    keys = columns.find_columns(table, {})
    columns.require(table, keys, "adapter", "rank")
    rows = table.read([keys[role] for role in ("adapter", "rank", "path") if role in keys])
    codes, names = cells.distinct_texts(table, rows[keys["adapter"]])
    ranks = cells.whole_numbers(table, rows[keys["rank"]], 1, MAX_RANK)
    cells.refuse_total_row(table, rows[keys["adapter"]], ranks)
    places = [None] * len(rows)
    if "path" in keys:
        place_codes, texts = cells.distinct_texts(table, rows[keys["path"]])
        places = [None if code < 0 else texts[code] for code in place_codes]  # type: ignore[misc]
    adapters: dict[str, KnownAdapter] = {}
    for row, code, rank, place in zip(rows.index, codes, ranks, places, strict=True):
        if code < 0 and np.isnan(rank):
            continue
        if code < 0 or np.isnan(rank):
            raise table.refuse(row, "an adapter needs both a name and a rank. Fill in the other.")
        adapter = KnownAdapter(int(rank), Path(place) if place else None)
        if adapters.setdefault(names[code], adapter) != adapter:
            raise table.refuse(row, f"{names[code]!r} is listed twice, differently. Remove one.")
    return adapters
