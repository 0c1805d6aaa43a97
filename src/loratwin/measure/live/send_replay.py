"""Sending an explicit request list to a server that the user has started."""

from collections.abc import Sequence

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.progress import note, ticking
from loratwin.core.workload import Replay
from loratwin.measure.live.client import (
    MAX_CLIENT_LAG_MS,
    Call,
    Client,
    calls_of,
    p99_lag_ms,
)
from loratwin.measure.live.endpoint import Endpoint
from loratwin.measure.live.vllm_process import ServerFault

_SILENCE_S = 600.0


def send_replay(url: str, adapters: Sequence[str], traffic: Replay) -> list[Call]:
    """Waits for every request. Each adapter is used once first, as a plan assumes."""
    endpoint = Endpoint(url)
    served = [model["id"] for model in endpoint.models()]
    if missing := [name for name in adapters if name not in served]:
        raise InputError(f"{url} does not serve {missing[0]!r}. Use that GPU's line in serve.sh.")
    models = [*adapters, served[0]]
    calls = calls_of(traffic, models)
    longest_gap_s = np.diff(traffic.requests.arrival_s, prepend=0).max()
    client = Client(endpoint.url, _SILENCE_S + longest_gap_s, endpoint.headers)
    try:
        with ticking(lambda: f"{sum(call.end_s > 0 for call in calls):,} of {len(calls):,} done"):
            client.keep_open(iter([Call(model, 8, 2) for model in models]), count=1)
            client.send(calls)
    except ServerFault as fault:
        raise endpoint.fault(fault) from None
    if (lag_ms := p99_lag_ms(calls)) > MAX_CLIENT_LAG_MS:
        note(f"Warning: the client fell {lag_ms:,.0f} ms behind, so it sent less than planned.")
    return calls
