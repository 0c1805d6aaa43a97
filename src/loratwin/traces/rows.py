"""The requests of a log, or those drawn from a table of rates. Ranks are NaN where not given."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.errors import InputError
from loratwin.profile import Profile
from loratwin.traces import cells, columns
from loratwin.traces.log import TrafficLog
from loratwin.traces.tables import MAX_ROWS, Table
from loratwin.traces.times import read_times
from loratwin.workload import Requests
from loratwin.workload.requests import MAX_RANK, MAX_TOKENS
from loratwin.workload.synthetic import MAX_RATE_PER_S

MAX_SPAN_S = 366 * 86_400
DRAWN_SPAN_S = 600.0
_LEAST_DRAWN_REQUESTS = 2000
_SECONDS_PER_RATE = {"rate_per_min": 60, "rate_per_hour": 3600}
_FAILED = r"fail.*|error.*|cancel.*|abort.*|timeout|[45]\d\d(\.0)?"


def logged_requests(table: Table, keys: dict[str, str], time_unit: str | None) -> TrafficLog:
    columns.require(table, keys, "time", "prompt_tokens", "output_tokens")
    rows = _read_roles(table, keys)
    prompt, output = (
        cells.whole_numbers(table, rows[role], 0, MAX_TOKENS)
        for role in ("prompt_tokens", "output_tokens")
    )
    is_kept, left_out = np.ones(len(rows), bool), {}
    for reason, is_out in _reasons_to_leave_out(rows, prompt, output).items():
        if count := int((is_kept & is_out).sum()):
            left_out[reason] = count
        is_kept &= ~is_out
    if is_kept.sum() < 2:
        raise InputError(f"{table.path} has under 2 usable requests. Give a longer log.")
    adapter, names, ranks = _adapters(table, rows)
    unit = time_unit or columns.implied_time_unit(table, keys["time"])
    times = read_times(table, rows["time"][is_kept], unit)
    last_s = float(times.seconds.max())
    if not 1e-3 <= last_s <= MAX_SPAN_S:
        first, last = rows.index[is_kept][[times.seconds.argmin(), times.seconds.argmax()]]
        raise InputError(
            f"{table.path} spans {last_s:,.6g} s, from {table.row_noun} {first} to {last}. "
            "A log must span some time, and under a year: check those times, and --time-unit."
        )
    lengths = (tokens[is_kept].astype(np.int32) for tokens in (prompt, output))
    requests = Requests(times.seconds, adapter[is_kept], *lengths)
    return TrafficLog(
        requests=requests.take(np.argsort(times.seconds, kind="stable")),
        names=names,
        ranks=ranks,
        # One mean gap more, so that the last request does not meet the first of the next lap.
        span_s=last_s * len(times.seconds) / (len(times.seconds) - 1),
        started_at=times.started_at,
        source=columns.format_name(table),
        left_out=left_out,
        notes=(times.note,),
    )


def drawn_requests(table: Table, keys: dict[str, str], profile: Profile) -> TrafficLog:
    columns.require(table, keys, "adapter", "rate")
    rows = _read_roles(table, keys)
    adapter, names, ranks = _adapters(table, rows)
    rates = cells.real_numbers(table, rows["rate"], MAX_RATE_PER_S)
    rates /= _SECONDS_PER_RATE.get(keys["rate"], 1)
    cells.refuse_total_row(table, rows["adapter"], rates)
    if np.isnan(rates).any():
        raise table.refuse(rows.index[np.isnan(rates).argmax()], "the rate is empty. Give one.")
    if (is_repeat := pd.Series(adapter).duplicated()).any():
        raise table.refuse(rows.index[is_repeat.argmax()], "the adapter is listed twice. Sum them.")
    if not 1e-4 <= rates.sum() <= MAX_ROWS / DRAWN_SPAN_S:
        raise InputError(
            f"{table.path}: the rates add up to {rates.sum():g} a second. "
            f"Give from 0.0001 to {MAX_ROWS / DRAWN_SPAN_S:,.0f} in all."
        )
    span_s = max(DRAWN_SPAN_S, min(86_400, _LEAST_DRAWN_REQUESTS / rates.sum()))
    generator = np.random.Generator(np.random.SFC64(0))
    counts = (rates * span_s + generator.random(len(rates))).astype(int)
    row = generator.permutation(np.repeat(np.arange(len(rates)), counts))
    arrival_s = np.sort(generator.random(len(row))) * span_s
    prompt, output = _drawn_lengths(table, rows, row, profile, generator)
    given = "prompt_tokens" in keys or "output_tokens" in keys
    log = TrafficLog(Requests(arrival_s, adapter[row], prompt, output), names, ranks, span_s)
    means = "the table's means" if given else "the profile's means"
    note = f"Arrivals are drawn as Poisson, and lengths with ShareGPT's spread around {means}."
    return replace(log, is_drawn=True, source="a table of rates", notes=(note,))


def _read_roles(table: Table, keys: dict[str, str]) -> pd.DataFrame:
    """The columns by role, without blank rows."""
    rows = table.read(list(dict.fromkeys(keys.values())))
    rows = pd.DataFrame({role: rows[key] for role, key in keys.items()})
    return rows[~np.logical_and.reduce([cells.is_blank(rows[role]) for role in rows])]


def _reasons_to_leave_out(rows: pd.DataFrame, prompt: NDArray, output: NDArray) -> dict:
    def matches(role: str, pattern: str) -> NDArray:
        if role not in rows:
            return np.zeros(len(rows), bool)
        text = rows[role].astype(str).str.lower()
        return text.str.fullmatch(pattern, na=False).to_numpy(bool) & ~cells.is_blank(rows[role])

    return {
        "marked as failed": matches("status", _FAILED) | matches("errors", r"(?s).+"),
        "answered from a cache": matches("cache_hit", "true|1"),
        "with no prompt or no output tokens": ~((prompt > 0) & (output > 0)),
        "without a time": cells.is_blank(rows["time"]),
    }


def _adapters(table: Table, rows: pd.DataFrame) -> tuple[NDArray, tuple[str, ...], NDArray]:
    """Each row's adapter, and the names in order with their ranks. Rank 0 is for the base model."""
    if "adapter" not in rows:
        return np.full(len(rows), -1, np.int32), (), np.empty(0)
    codes, names = cells.distinct_texts(table, rows["adapter"])
    places = np.append(np.argsort(np.argsort(np.array(names, object))), -1).astype(np.int32)
    adapter, ranks = places[codes], np.full(len(names) + 1, np.nan)
    if "rank" in rows:
        row_ranks = cells.whole_numbers(table, rows["rank"], 0, MAX_RANK)
        np.fmax.at(ranks, adapter, np.where(row_ranks > 0, row_ranks, np.nan))
    return adapter, tuple(sorted(names)), ranks[:-1]


def _drawn_lengths(
    table: Table, rows: pd.DataFrame, row: NDArray, profile: Profile, generator: np.random.Generator
) -> tuple[NDArray, NDArray]:
    pool = profile.lengths
    cards = generator.integers(len(pool.prompt_tokens), size=len(row))
    drawn, means = [], []
    for role in ("prompt_tokens", "output_tokens"):
        tokens = getattr(pool, role)
        mean = np.full(len(rows), np.nan)
        if role in rows:
            mean = cells.real_numbers(table, rows[role], MAX_TOKENS)
        means.append(np.nan_to_num(mean, nan=tokens.mean())[row])
        drawn.append(tokens[cards] * means[-1] / tokens.mean())
    # The spread alone must not make a request too long for the model.
    most_tokens = np.maximum(profile.engine.max_model_len - 2, sum(means))
    shrink = np.minimum(1, most_tokens / np.maximum(1, sum(drawn)))
    prompt, output = (np.clip(np.rint(each * shrink), 1, MAX_TOKENS) for each in drawn)
    return prompt.astype(np.int32), output.astype(np.int32)
