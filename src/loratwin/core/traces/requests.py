"""The requests of a log. Every row is used, or counted as left out with its reason."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.traces.columns import Rows, layout_of
from loratwin.core.traces.failures import YES, failed_rows, like_requests, retries
from loratwin.core.traces.latencies import read_latencies
from loratwin.core.traces.layouts import MEAN_WORDS, NAMES
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import (
    Naming,
    name_column,
    names_without_requests,
    read_names,
    some_of,
    unwanted_rows,
)
from loratwin.core.traces.prefixes import with_logged_prefixes
from loratwin.core.traces.tiers import read_tiers
from loratwin.core.traces.times import (
    TimeOptions,
    in_order,
    read_times,
    spread_rounded,
    time_column,
)
from loratwin.core.workload import Requests
from loratwin.core.workload.requests import MAX_TOKENS

_UNSET_DATE = r"(0000-00-00|0001-01-01).*"  # MySQL's, and Go's and .NET's
_MOST_UNUSABLE_SHARE = 0.05
_PARTS = {
    "prompt_tokens": ["cached_tokens", "cache_write_tokens"],
    "output_tokens": ["reasoning_tokens"],
}
# These APIs count the tokens of the first kind of column apart from those of the second.
_COUNTED_APART = (
    (r"cache_?(read|creation|write)_?input_?tokens$", r"input_?tokens$"),
    (r"thoughts_?token_?count$", r"candidates_?token_?count$"),
)
# So does any log in which the part exceeds the whole in this share of the rows.
_EXCEEDING_SHARE = 0.01


class Reading(NamedTuple):
    """How the rows are to be understood."""

    naming: Naming
    times: TimeOptions
    max_model_len: int
    cached_tokens: str | None = None
    skips_unusable: bool = False
    as_served: bool = False  # what the servers did, and not what they were asked to do


class KeptRows:
    """Which rows are used so far, and how many others were left out for each reason."""

    def __init__(self, rows: Rows, reading: Reading) -> None:
        self._name, self._skips_unusable = rows.name, reading.skips_unusable
        self.mask = np.ones(len(rows), bool)
        self.left_out: dict[str, int] = {}
        for reason, is_out in unwanted_rows(rows, reading.naming).items():
            self.leave_out(reason, is_out)

    def leave_out(self, reason: str, is_out: NDArray[np.bool_]) -> None:
        if count := int((self.mask & is_out).sum()):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.mask &= ~is_out

    def leave_out_unusable(self, reason: str, is_out: NDArray[np.bool_]) -> None:
        """They are demand, so only a few may go without the user's word."""
        count, total = (self.mask & is_out).sum(), self.mask.sum()
        if total > count > max(1, _MOST_UNUSABLE_SHARE * total) and not self._skips_unusable:
            raise InputError(
                f"{self._name}: {count:,} of {total:,} rows are {reason}, so the traffic would be "
                "too low. Mend them, or give --skip-unusable to do without."
            )
        self.leave_out(reason, is_out)

    def describe(self) -> str:
        reasons = "; ".join(f"{rows:,} {reason}" for reason, rows in self.left_out.items())
        return f" (left out: {reasons})" if reasons else ""


