"""Adapters' ranks and places, from a table or from a folder of PEFT adapters."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loratwin.errors import InputError, require_whole
from loratwin.files import MAX_DOCUMENT_BYTES, read_bytes
from loratwin.tables.numbers import NumberReader
from loratwin.traces.columns import read_rows, require_plain_names
from loratwin.traces.names import name_column
from loratwin.traces.rates import refuse_total_row
from loratwin.workload.requests import MAX_ADAPTERS, MAX_RANK

_CONFIG_NAME = "adapter_config.json"
_DEEPEST_FOLDER = 3
# Initialisations that leave the base model's weights alone, unlike PiSSA's.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
# Keys of a PEFT config that vLLM accepts only when unset, or with these values.
_ACCEPTED: dict[str, Callable[[Any], bool]] = {
    "peft_type": lambda value: str(value).upper() == "LORA",
    "bias": lambda value: value == "none",
    "modules_to_save": lambda value: (
        isinstance(value, list) and all(name in ("classifier", "score") for name in value)
    ),
    "init_lora_weights": lambda value: not isinstance(value, str) or value.lower() in _PLAIN_INITS,
    **dict.fromkeys(("use_dora", "lora_bias", "use_qalora", "use_bdlora"), lambda _: False),
    **dict.fromkeys(("alora_invocation_tokens", "layer_replication"), lambda _: False),
}


class KnownAdapter(NamedTuple):
    rank: int
    path: Path | None = None
    base_model: str = ""
    rejected_for: str = ""  # the key and value that vLLM would reject


def read_adapters(
    path: Path, encoding: str | None = None
) -> tuple[dict[str, KnownAdapter], list[str]]:
    """The adapters by name, and what was assumed in reading them."""
    if path.name == _CONFIG_NAME:
        path = path.parent
    adapters, notes = (_from_folder(path), []) if path.is_dir() else _from_table(path, encoding)
    if not adapters:
        raise InputError(
            f"{path} holds no adapter. Give a table of adapter and rank, or a folder whose "
            f"subfolders each have an {_CONFIG_NAME}."
        )
    return adapters, notes


def require_servable(adapters: dict[str, KnownAdapter]) -> None:
    rejected = [
        f"{name!r} ({Path(adapter.path or '', _CONFIG_NAME)} has {adapter.rejected_for})"
        for name, adapter in adapters.items()
        if adapter.rejected_for
    ]
    if rejected:
        more = f", and {len(rejected) - 20:,} more" if len(rejected) > 20 else ""
        which = "this adapter" if len(rejected) == 1 else "these adapters"
        raise InputError(
            f"vLLM would not start with {which}: "
            f"{'; '.join(rejected[:20])}{more}. Convert each to plain LoRA, or leave it out "
            "with --except NAME."
        )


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
        if rejected_for := _first_rejected(config):
            return KnownAdapter(1, path.parent.absolute(), rejected_for=rejected_for)
        ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
    except InputError:
        raise
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f'{path} is not JSON with a rank "r". Mend or move it.') from error
    for rank in ranks:
        require_whole(f"{path}: r", rank, 1, MAX_RANK)
    base_model = str(config.get("base_model_name_or_path") or "")
    return KnownAdapter(max(ranks), path.parent.absolute(), base_model)


def _first_rejected(config: dict) -> str:
    """The key and value for which vLLM refuses to load the adapter, if any."""
    for key, is_accepted in _ACCEPTED.items():
        if config.get(key) and not is_accepted(config[key]):
            return f'"{key}": {json.dumps(config[key])[:60]}'
    return ""


def _from_table(path: Path, encoding: str | None) -> tuple[dict[str, KnownAdapter], list[str]]:
    def needs(keys: dict[str, list[str]]) -> list[str]:
        return ["model" if "model" in keys else "adapter", "rank"]

    rows = read_rows([path], needs, {}, encoding)
    names = name_column(rows)
    require_plain_names(names)
    require_plain_names(rows["path"])
    if len(rows) > MAX_ADAPTERS:
        raise InputError(f"{path} is over the limit of {MAX_ADAPTERS:,} rows. List fewer adapters.")
    ranks = NumberReader([rows["rank"]]).whole(rows["rank"], 1, MAX_RANK)
    refuse_total_row(names, ranks)
    places = np.where(rows["path"].is_empty(), "", rows["path"].texts())
    adapters: dict[str, KnownAdapter] = {}
    for row, (name, rank, place) in enumerate(zip(names.texts(), ranks, places, strict=True)):
        if not name or np.isnan(rank):
            raise names.refuse(row, "an adapter needs both a name and a rank. Fill in the other.")
        adapter = KnownAdapter(int(rank), Path(place) if place else None)
        # The weights may be on this machine, or only on the server.
        if place and os.path.isfile(config := Path(place, _CONFIG_NAME)):  # noqa: PTH113
            found = _from_config(config)
            adapter = found._replace(rank=max(found.rank, adapter.rank), path=adapter.path)
        if adapters.setdefault(name, adapter) != adapter:
            raise names.refuse(row, f"{name!r} is listed twice, differently. Remove one.")
    return adapters, rows.notes
