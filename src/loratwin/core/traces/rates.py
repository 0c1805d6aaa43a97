"""Requests drawn from a table of rates, which are steady or change over time."""

import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.read import MAX_ROWS
from loratwin.core.tables.table import Column
from loratwin.core.traces.columns import Rows, role_of
from loratwin.core.traces.layouts import LATENCY_ROLES, MEAN_WORDS
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import name_column, read_names
from loratwin.core.traces.requests import KeptRows, Reading, servers_of
from loratwin.core.traces.tiers import read_tiers
from loratwin.core.traces.times import in_order, read_times, time_column
from loratwin.core.units import format_duration
from loratwin.core.workload import Requests
from loratwin.core.workload.requests import MAX_TOKENS
from loratwin.core.workload.synthetic import MAX_RATE_PER_S

DRAWN_SPAN_S = 600.0
_DRAWN_REQUESTS = (2000, 2_000_000)  # the span is stretched or cut to stay between these
_LENGTHS = ("prompt_tokens", "output_tokens")
_USED_ROLES = ("time", "adapter", "model", "instance", "rank", "rate", "cached_tokens", "tier")
_LENGTHS_AT_ONCE = 2**20
# By how the name of the rates' column ends.
_PERIODS_S = {
    ("min", "minute", "rpm", "qpm"): 60,
    ("hour", "/h", "/hr", "rph"): 3600,
    ("per_day", "/day", "rpd"): 86_400,
}


def drawn_requests(
    rows: Rows, numbers: NumberReader, reading: Reading, profile: Profile, beside: TrafficLog | None
) -> TrafficLog:
    """Steady rates `beside` a log take its time, and its lengths where they have none."""
    _require_no_log(rows)
    kept, naming, options = KeptRows(rows, reading), reading.naming, reading.times
    if "time" in rows:
        kept.leave_out_unusable("without a time", rows["time"].is_empty())
        is_quiet = rows["rate"].matches("nan")  # as Prometheus has it, for no requests
        kept.leave_out("without a rate", is_quiet)
        kept.leave_out_unusable("without a rate", rows["rate"].is_empty())
    if not kept.mask.any():
        raise InputError(f"{rows.name} has no usable rate{kept.describe()}. Give at least one.")
    adapter, names, ranks, notes = read_names(rows, kept.mask, numbers, naming)
    rates = _rates_per_s(rows["rate"].where(kept.mask), numbers)
    column = name_column(rows).where(kept.mask)
    series = _series(rows, kept.mask, adapter)
    if len(np.unique(series)) > len(np.unique(adapter)):
        notes.append(
            f"An adapter's rates are summed over {' and '.join(rows.keys_of('instance'))}."
        )
    log = TrafficLog(Requests(*np.empty((4, 0))), names, ranks, 0)  # type: ignore[arg-type]
    if "time" in rows:
        start_s, started_at, note = read_times(
            rows, time_column(rows).where(kept.mask), numbers, options
        )
        held_s = _held_s(column, series, start_s)
        held = f"Each row is a rate that holds for about {format_duration(np.median(held_s))}"
        notes += [note, f"{held}; if each is a request, give --columns rate=-."]
        log = replace(log, started_at=started_at, source="a table of rates over time")
    else:
        refuse_total_row(column, rates)
        _refuse_repeats(column, np.argsort(series, kind="stable"), series)
        span_s = beside.span_s if beside else _steady_span_s(rows, rates)
        start_s, held_s = np.zeros(len(rates)), np.full(len(rates), span_s)
        log = replace(log, is_drawn=True, source="a table of rates")
    if not 2 * (beside is None) <= (expected := rates @ held_s) <= MAX_ROWS:
        raise InputError(
            f"{rows.name}: the rates amount to {expected:,.0f} requests. "
            f"Give a period with from 2 to {MAX_ROWS:,}."
        )
    generator = np.random.Generator(np.random.SFC64(0))
    means = [numbers.real(rows[role].where(kept.mask), MAX_TOKENS) for role in _LENGTHS]
    order = in_order(start_s, adapter, naming.ranks_of(names, ranks), rates, *np.nan_to_num(means))
    row, arrival_s = _drawn_arrivals(rates[order], start_s[order], held_s[order], generator)
    row = order.astype(np.int32)[row]
    spread, whose = ("the log's", "its") if beside else ("ShareGPT's", "the profile's")
    whose = "the table's" if any(role in rows for role in _LENGTHS) else whose
    drawn = f"Arrivals are drawn as Poisson, and lengths with {spread} spread around {whose} means."
    pool = np.array([getattr(beside.requests if beside else profile.lengths, r) for r in _LENGTHS])
    lengths = _drawn_lengths(means, row, pool, profile.engine.max_model_len, generator)
    log = replace(
        log,
        requests=Requests(arrival_s, adapter[row], *lengths),
        span_s=float((start_s + held_s).max()),
        left_out=kept.left_out,
        notes=(drawn, *notes),
        ignored_columns=rows.ignored_keys((*_USED_ROLES, *_LENGTHS)),
        tiers=read_tiers(rows, kept.mask, adapter, names),
    )
    if "cached_tokens" not in rows:
        return log
    if beside:
        return log.noting("The table's cached tokens count as computed.")
    if reading.cached_tokens != "system-prompt":
        return log.noting("Cached tokens count as computed; see --cached-tokens system-prompt.")
    cached = np.nan_to_num(numbers.real(rows["cached_tokens"].where(kept.mask), MAX_TOKENS))
    return log.with_cached_tokens(cached[row].astype(np.int32), reading.cached_tokens)


