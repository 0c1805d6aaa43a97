"""From an operator's files to one `TrafficLog`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from loratwin.csvfile import column_key
from loratwin.errors import InputError, require_between, require_whole
from loratwin.profile import Profile
from loratwin.traces.adapters import KnownAdapter, read_adapters
from loratwin.traces.columns import KNOWN_KEYS, find_columns
from loratwin.traces.log import TrafficLog
from loratwin.traces.rows import drawn_requests, logged_requests
from loratwin.traces.tables import open_table
from loratwin.workload import BASE_MODEL
from loratwin.workload.requests import MAX_RANK

MAX_PLANNED_ADAPTERS = 20_000
ASSUMED_RANK = 16  # vLLM's default --max-lora-rank


def read_traffic(
    path: str | Path,
    profile: Profile,
    adapters: str | Path | None = None,
    columns: dict[str, str] | None = None,
    time_unit: str | None = None,
    spread: int | None = None,
    zipf: float = 1.0,
    rank: int | None = None,
) -> TrafficLog:
    """Read a request log or a table of rates. The arguments are `loratwin plan`'s flags."""
    require_between("--zipf", zipf, 0, 10)
    if rank is not None:
        require_whole("--rank", rank, 1, MAX_RANK)
    if spread is not None:
        require_whole("--spread", spread, 1, MAX_PLANNED_ADAPTERS)
    known = read_adapters(Path(adapters)) if adapters else {}
    table = open_table(Path(path), KNOWN_KEYS | set(map(column_key, (columns or {}).values())))
    keys = find_columns(table, columns or {})
    if "rate" in keys and "time" not in keys:
        log = drawn_requests(table, keys, profile)
    else:
        log = logged_requests(table, keys, time_unit)
    if spread or (known and "adapter" not in keys):
        log = _spread_by_zipf(log, _names_to_spread_over(spread, known), zipf)
    elif not log.names:
        log = _noting(log, "No adapter is named, so the base model gets it all; see --spread.")
    log = _without_base_model(log, profile.model.name, known)
    log = _with_ranks(log, known, rank, adapters or path)
    if len(log.names) > MAX_PLANNED_ADAPTERS:
        raise InputError(
            f"{path} has {len(log.names):,} adapters, over the limit of {MAX_PLANNED_ADAPTERS:,}. "
            "Check which column names them, or plan parts apart."
        )
    return log


def _noting(log: TrafficLog, note: str) -> TrafficLog:
    return replace(log, notes=(*log.notes, note))


def _names_to_spread_over(spread: int | None, known: dict[str, KnownAdapter]) -> list[str]:
    if not known:
        return [f"adapter-{number:0{len(str(spread))}}" for number in range(1, (spread or 0) + 1)]
    if spread and spread > len(known):
        raise InputError(f"--spread is {spread}, but --adapters has {len(known)}. Lower it.")
    return list(known)[:spread]


def _spread_by_zipf(log: TrafficLog, names: list[str], exponent: float) -> TrafficLog:
    weights = np.arange(1, len(names) + 1) ** -float(exponent)
    generator = np.random.Generator(np.random.SFC64(0))
    adapter = generator.choice(len(names), len(log.requests.adapter), p=weights / weights.sum())
    spread = replace(
        log,
        requests=log.requests._replace(adapter=adapter.astype(np.int32)),
        names=tuple(names),
        ranks=np.full(len(names), np.nan),
    )
    law = f"the k-th gets a share proportional to 1/k^{exponent:g}"
    return _noting(spread, f"Requests are dealt to {len(names):,} adapters at random: {law}.")


def _without_base_model(log: TrafficLog, model: str, known: dict[str, KnownAdapter]) -> TrafficLog:
    """A gateway's log names the base model in the same column as the adapters."""
    spellings = (model.lower(), model.lower().rpartition("/")[2])
    is_base = np.array(
        [name.lower() in spellings and name not in known for name in log.names], bool
    )
    is_base &= np.isnan(log.ranks)
    if not is_base.any():
        return log
    places = np.append(np.where(is_base, BASE_MODEL, np.cumsum(~is_base) - 1), BASE_MODEL)
    return replace(
        _noting(log, f"{log.names[is_base.argmax()]!r} is taken to be the base model."),
        requests=log.requests._replace(adapter=places.astype(np.int32)[log.requests.adapter]),
        names=tuple(name for name, out in zip(log.names, is_base, strict=True) if not out),
        ranks=log.ranks[~is_base],
    )


def _with_ranks(
    log: TrafficLog, known: dict[str, KnownAdapter], default: int | None, source: str | Path
) -> TrafficLog:
    """`known` wins over the log, and adds the adapters that have no traffic."""
    ranks = dict(zip(log.names, log.ranks, strict=True))
    ranks |= {name: adapter.rank for name, adapter in known.items()}
    if unranked := [name for name, rank in ranks.items() if np.isnan(rank)]:
        if default is None and len(unranked) < len(ranks):
            raise InputError(
                f"{source} gives no rank for {len(unranked):,} of the adapters, such as "
                f"{unranked[0]!r}. Add them, or give --rank for all such."
            )
        ranks |= dict.fromkeys(unranked, default or ASSUMED_RANK)
        assumed = f"Rank {default or ASSUMED_RANK} is assumed for {len(unranked):,} of the adapters"
        log = _noting(log, f"{assumed}; see --adapters and --rank.")
    return replace(
        log,
        names=tuple(ranks),
        ranks=np.array(list(ranks.values()), np.int32),
        paths={name: adapter.path for name, adapter in known.items() if adapter.path},
        base_models=frozenset(filter(None, (adapter.base_model for adapter in known.values()))),
    )
