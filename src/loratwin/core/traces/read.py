"""From an operator's files to one `TrafficLog`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.profile import Profile
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.source import find_sources
from loratwin.core.tables.table import Table, column_key
from loratwin.core.traces.adapters import KnownAdapter, read_adapters, require_servable
from loratwin.core.traces.columns import Rows, read_rows, role_of
from loratwin.core.traces.failures import failed_rows
from loratwin.core.traces.layouts import LATENCY_ROLES
from loratwin.core.traces.log import CACHED_TOKENS_READINGS, TrafficLog
from loratwin.core.traces.names import MAX_PLANNED_ADAPTERS, Naming
from loratwin.core.traces.rates import drawn_requests
from loratwin.core.traces.requests import Reading, logged_requests
from loratwin.core.traces.times import SECONDS_PER_UNIT, TimeOptions
from loratwin.core.traces.unread import require_all_read
from loratwin.core.traces.what_if import with_added, within
from loratwin.core.workload.prefixes import has_distinct_prefixes, with_system_prompts
from loratwin.core.workload.requests import MAX_RANK, MAX_TOKENS

ASSUMED_RANK = 16  # vLLM's default --max-lora-rank
_NUMBER_ROLES = ("time", "prompt_tokens", "output_tokens", "rank", "rate", *LATENCY_ROLES)


def read_traffic(
    path: str | Path | Sequence[str | Path],
    profile: Profile,
    adapters: str | Path | None = None,
    columns: dict[str, str] | None = None,
    time_unit: str | None = None,
    spread: int | None = None,
    zipf: float = 1.0,
    rank: int | None = None,
    *,
    encoding: str | None = None,
    time_format: str | None = None,
    only: Sequence[str] = (),
    exclude: Sequence[str] = (),
    exact_times: bool = False,
    shared_prefix: int = 0,
    cached_tokens: str | None = None,
    ignore: Sequence[str] = (),
    skip_unusable: bool = False,
    since: str | None = None,
    until: str | None = None,
    report: Callable[[str], None] = lambda _: None,
    with_latencies: bool = False,
    as_served: bool = False,
    planned: Mapping[str, KnownAdapter] | None = None,
    base_names: Sequence[str] = (),
) -> TrafficLog:
    """Read request logs or tables of rates. The arguments are `loratwin plan`'s flags.

    `planned` are an earlier plan's adapters, which fill in what the files do not say. With
    `as_served`, failed requests are left out, and the servers are told apart.
    """
    require_between("--zipf", zipf, 0, 10)
    require_whole("--shared-prefix", shared_prefix, 0, MAX_TOKENS)
    if rank is not None:
        require_whole("--rank", rank, 1, MAX_RANK)
    if spread is not None:
        require_whole("--spread", spread, 1, MAX_PLANNED_ADAPTERS)
    if time_unit is not None and time_unit not in SECONDS_PER_UNIT:
        units = ", ".join(SECONDS_PER_UNIT)
        raise InputError(f"--time-unit is {time_unit!r}. Give one of: {units}.")
    if cached_tokens not in (None, *CACHED_TOKENS_READINGS):
        readings = " or ".join(CACHED_TOKENS_READINGS)
        raise InputError(f"--cached-tokens is {cached_tokens!r}. Give {readings}.")
    known, notes = read_adapters(Path(adapters), profile, encoding) if adapters else ({}, [])
    planned = planned or {}
    ranks = {name: adapter.rank for name, adapter in known.items()}
    naming = Naming(profile.model.name, ranks, _listed(only), _listed(exclude), base_names)
    require_servable({name: known[name] for name in known if naming.is_wanted(name)})

    ignored = {column_key(name) for each in _listed(ignore) for name in (each, *each.split(","))}
    unread = () if with_latencies else LATENCY_ROLES
    with ExitStack() as scratch:
        sources = find_sources(_listed(path), encoding, scratch)
        read = partial(read_rows, sources, _needed_roles, columns or {}, encoding, report)
        rows = read((*unread, "request_id"), ignored)
        # Ids take as much memory as all else, and serve only to tell retries.
        has_ids = any(role_of(key) == "request_id" for table in rows.keys for key in table.keys)
        if has_ids and not as_served and np.not_equal(*failed_rows(rows)).any():
            del rows
            rows = read(unread, ignored)
    require_all_read(rows, ignored, needs_servers=as_served)
    _refuse_copies(list(rows.keys))
    report("Reading times and lengths")
    times, longest = TimeOptions(time_unit, time_format, exact_times), profile.engine.max_model_len
    cached_tokens = "system-prompt" if shared_prefix else cached_tokens
    reading = Reading(naming, times, longest, cached_tokens, skip_unusable, as_served)
    log = _traffic_of(rows, reading, profile, (since, until))
    log = replace(log, columns=rows.describe(), notes=(*log.notes, *rows.notes, *notes))

    if shared_prefix:
        log = _with_system_prompts(log, shared_prefix)

    logged = set(log.names)
    known = {name: known[name] for name in known if name in logged or naming.is_wanted(name)}
    require_servable(known)
    if spread or (known and "adapter" not in rows and "model" not in rows):
        log = _spread_by_zipf(log, _names_to_spread_over(spread, known), zipf)
    elif not log.names:
        log = log.noting("No adapter is named, so the base model gets it all; see --spread.")
    if not adapters:  # or else that table says which adapters are still wanted
        log = _with_idle(log, filter(naming.is_wanted, planned))
    log = _with_ranks(log, known, planned, rank, adapters or rows.name)
    if len(log.names) > MAX_PLANNED_ADAPTERS:
        raise InputError(
            f"{rows.name} has {len(log.names):,} adapters, over the limit of "
            f"{MAX_PLANNED_ADAPTERS:,}. Check which column names them, or plan parts apart."
        )
    return log


def _listed(values: str | Path | Sequence) -> list:
    return [values] if isinstance(values, str | Path) else list(values)


def _needed_roles(keys: dict[str, list[str]]) -> list[str]:
    if "rate" in keys:
        return [] if "time" in keys or "model" in keys else ["adapter"]
    return ["date" if "date" in keys else "time", "prompt_tokens", "output_tokens"]


def _refuse_copies(tables: list[Table]) -> None:
    """A log beside its packed copy would double the traffic."""
    sizes = Counter(map(len, tables))
    first_with: dict[bytes, Table] = {}
    for table in tables:
        if len(table) > 1 and sizes[len(table)] > 1:
            first = first_with.setdefault(table.digest(), table)
            if first is not table:
                raise InputError(f"{table.name} has the same rows as {first.name}. Give only one.")


def _traffic_of(
    rows: Rows, reading: Reading, profile: Profile, window: tuple[str | None, str | None]
) -> TrafficLog:
    """Tables of steady rates are added to any other traffic."""
    steady = {t: keys for t, keys in rows.keys.items() if "rate" in keys and "time" not in keys}
    others = {table: keys for table, keys in rows.keys.items() if table not in steady}
    if steady and others and not reading.as_served:
        log = _traffic_of(replace(rows, keys=others), reading, profile, window)
        rows = replace(rows, keys=steady)
        return with_added(log, drawn_requests(rows, _numbers_of(rows), reading, profile, log))
    for role in ("rate", "time"):
        having = {role in keys: table.name for table, keys in rows.keys.items()}
        if len(having) > 1:
            raise InputError(
                f"{having[True]} has a column for {role}, and {having[False]} has none. "
                "Give files of one kind."
            )
    if "rate" in rows:
        log = drawn_requests(rows, _numbers_of(rows), reading, profile, None)
    else:
        log = logged_requests(rows, _numbers_of(rows), reading)
    return within(log, *window) if any(window) else log


def _numbers_of(rows: Rows) -> NumberReader:
    return NumberReader(rows[role] for role in _NUMBER_ROLES if role in rows)


def _with_system_prompts(log: TrafficLog, tokens: int) -> TrafficLog:
    instead = "" if log.requests.prefixes is None else ", in place of the log's own prefixes"
    note = f"The first {tokens:,} tokens of each prompt are its adapter's system prompt{instead}."
    return replace(log, requests=with_system_prompts(log.requests, tokens)).noting(note)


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
        tiers={},
        ranks=np.full(len(names), np.nan),
    )
    law = f"the k-th gets a share proportional to 1/k^{exponent:g}"
    if has_distinct_prefixes(log.requests):
        law += ". Adapters share no prefixes, so some of the log's reuse is lost"
    return spread.noting(f"Requests are dealt to {len(names):,} adapters at random: {law}.")


def _with_idle(log: TrafficLog, names: Iterable[str]) -> TrafficLog:
    every = tuple(dict.fromkeys([*log.names, *names]))
    ranks = np.append(log.ranks, np.full(len(every) - len(log.names), np.nan))
    return replace(log, names=every, ranks=ranks)


def _with_ranks(
    log: TrafficLog,
    known: dict[str, KnownAdapter],
    planned: Mapping[str, KnownAdapter],
    default: int | None,
    source: str | Path,
) -> TrafficLog:
    """`known` wins over the log, and adds the adapters that have no traffic. `planned` loses."""
    ranks = dict(zip(log.names, log.ranks, strict=True))
    ranks |= {name: each.rank or ranks.get(name, np.nan) for name, each in known.items()}
    states_some = not np.isnan(list(ranks.values())).all()
    planned = {name: planned[name] for name in ranks if name in planned}
    require_servable({name: each for name, each in planned.items() if name not in known})
    ranks |= {name: each.rank for name, each in planned.items() if np.isnan(ranks[name])}
    if unranked := [name for name, rank in ranks.items() if np.isnan(rank)]:
        if default is None and states_some:
            raise InputError(
                f"{source} gives no rank for {len(unranked):,} of the adapters, such as "
                f"{unranked[0]!r}. Add them, or give --rank for all such."
            )
        ranks |= dict.fromkeys(unranked, default or ASSUMED_RANK)
        assumed = f"Rank {default or ASSUMED_RANK} is assumed for {len(unranked):,} of the adapters"
        why = ", as you gave it" if default else "; see --adapters and --rank"
        log = log.noting(f"{assumed}{why}.")
    return replace(
        log,
        names=tuple(ranks),
        unranked=len(unranked),
        ranks=np.array(list(ranks.values()), np.int32),
        paths={name: each.path for name, each in (*planned.items(), *known.items()) if each.path},
        modules=frozenset().union(*(adapter.modules for adapter in (planned | known).values())),
        tokens_per_step={
            name: each.tokens_per_step
            for name, each in (*planned.items(), *known.items())
            if each.tokens_per_step
        },
        tiers=_tiers_of(planned) | log.tiers | _tiers_of(known),
        base_models=frozenset(filter(None, (adapter.base_model for adapter in known.values()))),
    )


def _tiers_of(adapters: Mapping[str, KnownAdapter]) -> dict[str, frozenset[str]]:
    return {name: frozenset([each.tier]) for name, each in adapters.items() if each.tier}
