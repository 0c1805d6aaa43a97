"""The traffic that shows a server's costs from outside, within a fixed time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from loratwin.core.profile import Profile
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import BASE_MODEL, Lengths, Replay
from loratwin.measure.observation import THROUGHPUT, Observation, Timings, just_long_enough, known

MOST_CLIENTS, LONGEST_PROMPT_TOKENS = 128, 16384
_SHORT_TOKENS, _DECODE_TOKENS, _HOLD_TOKENS = 8, 48, 192
_PREFILL_TOKENS = (128, 512, 2048, 8192)
_CONTEXT_TOKENS = 4096
# Probes fill at most this share of the KV cache, so that none is preempted.
_KV_SHARE = 0.8
_MOST_REQUESTS = 4000
# A timed run gets this many times a short probe's time.
_RUN_SHARE = 5
# The rates of the open-loop runs, as shares of the capacity that a closed loop showed.
_LOADS = ((0.35, "fit"), (0.55, "test"), (0.75, "fit"), (0.85, "test"))
_LONE_FIGURES = ("mean_tpot_ms", "p10_ttft_ms", "p50_ttft_ms", "mean_ttft_ms")
_STEADY_FIGURES, _LEAST_NOISE = ("mean_tpot_ms", "p10_ttft_ms", "p50_ttft_ms"), 0.015
_RUN_FIGURES = ("mean_tpot_ms", "p50_ttft_ms", "mean_ttft_ms")


class Sender(Protocol):
    @property
    def left_s(self) -> float: ...

    def send(self, traffic: Replay, for_s: float) -> Timings | None:
        """Of the first requests: a closed loop starts none after `for_s`. None if time ran out."""


class Probe(NamedTuple):
    name: str
    adapters: int  # 0 is the base model
    clients: int | None  # of a closed loop
    lengths: Lengths | None = None  # None is a timed run's mix
    load: float = 0.0
    split: str = "fit"
    waiting: int = 0  # requests that queue behind one long request in each slot

    @property
    def share(self) -> int:
        return 1 if self.lengths else _RUN_SHARE


def adapters_to_use(served: int, slots: int) -> int:
    return min(served, 2 * slots + 2)


class Prober:
    def __init__(self, estimate: Profile, config: ServerConfig, adapters: int) -> None:
        """`estimate` has the server's own KV cache."""
        self._config, self._adapters, self._engine = config, adapters, estimate.engine
        self._kv_tokens = _KV_SHARE * estimate.kv_tokens(config.slots, config.max_rank or 1)
        each_tokens = _SHORT_TOKENS + _DECODE_TOKENS + self._engine.block_tokens
        fitting = min(MOST_CLIENTS, self._engine.max_sequences, self._kv_tokens // each_tokens)
        self._most_clients = max(1, int(fitting))
        self._step_s, self._capacity_per_s = 0.0, 0.0

    def observe(self, sender: Sender) -> list[Observation]:
        """The short probes come before the runs and again after, since a machine's speed drifts."""
        short = list(self._short_probes())
        probes, found = [*short, *self._timed_runs(), *short], []
        for number, probe in enumerate(probes):
            # One more share is kept back, for the requests that are open at the end.
            for_s = sender.left_s * probe.share / (1 + sum(each.share for each in probes[number:]))
            traffic = self._traffic(probe, for_s, seed=number)
            if (timings := sender.send(traffic, for_s)) is None:
                break
            found.append(self._observation(probe, traffic, timings))
        noise = _noise_between(found[: len(short)], found[len(probes) - len(short) :])
        pairs = zip(probes, found, strict=False)
        return [each._replace(noise=noise) if probe.lengths else each for probe, each in pairs]

    def _short_probes(self) -> Iterator[Probe]:
        most, one = self._most_clients, min(1, self._adapters)
        some, resident = max(1, most // 4), min(self._config.slots, self._adapters)
        decodes = {(1, 0), (most, 0), (1, one), (some, one), (most, one)}
        decodes |= {(clients, min(clients, resident)) for clients in (some, most)}
        for clients, adapters in sorted(decodes):
            yield self._probe("decode", adapters, clients, _SHORT_TOKENS, _DECODE_TOKENS)
        for clients in sorted({max(1, some // 4), some}):
            yield self._probe("context", one, clients, _CONTEXT_TOKENS, 2 * _DECODE_TOKENS)
        longest = min(LONGEST_PROMPT_TOKENS, self._room_tokens(1) - 2 * _SHORT_TOKENS)
        prompts = {(one, min(tokens, longest)) for tokens in (*_PREFILL_TOKENS, longest)}
        for adapters, tokens in sorted({*prompts, (0, min(2048, longest))}):
            yield self._probe("prefill", adapters, 1, tokens, 2 * _SHORT_TOKENS)
        if self._adapters > self._config.slots:  # going round one more than fits misses each time
            yield self._probe("slot misses", self._config.slots + 1, 1, _SHORT_TOKENS, 2)
            if (slots := self._config.slots) <= self._most_clients:
                holders = self._probe("slot queue", slots + 1, slots, _SHORT_TOKENS, _HOLD_TOKENS)
                yield holders._replace(clients=None, waiting=MOST_CLIENTS)

    def _timed_runs(self) -> Iterator[Probe]:
        for clients, split in ((self._most_clients, "fit"), (self._most_clients // 2 or 1, "test")):
            yield Probe(f"run: {clients} at once", self._adapters, clients, split=split)
        for load, split in _LOADS:
            yield Probe(f"run: {load:.0%} of capacity", self._adapters, None, None, load, split)

    def _probe(self, kind: str, adapters: int, clients: int, prompt: int, output: int) -> Probe:
        output = max(2, min(output, self._room_tokens(clients) // 2))
        prompt = max(1, min(prompt, self._room_tokens(clients) - output))
        name = f"{kind}: {clients} at once, {adapters} adapters, {prompt} + {output} tokens"
        return Probe(name, adapters, clients, Lengths.fixed(prompt, output))

    def _room_tokens(self, clients: int) -> int:
        room_tokens = int(self._kv_tokens / clients) - self._engine.block_tokens
        return min(room_tokens, self._engine.max_model_len)

    def _traffic(self, probe: Probe, for_s: float, seed: int) -> Replay:
        if probe.waiting and probe.lengths:
            return self._queue_traffic(probe.lengths, probe.waiting)
        generator = np.random.default_rng(seed)
        arrival_s = np.zeros(_MOST_REQUESTS)
        if probe.clients is None:
            gaps_s = generator.exponential(1 / (probe.load * self._capacity_per_s), _MOST_REQUESTS)
            arrival_s = gaps_s.cumsum() - gaps_s[0]
            arrival_s = arrival_s[arrival_s <= for_s]
        count, lengths = len(arrival_s), probe.lengths or self._mixed_lengths(for_s)
        adapter = (
            np.arange(count) % probe.adapters if probe.adapters else np.full(count, BASE_MODEL)
        )
        if probe.adapters and not probe.lengths:
            weights = 1 / np.arange(1, probe.adapters + 1)
            adapter = generator.choice(probe.adapters, count, p=weights / weights.sum())
        pairs = generator.integers(len(lengths.prompt_tokens), size=count)
        return Replay(
            arrival_s,
            adapter,
            lengths.prompt_tokens[pairs],
            lengths.output_tokens[pairs],
            [self._config.max_rank or 1] * probe.adapters,
            concurrency=probe.clients,
        )

    def _queue_traffic(self, holding: Lengths, waiting: int) -> Replay:
        """Those that wait have one token each, so TPOT is that of the holders."""
        slots = self._config.slots
        adapter = np.minimum(np.arange(slots + waiting), slots)
        waits = adapter == slots
        return Replay(
            waits * 4 * self._step_s,
            adapter,
            np.where(waits, 2, holding.prompt_tokens[0]),
            np.where(waits, 1, holding.output_tokens[0]),
            [self._config.max_rank or 1] * (slots + 1),
        )

    def _mixed_lengths(self, for_s: float) -> Lengths:
        """ShareGPT's, shortened until four of the longest fit, and any ends well within the run."""
        usual = Lengths.sharegpt()
        share = min(1, self._room_tokens(4) / usual.longest_request_tokens)
        output_share = min(share, for_s / (4 * self._step_s * usual.longest_output_tokens))
        return Lengths(
            np.maximum(1, share * usual.prompt_tokens).astype(int),
            np.maximum(2, output_share * usual.output_tokens).astype(int),
        )

    def _observation(self, probe: Probe, traffic: Replay, timings: Timings) -> Observation:
        count = len(timings.arrival_s)
        # The first round finds the slots as the probe before left them.
        first = (
            max(probe.clients or 0, probe.adapters) if probe.lengths and not probe.waiting else 0
        )
        first *= count >= 2 * first
        requests = traffic.requests.take(slice(count))
        if probe.clients is None:
            requests = requests._replace(arrival_s=timings.arrival_s)
        judged = timings.take(slice(first, None))
        wanted: tuple[str, ...] = _LONE_FIGURES if probe.clients == 1 else _RUN_FIGURES
        if probe.clients and not probe.lengths:
            wanted = (*_RUN_FIGURES, THROUGHPUT)
            self._capacity_per_s = self._capacity_per_s or count / timings.end_s.max()
        elif probe.waiting:
            wanted = ("mean_tpot_ms",)
        elif probe.lengths and probe.clients != 1:  # a wave's order of arrival is chance
            wanted = ("mean_tpot_ms", "mean_ttft_ms")
        figures = known(judged.figures(wanted, requests.output_tokens[first:].sum()))
        self._step_s = self._step_s or float(judged.e2e_ms.mean()) / 1e3 / _DECODE_TOKENS
        sent = Replay.of(requests, traffic.ranks, concurrency=probe.clients)
        config = just_long_enough(self._config, sent)
        return Observation(probe.name, probe.split, sent, config, figures, range(first, count))


def _noise_between(first: list[Observation], again: list[Observation]) -> dict[str, float]:
    """On a steady machine, the short probes can be trusted far more than a timed run."""
    changes = defaultdict(list)
    for one, other in zip(first, again, strict=False):
        for name in one.figures.keys() & other.figures.keys() & set(_STEADY_FIGURES):
            changes[name].append(abs(np.log(one.figures[name] / other.figures[name])))
    return {name: max(_LEAST_NOISE, float(np.mean(each))) for name, each in changes.items()}
