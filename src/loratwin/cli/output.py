"""Printing results."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from loratwin.core.progress import note
from loratwin.core.units import format_ms

if TYPE_CHECKING:
    from loratwin.core.twin import Outcome


def print_json(value: Any) -> None:
    print(json.dumps(_without_nan(value), indent=2))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")


def print_pairs(pairs: dict[str, str], say: Callable[[str], None] = print) -> None:
    width = max(map(len, pairs))
    for label, text in pairs.items():
        say(f"{label:<{width}}  {text}")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        print(label.ljust(first), *map(str.rjust, cells, widths), sep="  ")


def print_latencies(outcome: "Outcome") -> None:
    latencies = {"TTFT": outcome.ttft, "TPOT": outcome.tpot, "End to end": outcome.e2e}
    rows = [(label, *map(format_ms, latency)) for label, latency in latencies.items()]
    print()
    print_table([("Latency", "mean", "p50", "p90", "p99"), *rows])


def throughput_text(outcome: "Outcome") -> str:
    return (
        f"{outcome.total_tok_s:,.0f} of {outcome.offered_tok_s:,.0f} tokens/s offered "
        f"({outcome.served_share:.1%}), at {outcome.offered_req_s:,.2f} requests/s"
    )


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
