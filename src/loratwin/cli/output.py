"""Printing results."""

import json
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from loratwin.progress import note

if TYPE_CHECKING:
    from loratwin.twin import Outcome


def print_json(value: Any) -> None:
    print(json.dumps(_without_nan(value), indent=2))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")


def print_pairs(pairs: dict[str, str]) -> None:
    width = max(map(len, pairs))
    for label, text in pairs.items():
        print(f"{label:<{width}}  {text}")


def print_latencies(outcome: "Outcome") -> None:
    from loratwin.units import format_ms

    print(f"\n{'Finished requests':<18}{'mean':>10}{'p50':>10}{'p90':>10}{'p99':>10}")
    latencies = {"TTFT": outcome.ttft, "TPOT": outcome.tpot, "End to end": outcome.e2e}
    for label, latency in latencies.items():
        print(f"{label:<18}" + "".join(f"{format_ms(ms):>10}" for ms in latency))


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
