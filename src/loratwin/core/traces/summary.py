"""What was understood of the traffic, in words."""

import math
from collections import Counter
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from loratwin.core.traces.log import TrafficLog
from loratwin.core.units import format_duration
from loratwin.core.workload.prefixes import reusable_tokens

_PEAK_OVER_S = 60
_LISTED_COLUMNS = 30


def describe_traffic(log: TrafficLog) -> dict[str, str]:
    requests = log.requests
    count = len(requests.arrival_s)
    rate = f"{count / log.span_s:,.3g} requests/s on average"
    if log.span_s > 2 * _PEAK_OVER_S and not log.is_drawn:
        peak = np.bincount((requests.arrival_s // _PEAK_OVER_S).astype(int)).max() / _PEAK_OVER_S
        rate += f", {peak:,.3g} in the busiest minute"
    start = f", from {clock_time(log, 0)}" if log.started_at else ""
    left_out = "; ".join(f"{rows:,} {reason}" for reason, rows in log.left_out.items())
    return {
        "Read": f"{log.source}: {count:,} requests over {format_duration(log.span_s)}{start}",
        **_columns(log),
        "Rate": rate,
        "Prompts": _lengths(requests.prompt_tokens),
        "Outputs": _lengths(requests.output_tokens),
        **_prefixes(log),
        **_adapters(log),
        "Left out": left_out or "nothing",
        "Assumed": " ".join(log.notes) or "nothing",
    }


def describe_stretch(log: TrafficLog, start_s: float, length_s: float) -> str:
    if log.is_drawn:
        return "steady traffic at the table's rates"
    if length_s >= log.span_s:
        return "the whole log"
    return f"the {format_duration(length_s)} from {clock_time(log, start_s)}"


def clock_time(log: TrafficLog, offset_s: float) -> str:
    if log.started_at is None:
        return f"{timedelta(seconds=round(offset_s))} into the log"
    return f"{log.started_at + timedelta(seconds=offset_s):%Y-%m-%d %H:%M:%S} UTC"


def _columns(log: TrafficLog) -> dict[str, str]:
    renamed = [f"{role} from {keys}" for role, keys in log.columns.items() if keys != role]
    ignored = [key[:60] if key.isprintable() else repr(key[:60]) for key in log.ignored_columns]
    more = f" and {len(ignored) - _LISTED_COLUMNS:,} more" * (len(ignored) > _LISTED_COLUMNS)
    lines = {"Columns": "; ".join(renamed), "Ignored": ", ".join(ignored[:_LISTED_COLUMNS]) + more}
    return {label: text for label, text in lines.items() if text}


def _lengths(tokens: NDArray) -> str:
    median, p99 = np.percentile(tokens, [50, 99])
    return (
        f"mean {tokens.mean():,.0f} tokens, median {median:,.0f}, p99 {p99:,.0f}, "
        f"longest {tokens.max():,}"
    )


def _prefixes(log: TrafficLog) -> dict[str, str]:
    if log.requests.prefixes is None:
        return {}
    share = reusable_tokens(log.requests).sum() / log.requests.prompt_tokens.sum()
    return {"Prefixes": f"at most {share:.0%} of the prompt tokens repeat an earlier prompt's"}


def _adapters(log: TrafficLog) -> dict[str, str]:
    if not log.names:
        return {"Adapters": "none"}
    base, *counts = log.request_counts()
    ranks = Counter(log.ranks.tolist())
    text = ", ".join(f"{ranks[rank]:,} of rank {rank}" for rank in sorted(ranks))
    if idle := counts.count(0):
        text += f"; {idle:,} without traffic"
    top, total = math.ceil(len(counts) / 10), len(log.requests.adapter)
    share = sum(sorted(counts)[-top:]) / total
    skew = f"the busiest {top:,} of {len(counts):,} get {share:.0%} of the requests"
    return {
        "Adapters": f"{len(counts):,}: {text}",
        "Skew": skew + (f", and the base model {base / total:.0%}" if base else ""),
    }
