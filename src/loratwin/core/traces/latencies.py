"""The latencies that a log has measured."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.tables.numbers import NumberReader
from loratwin.core.traces.columns import Rows
from loratwin.core.traces.layouts import LATENCY_ROLES
from loratwin.core.traces.log import MeasuredLatencies

_MS_PER_UNIT = {"ms": 1, "s": 1000}
_STAMPS = {"ttft": "first_token_us", "e2e": "last_token_us"}
_LONGEST_MS = 86_400_000


def read_latencies(
    rows: Rows, is_kept: NDArray, output_tokens: NDArray, has_failed: NDArray, numbers: NumberReader
) -> MeasuredLatencies | None:
    """Of the kept rows. TPOT comes from the end-to-end time if it has no column."""
    if not any(role in rows for role in LATENCY_ROLES):
        return None

    def read_ms(figure: str) -> NDArray[np.float64]:
        latency_ms = np.full(len(output_tokens), np.nan)
        for unit, ms in _MS_PER_UNIT.items():
            if (role := f"{figure}_{unit}") in rows:
                values = numbers.real(rows[role].where(is_kept), _LONGEST_MS // ms)
                # Logs write 0 for a request that was not streamed.
                latency_ms = np.where(np.isnan(latency_ms) & (values > 0), ms * values, latency_ms)
        if (role := _STAMPS.get(figure, "")) in rows:
            stamp_us, sent_us = (numbers.any(rows[r].where(is_kept)) for r in (role, "time"))
            latency_ms = np.where(stamp_us > sent_us, (stamp_us - sent_us) / 1e3, latency_ms)
        return np.where(has_failed, np.nan, latency_ms)

    ttft_ms, tpot_ms = read_ms("ttft"), read_ms("tpot")
    decode_ms = read_ms("e2e") - ttft_ms
    is_derived = np.isnan(tpot_ms) & (output_tokens > 1) & (decode_ms > 0)
    tpot_ms[is_derived] = decode_ms[is_derived] / (output_tokens[is_derived] - 1)
    if np.isnan(ttft_ms).all() and np.isnan(tpot_ms).all():
        return None
    return MeasuredLatencies(ttft_ms, tpot_ms)
