"""The requests of a log. Every row is used, or counted as left out with its reason."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from loratwin.errors import InputError
from loratwin.tables.numbers import NumberReader
from loratwin.traces.columns import Rows, layout_of
from loratwin.traces.latencies import read_latencies
from loratwin.traces.layouts import NAMES
from loratwin.traces.log import TrafficLog
from loratwin.traces.names import Naming, names_without_requests, read_names, some_of, unwanted_rows
from loratwin.traces.prefixes import with_logged_prefixes
from loratwin.traces.times import TimeOptions, read_times, spread_rounded, time_column
from loratwin.workload import Requests
from loratwin.workload.requests import MAX_TOKENS

_LENGTHS = ("prompt_tokens", "output_tokens")
_FAILED = (
    r"(status_code_|client[_ ]|server[_ ])?(fail|error|cancel|abort|time[d_ ]*out|reject).*"
    r"|rate[_ ]?limit.*|throttl.*|[45]\d\d(\.0| .*)?"
)
# OpenTelemetry's status code for an error is 2, and Envoy's for no response is 0.
_FAILED_BY_KEY = {"status.code": "|2", "response_code": "|0"}
# A spreadsheet saves these in its own language.
_YES = r"true|t|yes|y|1(\.0)?|wahr|vrai|verdadero|verdadeiro|vero|waar"
_NO = r"false|f|no|n|0([.,]0+)?|falsch|faux|falso|onwaar"
_NO_ERROR = rf"{_NO}|ok|success"
_UNSET_DATE = r"(0000-00-00|0001-01-01).*"  # MySQL's, and Go's and .NET's
_OTHER_ROLES = ("rate", "path", "instance", "count")


class KeptRows:
    """Which rows are used so far, and how many others were left out for each reason."""

    def __init__(self, rows: int) -> None:
        self.mask = np.ones(rows, bool)
        self.left_out: dict[str, int] = {}

    def leave_out(self, reason: str, is_out: NDArray[np.bool_]) -> None:
        if count := int((self.mask & is_out).sum()):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.mask &= ~is_out

    def describe(self) -> str:
        reasons = "; ".join(f"{rows:,} {reason}" for reason, rows in self.left_out.items())
        return f" (left out: {reasons})" if reasons else ""


def logged_requests(
    rows: Rows, numbers: NumberReader, naming: Naming, options: TimeOptions
) -> TrafficLog:
    kept = KeptRows(len(rows))
    for reason, is_out in unwanted_rows(rows, naming).items():
        kept.leave_out(reason, is_out)
    is_wanted = kept.mask.copy()
    for reason, is_out in _not_served(rows):
        kept.leave_out(reason, is_out)
    for counts in (column.where(kept.mask) for column in rows.each("count")):
        counts.require(
            ~counts.matches(r"\d[\d.,]*") | counts.matches(r"[01]([.,]0+)?"),
            ", so this row sums several requests. Give a row for each request, or a table of "
            "rates; or give --columns count=- if it counts something else.",
        )
    lengths = np.zeros((2, len(rows)), np.int32)
    for tokens, role in zip(lengths, _LENGTHS, strict=True):
        tokens[kept.mask] = np.nan_to_num(numbers.whole(rows[role].where(kept.mask), 0, MAX_TOKENS))
    kept.leave_out("with no prompt or no output tokens", (lengths == 0).any(axis=0))
    when = rows["time" if "time" in rows else "date"]
    kept.leave_out("without a time", when.is_empty() | when.matches(_UNSET_DATE))
    if kept.mask.sum() < 2:
        raise InputError(
            f"{rows.name} has under 2 usable requests{kept.describe()}. Give a longer log."
        )
    adapter, names, ranks, notes = read_names(rows, kept.mask, numbers, naming)
    if idle := names_without_requests(rows, is_wanted & ~kept.mask, names, naming):
        notes.append(f"No usable row names {some_of(idle)}; to place one, list it in --adapters.")
    times = read_times(rows, time_column(rows).where(kept.mask), numbers, options)
    times = times if options.is_exact else spread_rounded(times)
    if len(rows.keys) > 1 and times.started_at is None:
        notes.append("The files' times are taken to be on one clock.")
    requests = Requests(times.seconds, adapter, lengths[0][kept.mask], lengths[1][kept.mask])
    requests, prefix_notes = with_logged_prefixes(requests, rows, kept.mask, numbers)
    order = np.argsort(times.seconds, kind="stable")
    return TrafficLog(
        requests=requests.take(order),
        measured=read_latencies(rows, kept.mask, requests.output_tokens, order, numbers),
        names=names,
        ranks=ranks,  # type: ignore[arg-type]
        # One mean gap more, so that the last request does not meet the first of the next lap.
        span_s=float(times.seconds.max()) * len(adapter) / (len(adapter) - 1),
        started_at=times.started_at,
        source=" and ".join(dict.fromkeys(layout_of(table).name for table in rows.keys)),
        left_out=kept.left_out,
        notes=(times.note, *notes, *prefix_notes),
        ignored_columns=rows.ignored_keys([role for role in NAMES if role not in _OTHER_ROLES]),
    )


def _not_served(rows: Rows) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    failed = "marked as failed"
    for key, column in zip(rows.keys_of("status"), rows.each("status"), strict=True):
        own = "".join(code for end, code in _FAILED_BY_KEY.items() if key.endswith(end))
        yield failed, column.matches(_FAILED + own)
    for column in rows.each("errors"):
        yield failed, ~(column.is_empty() | column.matches(_NO_ERROR))
    for column in rows.each("success"):
        yield failed, column.matches(_NO)
    for column in rows.each("cache_hit"):
        yield "answered from a cache", column.matches(_YES)
