"""Adapters' ranks and places, from a table or from a folder of PEFT adapters."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loratwin.core.errors import InputError, require_whole
from loratwin.core.estimate import lora_modules
from loratwin.core.estimate.built_in import built_in
from loratwin.core.estimate.model_files import HUB_ID
from loratwin.core.profile import ModelShape, Profile
from loratwin.core.profile.shapes import decoder_shape
from loratwin.core.storage.files import MAX_DOCUMENT_BYTES, read_bytes
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.traces.columns import read_rows, require_plain_names
from loratwin.core.traces.names import name_column
from loratwin.core.traces.rates import refuse_total_row
from loratwin.core.traces.tiers import tier_name
from loratwin.core.workload.requests import MAX_ADAPTERS, MAX_RANK

_CONFIG_NAME, _WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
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
    rank: int  # 0 if it is not given
    path: Path | None = None
    base_model: str = ""
    modules: frozenset[str] = frozenset()  # that it has weights for, if its files are here
    problem: str = ""  # why vLLM would refuse it or load it to no effect, and the mend
    tokens_per_step: float | None = None
    tier: str | None = None


def read_adapters(
    path: Path, profile: Profile, encoding: str | None = None
) -> tuple[dict[str, KnownAdapter], list[str]]:
    """The adapters by name, and what was assumed in reading them."""
    if path.name == _CONFIG_NAME:
        path = path.parent
    adapters, notes = (
        (_from_folder(path, profile), []) if path.is_dir() else _from_table(path, profile, encoding)
    )
    if not adapters:
        raise InputError(
            f"{path} holds no adapter. Give a table of adapter and rank, or a folder whose "
            f"subfolders each have an {_CONFIG_NAME}."
        )
    return adapters, notes


def require_servable(adapters: dict[str, KnownAdapter]) -> None:
    if rejected := [f"{name!r}: {each.problem}" for name, each in adapters.items() if each.problem]:
        more = f" So for {len(rejected) - 10:,} more." * (len(rejected) > 10)
        raise InputError(
            f"vLLM cannot serve {'. Nor '.join(rejected[:10])}.{more} To plan without an adapter, "
            "give --except NAME."
        )


def adapter_in(folder: Path, profile: Profile) -> KnownAdapter | None:
    """None if its files are not on this machine. They may be only on the server."""
    if not os.path.isfile(path := folder / _CONFIG_NAME):  # noqa: PTH113
        return None
    place = folder.absolute()
    try:
        config = json.loads(read_bytes(path, MAX_DOCUMENT_BYTES))
        if rejected := _first_rejected(config):
            return KnownAdapter(1, place, problem=f"{path} has {rejected}. Make it plain LoRA")
        ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
    except InputError:
        raise
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f'{path} is not JSON with a rank "r". Mend or move it.') from error
    weights, tensors = folder / _WEIGHTS_NAME, None
    if weights.is_file() and (tensors := _tensor_shapes(weights)) is None:
        return KnownAdapter(1, place, problem=f"{weights} is no safetensors file. Fetch it again")
    ranks += [size[0] for name, size in (tensors or {}).items() if _is_shrink(name, size)]
    for rank in ranks:
        require_whole(f"{path}: r", rank, 1, MAX_RANK)
    base_model = str(config.get("base_model_name_or_path") or "")
    modules = _targets(config, profile) if tensors is None else lora_modules.modules_in(tensors)
    problem = ""
    if reason := lora_modules.why_refused(profile, tensors or {}):
        problem = f"{weights} has {reason}. Check --model, or save it without that"
    elif tensors is None and (reason := _other_shape(profile.model, base_model)):
        problem = f"{path} is for {base_model}, whose {reason}. Check --model"
    elif tensors is not None and not modules:
        problem = f"no tensor in {weights} is of a layer of the model, so it has no effect. Mend it"
    elif modules and lora_modules.ignored_modules(profile, modules) == modules:
        names = ", ".join(sorted(modules))
        problem = (
            f"it has no effect, as it changes only {names}. Add those to --lora-target-modules"
        )
    return KnownAdapter(max(ranks), place, base_model, modules, problem)


def _from_folder(root: Path, profile: Profile) -> dict[str, KnownAdapter]:
    """An adapter is named by its folder's path within `root`."""
    adapters = {}
    for name, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        within = folder.relative_to(root)
        subfolders.sort()
        if adapter := adapter_in(folder, profile):
            adapters[within.as_posix() if within.parts else root.resolve().name] = adapter
        if _CONFIG_NAME in files or len(within.parts) == _DEEPEST_FOLDER:
            subfolders.clear()  # those of an adapter are its checkpoints
    return adapters


