"""Sending an explicit request list to a server that the user has started."""

import json
import os
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException

import numpy as np

from loratwin.errors import InputError
from loratwin.measure.live.client import Call, Client
from loratwin.measure.live.timed_runs import MAX_CLIENT_LAG_MS
from loratwin.measure.live.vllm_process import ServerFault
from loratwin.progress import note, ticking
from loratwin.twin import Latency
from loratwin.workload import Replay

_SILENCE_S = 600.0
_ASK_TIMEOUT_S = 10


def latency_figures(ttft: Latency, tpot: Latency) -> dict[str, float]:
    return {
        "mean_ttft_ms": ttft.mean_ms,
        "p50_ttft_ms": ttft.p50_ms,
        "p99_ttft_ms": ttft.p99_ms,
        "mean_tpot_ms": tpot.mean_ms,
        "p99_tpot_ms": tpot.p99_ms,
    }


def send_replay(url: str, adapters: Sequence[str], traffic: Replay) -> dict[str, float]:
    """Waits for every request. Each adapter is used once first, as a plan assumes."""
    url = url.rstrip("/").removesuffix("/v1")
    key = os.environ.get("VLLM_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    models = [*adapters, _base_model(url, adapters, headers)]
    columns = (column.tolist() for column in traffic.requests)
    calls = [
        Call(models[adapter], prompt, output, due_s)
        for due_s, adapter, prompt, output in zip(*columns, strict=True)
    ]
    longest_gap_s = np.diff(traffic.requests.arrival_s, prepend=0).max()
    client = Client(url, _SILENCE_S + longest_gap_s, headers)
    try:
        with ticking(lambda: f"{sum(call.end_s > 0 for call in calls):,} of {len(calls):,} done"):
            client.keep_open(iter([Call(model, 8, 2) for model in models]), count=1)
            client.send(calls)
    except ServerFault as fault:
        raise InputError(f"{url}: {fault} See the server's log.") from fault
    due_s, sent_s, first_s, end_s, gaps = np.transpose(
        [(c.due_s, c.sent_s, c.first_token_s, c.end_s, c.output_tokens - 1) for c in calls]
    )
    lag_ms = Latency.of(1e3 * (sent_s - due_s)).p99_ms
    if lag_ms > MAX_CLIENT_LAG_MS:
        note(f"Warning: the client fell {lag_ms:,.0f} ms behind, so it sent less than planned.")
    tpot_ms = 1e3 * (end_s - first_s)[gaps > 0] / gaps[gaps > 0]
    return latency_figures(Latency.of(1e3 * (first_s - sent_s)), Latency.of(tpot_ms))


def _base_model(url: str, adapters: Sequence[str], headers: dict[str, str]) -> str:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"--url is {url!r}. Give one such as http://127.0.0.1:8000.")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(f"{url}/v1/models", headers=headers)
        with direct.open(request, timeout=_ASK_TIMEOUT_S) as answer:
            served = [model["id"] for model in json.load(answer)["data"]]
        base_model = served[0]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"No vLLM answers at {url} ({error}). Start it with the line in serve.sh, and set "
            "VLLM_API_KEY if it needs a key."
        ) from error
    if missing := [name for name in adapters if name not in served]:
        raise InputError(f"{url} does not serve {missing[0]!r}. Use that GPU's line in serve.sh.")
    return base_model
