"""Observations from the log of one server, which has measured latencies."""

import math

import numpy as np
from numpy.typing import NDArray

from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import Replay
from loratwin.measure.observation import (
    LATENCIES,
    THROUGHPUT,
    Observation,
    Timings,
    just_long_enough,
    known,
)

_STRETCHES, _LEAST_EACH, _MOST_SERVERS = 12, 4, 8
LEAST_REQUESTS, _MOST_REQUESTS = 40, 1500
# A stretch is replayed with up to this many requests before and after it, which are not judged.
_MOST_AROUND = 1500
# In a closed loop, most requests follow the end of another within this share of their own time.
_FOLLOWING_SHARE, _MOSTLY = 0.05, 80
# Rounding may put an end this share of that time after the arrival that it allowed.
_ROUNDING_SHARE = 0.002


def observations_of(log: TrafficLog, config: ServerConfig, name: str) -> list[Observation]:
    """Of each server apart, since none of them got the others' requests."""
    servers = np.zeros(len(log.requests.adapter), int) if log.servers is None else log.servers
    counts = np.bincount(servers)
    busiest = np.argsort(-counts, kind="stable")[:_MOST_SERVERS]
    busiest = busiest[counts[busiest] >= min(LEAST_REQUESTS, counts.sum())]
    return [
        observation
        for server in busiest
        for observation in _of_one_server(
            log.take(np.flatnonzero(servers == server)),
            config,
            name + f", server {server + 1}" * (len(counts) > 1),
            math.ceil(_STRETCHES / len(busiest)),
        )
    ]


def _of_one_server(
    log: TrafficLog, config: ServerConfig, name: str, most: int
) -> list[Observation]:
    """Stretches from the quietest to the busiest."""
    if (measured := log.measured) is None:
        return []
    arrival_s, gaps = log.requests.arrival_s, log.requests.output_tokens - 1
    e2e_ms = measured.ttft_ms + np.where(gaps > 0, measured.tpot_ms * gaps, 0)
    timings = Timings(arrival_s, *measured, e2e_ms)
    count = len(arrival_s)
    size = min(count, int(np.clip(count // _STRETCHES, LEAST_REQUESTS, _MOST_REQUESTS)))
    starts = np.arange(0, count - size + 1, size)
    has_latency = ~(np.isnan(measured.ttft_ms) & np.isnan(measured.tpot_ms))
    starts = starts[np.add.reduceat(has_latency, starts, dtype=int) >= size / 2]
    starts = starts[np.argsort(arrival_s[starts] - arrival_s[starts + size - 1], kind="stable")]
    chosen = np.unique(
        np.linspace(0, len(starts) - 1, min(max(_LEAST_EACH, most), len(starts))).round()
    )
    stretches = (range(start, start + size) for start in starts[chosen.astype(int)].tolist())
    return [_observation(log, timings, rows, config, name) for rows in stretches]


def _observation(
    log: TrafficLog, timings: Timings, rows: range, config: ServerConfig, name: str
) -> Observation:
    judged = timings.take(slice(rows.start, rows.stop))
    last_s = np.nanmax([*judged.end_s, judged.arrival_s[-1]])
    first = max(0, rows.start - _MOST_AROUND)
    end = min(rows.stop + _MOST_AROUND, int(timings.arrival_s.searchsorted(last_s, "right")))
    around = timings.take(slice(first, end))
    clients = _clients(around, slice(rows.start - first, rows.stop - first))
    if clients:  # what came long before may have had other clients
        first = max(first, rows.start - 2 * clients)
    requests = log.requests.take(slice(first, end))
    arrival_s = requests.arrival_s - requests.arrival_s[0]
    if clients:  # the twin's own pace then decides when each later one is sent
        arrival_s = np.minimum(arrival_s, arrival_s[:clients].max())
    traffic = Replay.of(requests._replace(arrival_s=arrival_s), log.ranks, concurrency=clients)
    names = (*LATENCIES, THROUGHPUT) if clients else LATENCIES
    return Observation(
        f"{name}: {len(rows):,} requests from {judged.arrival_s[0]:,.0f} s",
        "fit",
        traffic,
        just_long_enough(config, traffic),
        known(judged.figures(names, log.requests.output_tokens[rows.start : rows.stop].sum())),
        range(rows.start - first, rows.stop - first),
    )


def _clients(timings: Timings, rows: slice) -> int | None:
    """How many requests a closed loop kept open, if `rows` came from one."""
    if np.isnan(timings.e2e_ms).any():
        return None
    ends_s: NDArray = np.sort(timings.end_s) - _ROUNDING_SHARE * timings.e2e_ms[rows].mean() / 1e3
    numbers = np.arange(len(ends_s))[rows]
    clients = int((numbers + 1 - ends_s.searchsorted(timings.arrival_s[rows], "right")).max())
    later = numbers[numbers >= clients]
    if clients < 1 or len(later) < len(numbers) / 2:
        return None
    waits_ms = 1e3 * (timings.arrival_s[later] - ends_s[later - clients])
    is_closed = np.percentile(waits_ms, _MOSTLY) < _FOLLOWING_SHARE * timings.e2e_ms[rows].mean()
    return clients if is_closed else None