def _tensor_shapes(path: Path) -> dict[str, list[int]] | None:
    """From the file's header alone, which is JSON after its length."""
    with path.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(size if size <= _MOST_HEADER_BYTES else 0))
            header.pop("__metadata__", None)
            return {name: list(map(int, each["shape"])) for name, each in header.items()}
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
            return None


def _is_shrink(name: str, size: list[int]) -> bool:
    """Its rows are the rank. The experts' may be stacked into one."""
    return name.endswith(".lora_A.weight") and len(size) == 2 and ".experts" not in name


def _targets(config: dict, profile: Profile) -> frozenset[str]:
    """PEFT ignores a target that the model lacks. A pattern is left to the weights to tell."""
    targets = config.get("target_modules")
    names = map(lora_modules.module_of, map(str, targets)) if isinstance(targets, list) else ()
    return frozenset(names).intersection(lora_modules.accepted_modules(profile))


def _other_shape(shape: ModelShape, base_model: str) -> str:
    if not (entry := built_in(base_model)):
        return ""
    own = decoder_shape(entry[1], base_model)
    sizes = (
        size for size in ("layers", "hidden_size") if getattr(own, size) != getattr(shape, size)
    )
    return next((f"{size} differs from that of {shape.name}" for size in sizes), "")


def _place(text: str, table: Path) -> Path:
    """A path starts at the table's folder. A Hub id that is no path there stays as it is."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if path.is_absolute():
        return path
    folders = (table.parent, Path()) if table.is_file() else (Path(),)
    for part in (path, path.parts[0] if path.parts else ""):
        if found := [folder for folder in folders if os.path.exists(folder / part)]:  # noqa: PTH110
            return (found[0] / path).absolute()
    return path if HUB_ID.fullmatch(text) else (folders[0] / path).absolute()


def _first_rejected(config: dict) -> str:
    """The key and value for which vLLM refuses to load the adapter, if any."""
    for key, is_accepted in _ACCEPTED.items():
        if config.get(key) and not is_accepted(config[key]):
            return f'"{key}": {json.dumps(config[key])[:60]}'
    return ""


def _from_table(
    path: Path, profile: Profile, encoding: str | None
) -> tuple[dict[str, KnownAdapter], list[str]]:
    def needs(keys: dict[str, list[str]]) -> list[str]:
        return ["model" if "model" in keys else "adapter", "tier" if "tier" in keys else "rank"]

    rows = read_rows([path], needs, {}, encoding)
    names = name_column(rows)
    require_plain_names(names)
    require_plain_names(rows["path"])
    require_plain_names(rows["tier"])
    if len(rows) > MAX_ADAPTERS:
        raise InputError(f"{path} is over the limit of {MAX_ADAPTERS:,} rows. List fewer adapters.")
    ranks = NumberReader([rows["rank"]]).whole(rows["rank"], 1, MAX_RANK)
    refuse_total_row(names, ranks)
    ranks = ranks if "rank" in rows else np.zeros(len(rows))
    tiers = np.where(rows["tier"].is_empty(), "", rows["tier"].texts())
    places = np.where(rows["path"].is_empty(), "", rows["path"].texts())
    gains = NumberReader([rows["tokens_per_step"]]).any(rows["tokens_per_step"])
    adapters: dict[str, KnownAdapter] = {}
    for row, (name, rank, place) in enumerate(zip(names.texts(), ranks, places, strict=True)):
        if not name or np.isnan(rank):
            raise names.refuse(row, "an adapter needs both a name and a rank. Fill in the other.")
        adapter = KnownAdapter(int(rank), _place(place, path) if place else None)
        if adapter.path and (found := adapter_in(adapter.path, profile)):
            adapter = found._replace(rank=max(found.rank, adapter.rank))
        adapter = adapter._replace(tier=tier_name(tiers[row]) or None)
        if profile.speculation and not np.isnan(gains[row]):
            if not 1 <= gains[row] <= (most := 1 + profile.draft_tokens):
                raise rows["tokens_per_step"].refuse_cell(
                    row, f". Give from 1 to {most}, with these drafts."
                )
            adapter = adapter._replace(tokens_per_step=float(gains[row]))
        if adapters.setdefault(name, adapter) != adapter:
            raise names.refuse(row, f"{name!r} is listed twice, differently. Remove one.")
    return adapters, rows.notes
