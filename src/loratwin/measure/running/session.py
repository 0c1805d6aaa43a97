"""Probing a running server, from its first request to its `Measurements`."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.estimate.serve_line import LoraFlags
from loratwin.core.estimate.server import DEFAULT_MAX_RANK
from loratwin.core.profile import Profile
from loratwin.core.profile.observed_cache import with_kv_tokens
from loratwin.core.progress import note, ticking
from loratwin.core.twin import ServerConfig
from loratwin.core.units import format_duration
from loratwin.core.workload import BASE_MODEL, Replay
from loratwin.measure.live.client import Call, Client, calls_of, timings_of
from loratwin.measure.live.vllm_process import ServerFault
from loratwin.measure.measurements import Measurements
from loratwin.measure.observation import Timings
from loratwin.measure.running.probes import (
    LONGEST_PROMPT_TOKENS,
    MOST_CLIENTS,
    Prober,
    adapters_to_use,
)
from loratwin.measure.running.server import RunningServer

DEFAULT_DURATION_S, SHORTEST_S, LONGEST_S = 480, 20, 600
_SILENCE_S = 120
_WARM_UP_CLIENTS = 4


def describe_load(server: RunningServer, estimate: Profile, duration_s: float) -> str:
    prompt_tokens = min(LONGEST_PROMPT_TOKENS, estimate.engine.max_model_len)
    return (
        f"{server.endpoint.url} is vLLM {server.version}, with {len(server.adapters):,} adapters.\n"
        f"It will get made-up requests for at most {format_duration(duration_s)}: up to "
        f"{2 * MOST_CLIENTS} at once, with prompts of up to {prompt_tokens:,} tokens, and then "
        "random arrivals at up to 85% of what it can serve.\n"
        "That keeps it fully busy, and pushes other prefixes and adapters out of its caches."
    )


def observe_server(
    server: RunningServer, estimate: Profile, flags: LoraFlags, duration_s: float, name: str
) -> Measurements:
    sender = _HttpSender(server, duration_s)
    try:
        with ticking(lambda: f"Probing, with at most {sender.left_s:.0f} s to go"):
            sender.warm_up(range(BASE_MODEL, min(1, len(server.adapters))))
            config = _config(server, flags)
            adapters = adapters_to_use(len(server.adapters), config.slots)
            if kv_tokens := server.kv_tokens(estimate):
                estimate = with_kv_tokens(estimate, [(config.slots, config.max_rank, kv_tokens)])
            sender.warm_up(range(adapters))
            observations = Prober(estimate, config, adapters).observe(sender)
    except ServerFault as fault:
        raise server.endpoint.fault(fault) from None
    if not observations:
        raise InputError(f"{server.endpoint.url} finished no probe in time. Raise --duration.")
    if server.has_other_traffic:
        note("Warning: the server had other traffic, so the profile makes it look slower.")
    origin = "An estimate that loratwin corrected by probing a running server."
    return Measurements.of_observations(estimate, observations, name, origin)


def _config(server: RunningServer, flags: LoraFlags) -> ServerConfig:
    slots = server.slots or flags.slots or 0
    if server.adapters and not slots:
        raise InputError(f"{server.endpoint.url} does not tell its slots. Give --max-loras.")
    config = ServerConfig(slots, max_rank=flags.max_rank or DEFAULT_MAX_RANK, cold_start=False)
    return replace(config, cpu_slots=flags.cpu_slots and max(slots, flags.cpu_slots))


class _HttpSender:
    def __init__(self, server: RunningServer, duration_s: float) -> None:
        self._server, self._deadline_s = server, time.monotonic() + duration_s
        self._client = Client(server.endpoint.url, _SILENCE_S, server.endpoint.headers)
        self._models = [*server.adapters, server.base_model]

    @property
    def left_s(self) -> float:
        return max(0, self._deadline_s - time.monotonic())

    def warm_up(self, adapters: range) -> None:
        if adapters:
            zeros = np.zeros(len(adapters), int)
            ranks = [1] * max(0, adapters.stop)
            traffic = Replay(
                zeros, adapters, zeros + 8, zeros + 8, ranks, concurrency=_WARM_UP_CLIENTS
            )
            self.send(traffic, self.left_s)

    def send(self, traffic: Replay, for_s: float) -> Timings | None:
        calls = calls_of(traffic, self._models)
        if not self.left_s:
            return None
        if traffic.concurrency:
            started = _until(calls, traffic.concurrency, time.monotonic() + for_s)
            self._client.keep_open(started, traffic.concurrency, self.left_s)
        else:
            self._client.send(calls, limit_s=self.left_s)
        if not self.left_s:
            return None
        sent = [call for call in calls if call.end_s > 0]
        self._server.account_for(sum(call.output_tokens for call in sent))
        return timings_of(sent)


def _until(calls: list[Call], least: int, end_s: float) -> Iterator[Call]:
    for number, call in enumerate(calls):
        if number >= least and time.monotonic() > end_s:
            return
        yield call
