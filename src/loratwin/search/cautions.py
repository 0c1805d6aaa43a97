"""Reasons to doubt, or to dislike, a simulated result."""

from loratwin.profile import Profile
from loratwin.twin import Outcome
from loratwin.units import format_ms

_SLOW_TTFT_MS = 5000


def outside_calibration(
    profile: Profile, adapters: int, slots: int, max_rank: int, rate_per_s: float
) -> list[str]:
    known = profile.calibrated
    pairs = {
        "adapters": (adapters, known.max_adapters),
        "slots": (slots, known.max_slots),
        "rank": (max_rank, known.max_rank),
        "requests/s": (rate_per_s, known.max_rate_per_s),
    }
    beyond = [
        f"{name} {value:,.4g} (measured up to {limit:,.4g})"
        for name, (value, limit) in pairs.items()
        if value > limit
    ]
    return [f"Outside the calibrated range: {', '.join(beyond)}."] if beyond else []


def slow_first_token(outcome: Outcome) -> list[str]:
    if not outcome.ttft.p99_ms > _SLOW_TTFT_MS:
        return []
    return [
        f"p99 TTFT is {format_ms(outcome.ttft.p99_ms)}: the throughput rule lets requests queue. "
        "Give --ttft-p99 if they must start sooner."
    ]


def too_short(outcome: Outcome) -> list[str]:
    is_cut_off = outcome.mean_waiting < 1 and outcome.status == "starved"
    if not is_cut_off:
        return []
    return ["Nothing queues: the run ends before its requests do. Raise --duration."]
