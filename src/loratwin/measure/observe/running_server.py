"""Probing a stock vLLM through its API, while its metrics show that nobody else is using it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.estimate.serve_line import LoraFlags
from loratwin.core.estimate.server import DEFAULT_MAX_RANK
from loratwin.core.profile import Profile
from loratwin.core.profile.observed_cache import FIXED_CACHE_FLAGS, with_kv_tokens
from loratwin.core.profile.speculation import require_same_speculation
from loratwin.core.progress import note, ticking
from loratwin.core.twin import ServerConfig
from loratwin.core.units import format_duration
from loratwin.core.workload import BASE_MODEL, Replay
from loratwin.measure.live.client import Call, Client, calls_of, timings_of
from loratwin.measure.live.endpoint import Endpoint
from loratwin.measure.live.vllm_process import ServerFault
from loratwin.measure.measurements import Measurements
from loratwin.measure.observation import Timings
from loratwin.measure.observe.metrics import GENERATED, Metrics
from loratwin.measure.observe.probes import (
    LONGEST_PROMPT_TOKENS,
    MOST_CLIENTS,
    Prober,
    adapters_to_use,
)

_STARTS = ("process_start_time_seconds", "vllm:generation_tokens_created")
# Twelve looks all reach the same one of two replicas once in 2,000 times.
_LOOKS, _LOOK_EVERY_S = 12, 0.15
# The counter may differ this much from the tokens that the probes got.
_SLACK_SHARE, _SLACK_TOKENS = 0.05, 200
DEFAULT_DURATION_S, SHORTEST_S, LONGEST_S = 480, 20, 600
_SILENCE_S = 120
_WARM_UP_CLIENTS = 4


class RunningServer:
    def __init__(self, endpoint: Endpoint, allows_traffic: bool) -> None:
        self.endpoint, self._allows_traffic = endpoint, allows_traffic
        self._base, *others = endpoint.models()
        self.base_model: str = self._base["id"]
        self.adapters: list[str] = [model["id"] for model in others if model.get("parent")]
        self.version = str(endpoint.json("/version").get("version", ""))
        self._first = self._last = self.metrics()
        self._cache, self.has_other_traffic = self._first.labels("vllm:cache_config_info"), False
        self._own_tokens = 0
        if len(self._first.samples[GENERATED]) > 1:
            raise self._several("its metrics are of several engines")
        for _ in range(_LOOKS):
            time.sleep(_LOOK_EVERY_S)
            self._look_again()
        is_busy = self._last.total("vllm:num_requests_running", "vllm:num_requests_waiting")
        if is_busy or self._tokens_since_first():
            self._found_other_traffic()

    def metrics(self) -> Metrics:
        text = self.endpoint.text("/metrics")
        try:
            return Metrics.of(text)
        except ValueError as reason:
            raise self.endpoint.not_vllm(str(reason)) from None

    def own_tokens_per_step(self, estimate: Profile) -> float | None:
        """As it was given, or else on the traffic that the server had before the probes."""
        drafts, url = self._first.drafts, self.endpoint.url
        require_same_speculation(estimate.speculation, drafts is not None, url)
        if not (drafts and estimate.speculation):
            return None
        if gain := estimate.speculation.tokens_per_step or drafts.gain:
            return min(gain, 1 + estimate.draft_tokens)
        raise InputError(
            f"{url} has served too little to tell how many of your traffic's drafts it accepts, "
            "and made-up prompts would mislead. Send it some first, or give --tokens-per-step."
        )

    @property
    def probes_tokens_per_step(self) -> float | None:
        first, last = self._first.drafts, self._last.drafts
        return last.since(first).gain or 1.0 if first and last else None

    def account_for(self, own_tokens: int) -> None:
        """Refuse unless the server generated what the probes got, and little else."""
        self._own_tokens += own_tokens
        self._look_again()
        others = self._tokens_since_first() - self._own_tokens
        if abs(others) > _SLACK_SHARE * self._own_tokens + _SLACK_TOKENS:
            if others < 0:
                raise self._several("its metrics count only some of the requests")
            self._found_other_traffic()

    @property
    def slots(self) -> int | None:
        """A server tells them only once it has run a step."""
        return _count(self._last.labels("vllm:lora_requests_info").get("max_lora"))

    @property
    def settings(self) -> dict[str, Any]:
        """By the names that `estimate_profile` takes."""
        share = self._cache.get("gpu_memory_utilization", "")
        seen = {
            "max_model_len": _count(self._base.get("max_model_len")),
            "kv_dtype": self._cache.get("cache_dtype"),
            "gpu_memory_utilization": float(share)
            if share.replace(".", "", 1).isdecimal()
            else None,
        }
        return {name: value for name, value in seen.items() if value not in (None, "auto")}

    def kv_tokens(self, estimate: Profile) -> int | None:
        blocks = _count(self._cache.get("num_gpu_blocks"))
        return blocks and round(blocks * estimate.tokens_per_block)

    def with_own_cache(self, estimate: Profile) -> Profile:
        """A hybrid's block grows to hold its state, and the metrics may not show that."""
        block_tokens = _count(self._cache.get("block_size")) or estimate.engine.block_tokens
        is_hybrid = estimate.memory.has_state
        if is_hybrid and 2 * block_tokens <= estimate.engine.block_tokens:
            block_tokens = estimate.engine.block_tokens
        if block_tokens & (block_tokens - 1) and not is_hybrid:
            raise InputError(
                f"{self.endpoint.url} has KV blocks of {block_tokens} tokens, as hybrids do, and "
                f"{estimate.model.name} is none. Correct --model."
            )
        sizes = {flag: self._cache.get(flag[2:].replace("-", "_")) for flag in FIXED_CACHE_FLAGS}
        if block_tokens != estimate.engine.block_tokens and not is_hybrid:
            sizes["--block-size"] = str(block_tokens)
        words = (word for flag, size in sizes.items() if _count(size) for word in (flag, size))
        changed = estimate.model_copy(update={"server_args": (*estimate.server_args, *words)})
        caching = {"True": True, "False": False}.get(self._cache.get("enable_prefix_caching", ""))
        return changed.with_changes(engine={"block_tokens": block_tokens}).with_prefix_caching(
            caching
        )

    def _look_again(self) -> None:
        before, self._last = self._last, self.metrics()
        is_other = any(self._last.total(name) != before.total(name) for name in _STARTS)
        if is_other or self._last.total(GENERATED) < before.total(GENERATED):
            raise self._several("its metrics come from several processes, or it restarted")

    def _tokens_since_first(self) -> float:
        return self._last.total(GENERATED) - self._first.total(GENERATED)

    def _several(self, reason: str) -> InputError:
        return InputError(
            f"{self.endpoint.url} seems to balance several replicas: {reason}. Give the address "
            "of one, for example through `kubectl port-forward`."
        )

    def _found_other_traffic(self) -> None:
        self.has_other_traffic = True
        if not self._allows_traffic:
            raise InputError(
                f"{self.endpoint.url} has other traffic, which the probes would slow, and which "
                "would skew them. Drain it, or give --allow-traffic to go on."
            )


def _count(value: object) -> int | None:
    text = str(value)
    return int(text) or None if text.isdecimal() and len(text) < 16 else None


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
    if gain := server.probes_tokens_per_step:
        estimate = estimate.with_tokens_per_step(min(gain, 1 + estimate.draft_tokens))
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
