"""One group's traffic under one stress, on which servers are tried."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome
from loratwin.core.twin.routers import Weights
from loratwin.core.workload import BASE_MODEL, Replay
from loratwin.core.workload.requests import MAX_DURATION_S
from loratwin.plan.demand import LEAST_STEADY_S, Demand
from loratwin.plan.fleet import Servers, Stress
from loratwin.plan.shares import Group
from loratwin.plan.stretches import (
    LEAST_STRETCH_REQUESTS,
    Finished,
    Stretch,
    slo_ratio,
    worst_stretches,
)
from loratwin.plan.tenants import Tail, worst_tail

# A long log is replayed in parts of about this many requests, so that the memory is bounded.
PART_REQUESTS = 2_000_000
# A shorter log is also replayed in laps for this long, so that a slowly growing queue shows.
LAPS_S = 1000.0
# Where chance plays a part, there are as many draws as these requests allow, from 2 to 8.
_REQUESTS_IN_ALL_DRAWS, _DRAWS = 400_000, (2, 8)
# A part of the log is replayed with this share of a stretch before and after it, unjudged.
_AROUND = 0.1
# Above any ratio of latencies, so that a server that drops requests is worse than any other.
_DROPPING_RATIO = 1e9
_COLUMNS = ("adapter", "ttft_ms", "tpot_ms")


class Probe(NamedTuple):
    """A part of the log that stands in for the whole while a search runs."""

    start_s: float = 0.0
    end_s: float = math.inf
    draw: int = 0
    laps: int = 1


class Result(NamedTuple):
    slo_ratio: float  # the largest of any figure to its target, so 1 or less passes
    probe: Probe  # that shows it
    stretches: list[Stretch]  # the worst; none if some requests never finish
    finished: Finished | None = None
    peak_kv_shares: NDArray = np.zeros(1)


class Trial:
    def __init__(
        self, demand: Demand, slo: Slo, group: Group, stress: Stress, whole_log_rule: bool = False
    ) -> None:
        self.demand, self.slo, self.group, self.stress = demand, slo, group, stress
        self.adapters, self.peak = demand.adapters(group), demand.peak(group)
        self.ranks = demand.log.ranks[self.adapters]
        self._replays: dict[Probe, Replay] = {}
        self._whole_log_rule = whole_log_rule
        self._numbers = np.append(self.adapters, np.int32(BASE_MODEL))  # in the log

    @cached_property
    def busiest(self) -> Probe:
        span_s, peak = self.demand.log.span_s, self.peak
        if LEAST_STEADY_S <= span_s < LAPS_S:
            # An even number, so that the two halves of the run are alike.
            lap_requests = 1 + self.stress.load * peak.requests * span_s / peak.length_s
            pairs = min(math.ceil(LAPS_S / span_s / 2), int(PART_REQUESTS / lap_requests / 2))
            return Probe(laps=max(1, 2 * pairs))
        if peak.requests * self.stress.load < LEAST_STRETCH_REQUESTS and span_s < MAX_DURATION_S:
            return Probe()
        return Probe(peak.start_s, peak.start_s + peak.length_s)

    def is_hopeless(self, replicas: int) -> bool:
        """The tokens alone take longer than the stretch and the wait that the target allows."""
        wait = self.slo.ttft_ms / 1e3 / self.peak.length_s if self.busiest.laps == 1 else 0
        return self.peak.work * self.stress.load > replicas * (1 + wait)

    def replay(self, probe: Probe) -> Replay:
        """Its times count from `origin_s`, and its adapters are numbered within the group."""
        if probe not in self._replays:
            self._replays[probe] = self._new_replay(probe)
        return self._replays[probe]

    def origin_s(self, probe: Probe) -> float:
        """A prefix cache takes longer to fill than a queue does."""
        share = _AROUND if self.demand.log.requests.prefixes is None else 1
        return max(0.0, probe.start_s - share * self.demand.stretch_s)

    def run(self, servers: Servers, probe: Probe) -> Outcome:
        return servers.run(self.replay(probe), self.stress.slower, probe.draw)

    def ratio(self, servers: Servers, probe: Probe) -> float:
        outcome = self.run(servers, probe)
        is_one_stretch = probe.laps == 1 and probe.end_s < math.inf
        if not (is_one_stretch and outcome.finished == outcome.arrived):
            return self.judge([(probe, outcome)]).slo_ratio
        arrival_s = outcome.requests["arrival_s"] + self.origin_s(probe)
        is_judged = (arrival_s >= probe.start_s) & (arrival_s < probe.end_s)
        adapter, ttft_ms, tpot_ms = (outcome.requests[name][is_judged] for name in _COLUMNS)
        ratio = slo_ratio(self.slo, ttft_ms, tpot_ms)[0]
        tail = self._worst_tail(self._numbers[adapter], ttft_ms, ratio)
        return tail.ttft_ms / self.slo.ttft_ms if tail else ratio

    def on_whole_log(self, servers: Servers) -> Iterator[Result]:
        """For every draw, and then in laps if the log is short."""
        log = self.demand.log
        draws = 1 + (log.system_prompt_tokens is not None)
        is_random = isinstance(servers.router, Weights) and servers.replicas > 1
        if is_random or log.is_drawn or any(share.weight < 1 for share in self.group):
            draws = int(np.clip(_REQUESTS_IN_ALL_DRAWS // len(log.requests.adapter), *_DRAWS))
        for draw in range(draws):
            parts = (Probe(*times_s, draw) for times_s in pairwise(self._cuts_s))
            yield self.judge(
                (part, servers.run(self._new_replay(part), self.stress.slower, draw))
                for part in parts
            )
        if self.busiest.laps > 1:
            yield self.judge([(self.busiest, self.run(servers, self.busiest))])

    def first_miss(self, servers: Servers) -> Probe | None:
        return next((r.probe for r in self.on_whole_log(servers) if r.slo_ratio > 1), None)

    def judge(self, runs: Iterator[tuple[Probe, Outcome]] | list[tuple[Probe, Outcome]]) -> Result:
        """Runs of parts that follow each other, as one."""
        parts, kv_shares = [], np.zeros(1)
        for probe, outcome in runs:
            if outcome.status == "no_memory":
                return Result(math.inf, probe, [])
            replicas = outcome.per_replica
            peaks = outcome.peak_kv_share if replicas is None else replicas["peak_kv_share"]
            kv_shares = np.maximum(kv_shares, peaks)
            if outcome.unfinished:
                ratio = _DROPPING_RATIO * outcome.arrived / (1 + outcome.finished)
                return Result(ratio, probe, [], None, kv_shares)
            parts.append(self._finished(probe, outcome))
        finished = Finished.merged(parts)
        is_lapped, span_s = probe.laps > 1, self.demand.log.span_s
        stretch_s = math.inf if is_lapped else self.demand.stretch_s
        stretches = worst_stretches(finished, self.slo, stretch_s)
        ratio, start_s, end_s, *_ = max(stretches, default=(0.0, *probe))
        worst = probe if is_lapped else Probe(start_s, end_s, probe.draw)
        if is_lapped:
            ratio = max(ratio, self.slo.assess(outcome).slo_ratio)
        once = slice(finished.arrival_s.searchsorted(span_s) if is_lapped else None)
        if tail := self._worst_tail(finished.adapter[once], finished.ttft_ms[once], ratio):
            ratio = tail.ttft_ms / self.slo.ttft_ms
            if ratio > 1:
                figures = (tail.requests, tail.ttft_ms, stretches[0].tpot_ms, tail.adapters)
                stretches.append(Stretch(ratio, 0.0, span_s, *figures))
                worst = Probe(draw=probe.draw) if span_s < MAX_DURATION_S else worst
        return Result(ratio, worst, stretches, None if is_lapped else finished, kv_shares)

    def _worst_tail(self, adapter: NDArray, ttft_ms: NDArray, above_ratio: float) -> Tail | None:
        if self._whole_log_rule:
            return None
        above_ms = above_ratio * self.slo.ttft_ms
        return worst_tail(
            adapter, ttft_ms, self.demand.classes, self.slo, self.stress.load, above_ms
        )

    @cached_property
    def _cuts_s(self) -> list[float]:
        log, peak = self.demand.log, self.peak
        most = min(len(log.requests.adapter), peak.requests * log.span_s / peak.length_s)
        parts = max(most * self.stress.load / PART_REQUESTS, 1.1 * log.span_s / MAX_DURATION_S)
        parts = min(math.ceil(parts), int(log.span_s / peak.length_s))
        return [*np.linspace(0, log.span_s, max(1, parts), endpoint=False).tolist(), math.inf]

    def _new_replay(self, probe: Probe) -> Replay:
        origin_s = self.origin_s(probe)
        end_s = probe.end_s + _AROUND * self.demand.stretch_s
        if self.demand.log.span_s > MAX_DURATION_S:  # a quiet stretch can be longer than any run
            end_s = min(end_s, origin_s + MAX_DURATION_S)
        requests = self.demand.requests(
            self.group, origin_s, end_s, self.stress.load, probe.draw, probe.laps
        )
        numbers = np.full(len(self.demand.log.names) + 1, BASE_MODEL, np.int32)
        numbers[self.adapters] = np.arange(len(self.adapters))
        arrival_s, adapter = requests.arrival_s - origin_s, numbers[requests.adapter]
        own = requests._replace(arrival_s=arrival_s, adapter=adapter)
        return self.demand.log.replay(own, self.adapters)

    def _finished(self, probe: Probe, outcome: Outcome) -> Finished:
        requests, origin_s = outcome.requests, self.origin_s(probe)
        order = np.argsort(requests["arrival_s"])
        arrival_s = requests["arrival_s"][order] + origin_s
        judged = slice(*arrival_s.searchsorted([probe.start_s, probe.end_s]))
        adapter, *latencies = (requests[name][order[judged]] for name in _COLUMNS)
        return Finished(arrival_s[judged], self._numbers[adapter], *latencies)