def logged_requests(rows: Rows, numbers: NumberReader, reading: Reading) -> TrafficLog:
    kept, naming = KeptRows(rows, reading), reading.naming
    is_wanted = kept.mask.copy()
    has_failed = _leave_out_what_is_no_demand(rows, kept, reading)
    _require_single_requests(rows, kept.mask)
    prompt, output, cached = _tokens(rows, kept.mask, numbers)
    has_failed = has_failed[kept.mask]
    if len(prompt) < 2 or not ((prompt > 0) & (output > 0)).any():
        raise InputError(
            f"{rows.name} has under 2 usable requests{kept.describe()}, or none with both counts "
            "of tokens. Give a longer log."
        )
    adapter, names, ranks, notes = read_names(rows, kept.mask, numbers, naming)
    tiers = read_tiers(rows, kept.mask, adapter, names)
    if idle := names_without_requests(rows, is_wanted & ~kept.mask, names, naming):
        notes.append(f"No usable row names {some_of(idle)}; to place one, list it in --adapters.")
    times = read_times(rows, time_column(rows).where(kept.mask), numbers, reading.times)
    order = in_order(times.seconds, adapter, naming.ranks_of(names, ranks), prompt, output)
    times = times if reading.times.is_exact else spread_rounded(times, order)
    if len(rows.keys) > 1 and times.started_at is None:
        notes.append("The files' times are taken to be on one clock.")
    requests = Requests(times.seconds, adapter, prompt, output)
    measured = read_latencies(rows, kept.mask, output, has_failed, numbers)
    requests, cached, prefix_notes = with_logged_prefixes(
        requests, cached, rows, kept.mask, numbers
    )
    order = order[np.argsort(times.seconds[order], kind="stable")]
    requests, span_s = requests.take(order), float(times.seconds.max())
    started_at, time_note = times[1:]
    del times, adapter, prompt, output  # a long log has no room for them twice
    if has_failed.any():
        signs = (
            each if each is None else each[order] for each in _retry_signs(rows, kept, numbers)
        )
        is_retry = retries(requests, has_failed[order], *signs)
        kept.left_out |= (
            {"retries of failed requests": int(is_retry.sum())} if is_retry.any() else {}
        )
        order, requests = order[~is_retry], requests.take(~is_retry)
    cached = cached if cached is None else cached[order]
    notes += _complete(requests, cached, has_failed[order], reading.max_model_len)
    log = TrafficLog(
        requests=requests,
        measured=measured and measured.take(order),
        servers=servers_of(rows, kept.mask)[order] if reading.as_served else None,
        names=names,
        tiers=tiers,
        ranks=ranks,  # type: ignore[arg-type]
        # One mean gap more, so that the last request does not meet the first of the next lap.
        span_s=span_s * len(has_failed) / (len(has_failed) - 1),
        started_at=started_at,
        source=" and ".join(dict.fromkeys(layout_of(table).name for table in rows.keys)),
        left_out=kept.left_out,
        notes=(time_note, *notes, *prefix_notes),
        ignored_columns=rows.ignored_keys([role for role in NAMES if role != "path"]),
    )
    return log.with_cached_tokens(cached, reading.cached_tokens)


def _leave_out_what_is_no_demand(rows: Rows, kept: KeptRows, reading: Reading) -> NDArray[np.bool_]:
    """Returns which rows failed."""
    has_failed, is_unservable = failed_rows(rows)
    kept.leave_out("that any server would refuse", is_unservable)
    if reading.as_served:
        kept.leave_out("marked as failed", has_failed)
    for column in rows.each("cache_hit"):
        kept.leave_out("answered from a cache", column.matches(YES) & ~_has_cached_tokens(rows))
    for column in rows.each("phase"):
        kept.leave_out("of a benchmark's warm-up", column.matches(r"warm[-_ ]?up"))
    if "adapter" in rows or "model" in rows:  # a trace or a proxy's log has other calls too
        is_unnamed = name_column(rows).is_empty() & ~has_failed
        if is_unnamed.any() and rows["prompt_tokens"].where(is_unnamed).is_empty().all():
            kept.leave_out("without a model or tokens", is_unnamed)
    when = rows["time" if "time" in rows else "date"]
    kept.leave_out_unusable("without a time", when.is_empty() | when.matches(_UNSET_DATE))
    return has_failed


def _has_cached_tokens(rows: Rows) -> NDArray[np.bool_] | np.bool_:
    """Their hit was in the server's prefix cache, and not in a gateway's cache of answers."""
    return rows["cached_tokens"].matches(r"[1-9].*") if "cached_tokens" in rows else np.False_