def _require_no_log(rows: Rows) -> None:
    key = rows.keys_of("rate")[0]
    marks = ("request_id", *LATENCY_ROLES, "hash_ids", "prefix_id")
    for table in rows.keys if "time" in rows and key not in rows.mapped else ():
        if own := [other for other in table.keys if role_of(other) in marks]:
            raise InputError(
                f"{table.name} has {key!r}, as a table of rates does, and {own[0]!r}, as a request "
                f"log does. Give --columns rate={key} for the first, or rate=- for the second."
            )


def refuse_total_row(names: Column, values: NDArray) -> None:
    """A spreadsheet's total would pass for one more adapter."""
    for row in np.flatnonzero(names.matches(r"(grand )?(totals?|sum):?")):
        others = np.nansum(np.delete(values, row))
        if len(values) > 1 and math.isclose(values[row], others, rel_tol=0.01):
            raise names.refuse(int(row), "this row is the total of the others. Remove it.")


def _series(rows: Rows, is_kept: NDArray, adapter: NDArray) -> NDArray:
    """A number for each adapter on each server, since each server's samples stand alone."""
    return np.unique(servers_of(rows, is_kept) << 32 | adapter + 1, return_inverse=True)[1]


def _rates_per_s(column: Column, numbers: NumberReader) -> NDArray[np.float64]:
    def period_s(key: str) -> int:
        key = re.sub(MEAN_WORDS, "", key)
        return next((seconds for ends, seconds in _PERIODS_S.items() if key.endswith(ends)), 1)

    rates = numbers.real(column, MAX_RATE_PER_S)
    if np.isnan(rates).any():
        raise column.refuse(int(np.isnan(rates).argmax()), "the rate is empty. Give one.")
    sizes = [len(chunk.places) for chunk in column.chunks]
    return rates / np.repeat([period_s(chunk.key) for chunk in column.chunks], sizes)


def _refuse_repeats(names: Column, order: NDArray, *keys: NDArray) -> None:
    """`order` sorts the rows by the keys."""
    is_repeat = np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])
    if is_repeat.any():
        problem = "the adapter is listed twice. Sum them."
        if len(keys) > 1:
            problem = (
                "the adapter has two rates at this time. Sum them, or give --columns rate=- if "
                "each row is a request."
            )
        raise names.refuse(order[1:][is_repeat].min(), problem)


def _steady_span_s(rows: Rows, rates: NDArray) -> float:
    if not 1e-4 <= rates.sum() <= MAX_ROWS / DRAWN_SPAN_S:
        raise InputError(
            f"{rows.name}: the rates add up to {rates.sum():g} a second. "
            f"Give from 0.0001 to {MAX_ROWS / DRAWN_SPAN_S:,.0f} in all."
        )
    fewest, most = (requests / rates.sum() for requests in _DRAWN_REQUESTS)
    return float(np.clip(DRAWN_SPAN_S, min(86_400, fewest), most))


def _held_s(names: Column, series: NDArray, start_s: NDArray) -> NDArray[np.float64]:
    """Until the series' next row. Among regular samples, a missing one means no traffic."""
    order = np.lexsort((start_s, series))
    _refuse_repeats(names, order, series, start_s)
    has_next = np.append(np.diff(series[order]) == 0, False)
    gaps_s = np.append(np.diff(start_s[order]), 0)
    known_s = gaps_s[has_next] if has_next.any() else np.diff(np.unique(start_s))
    step_s = np.quantile(known_s, 0.5, method="lower")
    if len(known_s) > 3 and np.isclose(known_s, step_s, rtol=0.1).mean() > 0.7:
        has_next &= gaps_s < 1.5 * step_s
        gaps_s[~has_next] = step_s
    else:  # a schedule, whose last rates hold to its end
        gaps_s[~has_next] = start_s.max() + step_s - start_s[order][~has_next]
    held_s = np.empty(len(order))
    held_s[order] = gaps_s
    return held_s


def _drawn_arrivals(
    rates: NDArray, start_s: NDArray, held_s: NDArray, generator: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Each request's row and time, in order of time."""
    counts = (rates * held_s + generator.random(len(rates))).astype(int)
    row = generator.permutation(np.repeat(np.arange(len(rates), dtype=np.int32), counts))
    arrival_s = np.sort(generator.random(len(row))) * held_s[row] + start_s[row]
    order = np.argsort(arrival_s, kind="stable")
    return row[order], arrival_s[order]


def _drawn_lengths(
    means: list[NDArray], row: NDArray, pool: NDArray, longest: int, generator: np.random.Generator
) -> NDArray[np.int32]:
    """Prompt and output tokens. A row's mean is NaN where that of the `pool` is to be used."""
    pool_means = pool.mean(axis=1, keepdims=True)
    row_means = np.where(np.isnan(means), pool_means, means)
    lengths = np.empty((2, len(row)), np.int32)
    for start in range(0, len(row), _LENGTHS_AT_ONCE):
        part = slice(start, start + _LENGTHS_AT_ONCE)
        mean = row_means[:, row[part]]
        drawn = pool[:, generator.integers(pool.shape[1], size=mean.shape[1])] * mean / pool_means
        # The spread alone must not make a request too long for the model.
        most_tokens = np.maximum(longest - 2, mean.sum(axis=0))
        shrink = np.minimum(1, most_tokens / np.maximum(1, drawn.sum(axis=0)))
        lengths[:, part] = np.clip(np.rint(drawn * shrink), 1, MAX_TOKENS)
    return lengths
