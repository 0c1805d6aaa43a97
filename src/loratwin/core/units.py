"""Quantities as people write and read them."""

import math
import re
from collections.abc import Mapping

from loratwin.core.errors import InputError

DAY_S = 86_400
_MS_PER_UNIT = {"ms": 1, "s": 1e3, "m": 6e4, "min": 6e4, "h": 3.6e6}
# GPU makers write GB for GiB.
_BYTES_PER_UNIT = {"mib": 2**20, "mb": 2**20, "gib": 2**30, "gb": 2**30, "g": 2**30}


def format_ms(latency_ms: float) -> str:
    if math.isnan(latency_ms):
        return "-"
    if math.isinf(latency_ms):
        return "never"
    if latency_ms < 1000:
        return f"{latency_ms:.1f} ms" if latency_ms < 100 else f"{latency_ms:.0f} ms"
    return f"{latency_ms / 1000:.1f} s" if latency_ms < 100_000 else f"{latency_ms / 1000:,.0f} s"


def format_duration(duration_s: float) -> str:
    for unit, size_s in (("days", DAY_S), ("h", 3600), ("min", 60)):
        if duration_s >= 2 * size_s:
            return f"{duration_s / size_s:.3g} {unit}"
    return f"{duration_s:.3g} s"


def parse_ms(flag: str, text: str, examples: str = "2s or 100ms") -> float:
    return _parse(flag, text, _MS_PER_UNIT, f"a time with its unit, such as {examples}")


def parse_bytes(flag: str, text: str) -> float:
    return _parse(flag, text, _BYTES_PER_UNIT, "a size with its unit, such as 80GiB")


def parse_share(flag: str, text: str) -> float:
    """A bare number below 1 is a share. A larger one could be that or a percentage."""
    units = {"%": 0.01, "": 1} if re.fullmatch(r"0|0?\.\d+", text) else {"%": 0.01}
    return _parse(flag, text, units, "a percentage, such as 20%")


def _parse(flag: str, text: str, sizes: Mapping[str, float], wanted: str) -> float:
    found = re.fullmatch(r"\s*([0-9]{1,15}\.?[0-9]*|\.[0-9]+)\s*([a-z%]*)\s*", text.lower())
    if not found or found[2] not in sizes:
        raise InputError(f"{flag} is {text!r}. Give {wanted}.")
    return float(found[1]) * sizes[found[2]]