def _require_single_requests(rows: Rows, is_kept: NDArray) -> None:
    for counts in (column.where(is_kept) for column in rows.each("count")):
        counts.require(
            ~counts.matches(r"\d[\d.,]*") | counts.matches(r"[01]([.,]0+)?"),
            ", so this row sums several requests. Give a row for each request, or a table of "
            "rates; or give --columns count=- if it counts something else.",
        )
    for key in (*rows.keys_of("prompt_tokens"), *rows.keys_of("output_tokens")):
        if re.search(MEAN_WORDS, key) and key not in rows.mapped:
            raise InputError(
                f"{rows.name}: {key} is a mean, so a row sums several requests. Give a row for "
                "each request, or add their rate in a column `rate`."
            )


def _tokens(
    rows: Rows, is_kept: NDArray, numbers: NumberReader
) -> tuple[NDArray, NDArray, NDArray | None]:
    """Prompt, output and cached tokens, with what the log counts apart added. 0 is not known."""
    counts = {
        role: np.nan_to_num(numbers.whole(rows[role].where(is_kept), 0, MAX_TOKENS), copy=False)
        .astype(np.int32)
        for role in NAMES
        if role in rows and role.endswith("_tokens") and role != "prefix_tokens"
    }  # fmt: skip
    for whole, roles in _PARTS.items():
        if not (parts := [role for role in roles if role in counts]):
            continue
        added, own = sum(counts[part] for part in parts), counts[whole]
        is_named_apart = any(
            re.search(part_name, rows.keys_of(part)[0]) and re.search(name, rows.keys_of(whole)[0])
            for part_name, name in _COUNTED_APART
            for part in parts
        )
        if is_named_apart or ((added > own) & (own > 0)).mean() > _EXCEEDING_SHARE:
            counts[whole] = np.minimum(own + added, MAX_TOKENS)
    return counts["prompt_tokens"], counts["output_tokens"], counts.get("cached_tokens")


def _retry_signs(rows: Rows, kept: KeptRows, numbers: NumberReader) -> list[NDArray | None]:
    """A number for each kept row's id, and its attempt, where the log has them."""
    ids = attempts = None
    if "request_id" in rows:
        column = rows["request_id"].where(kept.mask)
        ids = np.where(column.is_empty(), -1, column.hashes())
    if "attempt" in rows:
        column = rows["attempt"].where(kept.mask)
        attempts = np.nan_to_num(numbers.any(column), posinf=0) + column.matches(r"true|yes")
    return [ids, attempts]


def _complete(
    requests: Requests, cached: NDArray | None, has_failed: NDArray, max_model_len: int
) -> list[str]:
    """Fill in the lengths that the log lacks. A failed request's output may have been cut short."""
    _, adapter, prompt, output = requests
    has_lengths = (prompt > 0) & (output > 0)
    is_whole = has_lengths & ~has_failed if (has_lengths & ~has_failed).any() else has_lengths
    if is_whole.all():
        return []
    rows, like = np.flatnonzero(~is_whole), like_requests(adapter, is_whole)
    for column in [prompt] if cached is None else [cached, prompt]:
        column[rows] = np.where(prompt[rows] > 0, column[rows], column[like])
    room = np.maximum(1, max_model_len - prompt[rows])
    output[rows] = np.maximum(output[rows], np.minimum(output[like], room))
    counts = {"failed": has_failed[rows].sum(), "have no token counts": (~has_failed[rows]).sum()}
    which = " and ".join(f"{count:,} that {what}" for what, count in counts.items() if count)
    return [f"The requests include {which}, with lengths drawn from like ones."]


def servers_of(rows: Rows, is_kept: NDArray) -> NDArray:
    """A number for each kept row's server."""
    mixed = np.zeros(is_kept.sum(), np.int64)
    for column in rows.each("instance"):
        mixed = 31 * mixed + column.where(is_kept).hashes()
    _, first, codes = np.unique(mixed, return_index=True, return_inverse=True)
    return first.argsort().argsort()[codes]  # by their first rows, since hashes vary by process
