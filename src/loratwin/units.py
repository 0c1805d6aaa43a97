"""Quantities as people write and read them."""

import math


def format_ms(latency_ms: float) -> str:
    if math.isnan(latency_ms):
        return "-"
    if math.isinf(latency_ms):
        return "never"
    if latency_ms < 1000:
        return f"{latency_ms:.1f} ms" if latency_ms < 100 else f"{latency_ms:.0f} ms"
    return f"{latency_ms / 1000:.1f} s" if latency_ms < 100_000 else f"{latency_ms / 1000:,.0f} s"
