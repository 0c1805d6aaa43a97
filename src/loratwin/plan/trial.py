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
from loratwin.core.workload import BASE_MODEL, Replay, Requests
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
from loratwin.plan.tiers import Targets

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
_NOTHING = Stretch(0.0, 0.0, 0.0, 0, 0.0, 0.0)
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
    missing_tiers: frozenset[int] = frozenset()


class Trial:
    def __init__(self, demand: Demand, targets: Targets, group: Group, stress: Stress) -> None:
        self.demand, self.targets, self.group, self.stress = demand, targets, group, stress
        self.adapters, self.peak = demand.adapters(group), demand.peak(group)
        self.ranks = demand.log.ranks[self.adapters]
        self.tiers = list(targets.in_group(group))
        self._replays: dict[Probe, Replay] = {}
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
        wait_s = max(self.targets.slos[tier].ttft_ms for tier in self.tiers) / 1e3
        wait = wait_s / self.peak.length_s if self.busiest.laps == 1 else 0
        return self.peak.work * self.stress.load > replicas * (1 + wait)

    def replay(self, probe: Probe) -> Replay:
        """Its times count from `origin_s`, and its adapters are numbered within the group."""
        if probe not in self._replays:
            self._replays[probe] = self._new_replay(probe)
        return self._replays[probe]

    def forget(self, probe: Probe) -> None:
        self._replays.pop(probe, None)

    def origin_s(self, probe: Probe) -> float:
        """A prefix cache takes longer to fill than a queue does."""
        share = _AROUND if self.demand.log.requests.prefixes is None else 1
        return max(0.0, probe.start_s - share * self.demand.stretch_s)

    def run(self, servers: Servers, probe: Probe, replay: Replay | None = None) -> Outcome:
        replay = replay or self.replay(probe)
        return servers.run(replay, self.stress.slower, probe.draw, self.origin_s(probe))

    def ratio(self, servers: Servers, probe: Probe) -> float:
        outcome = self.run(servers, probe)
        is_one_stretch = probe.laps == 1 and probe.end_s < math.inf
        if not (is_one_stretch and outcome.finished == outcome.arrived):
            return self.judge([(probe, outcome)]).slo_ratio
        arrival_s = outcome.requests["arrival_s"] + self.origin_s(probe)
        is_judged = (arrival_s >= probe.start_s) & (arrival_s < probe.end_s)
        adapter, ttft_ms, tpot_ms = (outcome.requests[name][is_judged] for name in _COLUMNS)
        tiers = self.targets.apart(
            Finished(arrival_s[is_judged], self._numbers[adapter], ttft_ms, tpot_ms)
        )
        return max((self._as_one_stretch(slo, own) for _, slo, own in tiers), default=0.0)

    def on_whole_log(self, servers: Servers) -> Iterator[Result]:
        """For every draw, and then in laps if the log is short."""
        log = self.demand.log
        draws = 1 + (log.system_prompt_tokens is not None)
        is_random = isinstance(servers.router, Weights) and servers.replicas > 1
        if is_random or log.is_drawn or any(share.weight < 1 for share in self.group):
            draws = int(np.clip(_REQUESTS_IN_ALL_DRAWS // len(log.requests.adapter), *_DRAWS))
        for draw in range(draws):
            parts = (Probe(*times_s, draw) for times_s in pairwise(self._cuts_s))
            yield self.judge((p, self.run(servers, p, self._new_replay(p))) for p in parts)
        if self.busiest.laps > 1:
            yield self.judge([(self.busiest, self.run(servers, self.busiest))])

    def first_miss(self, servers: Servers) -> Probe | None:
        return next((r.probe for r in self.on_whole_log(servers) if r.slo_ratio > 1), None)

    def judge(self, runs: Iterator[tuple[Probe, Outcome]] | list[tuple[Probe, Outcome]]) -> Result:
        """Runs of parts that follow each other, as one."""
        parts, kv_shares = list[Finished](), np.zeros(1)
        for probe, outcome in runs:
            if outcome.status == "no_memory":
                return Result(math.inf, probe, [], missing_tiers=frozenset(self.tiers))
            replicas = outcome.per_replica
            peaks = outcome.peak_kv_share if replicas is None else replicas["peak_kv_share"]
            if parts and np.size(peaks) != len(kv_shares):  # replicas come and go
                kv_shares, peaks = kv_shares.max(keepdims=True), outcome.peak_kv_share
            kv_shares = np.maximum(kv_shares, peaks)
            if outcome.unfinished:
                ratio = _DROPPING_RATIO * outcome.arrived / (1 + outcome.finished)
                return Result(ratio, probe, [], None, kv_shares, frozenset(self.tiers))
            parts.append(self._finished(probe, outcome))
        finished, span_s = Finished.merged(parts), self.demand.log.span_s
        judged = [self._judged(*each, probe) for each in self.targets.apart(finished)]
        stretches = [stretch for _, _, own in judged for stretch in own]
        ratio, start_s, end_s, _, _, _, adapters, _ = max(stretches, default=_NOTHING)
        worst = Probe(start_s, end_s, probe.draw) if probe.laps == 1 and stretches else probe
        if adapters and span_s < MAX_DURATION_S:
            worst = Probe(draw=probe.draw)
        elif adapters:
            worst = Probe(*max(each for each in stretches if not each.adapters)[1:3], probe.draw)
        ratio = max((own for _, own, _ in judged), default=ratio)
        missing = frozenset(tier for tier, own, _ in judged if own > 1)
        kept = finished if probe.laps == 1 else None
        return Result(ratio, worst, stretches, kept, kv_shares, missing)

    def _judged(
        self, tier: int, slo: Slo, finished: Finished, probe: Probe
    ) -> tuple[int, float, list[Stretch]]:
        """One tier's ratio to its target, and its worst stretches."""
        is_lapped, span_s = probe.laps > 1, self.demand.log.span_s
        stretches = worst_stretches(finished, slo, math.inf if is_lapped else self.demand.stretch_s)
        ratio = max(stretches, default=_NOTHING).slo_ratio
        if is_lapped:
            growth = slo.queue_growth(finished.arrival_s, finished.ttft_ms)
            ratio = max(ratio, growth * (growth > 1))
            finished = finished.take(slice(finished.arrival_s.searchsorted(span_s)))
        if tail := self._worst_tail(slo, finished, ratio):
            ratio = tail.ttft_ms / slo.ttft_ms
            figures = (tail.requests, tail.ttft_ms, stretches[0].tpot_ms, tail.adapters)
            stretches += [Stretch(ratio, 0.0, span_s, *figures)] * (ratio > 1)
        return tier, ratio, [stretch._replace(tier=tier) for stretch in stretches]

    def _as_one_stretch(self, slo: Slo, finished: Finished) -> float:
        ratio = slo_ratio(slo, finished.ttft_ms, finished.tpot_ms)[0]
        tail = self._worst_tail(slo, finished, ratio)
        return tail.ttft_ms / slo.ttft_ms if tail else ratio

    def _worst_tail(self, slo: Slo, finished: Finished, above_ratio: float) -> Tail | None:
        if self.targets.whole_log_rule:
            return None
        rule = (self.demand.classes, slo, self.stress.load, above_ratio * slo.ttft_ms)
        return worst_tail(finished.adapter, finished.ttft_ms, *rule)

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
        return self.replay_of(own)

    def replay_of(self, requests: Requests) -> Replay:
        priorities = self.targets.priorities[self.targets.tier_of[self.adapters + 1]]
        return self.demand.log.replay(
            requests, self.adapters, priorities if self.tiers[1:] else None
        )

    def _finished(self, probe: Probe, outcome: Outcome) -> Finished:
        requests, origin_s = outcome.requests, self.origin_s(probe)
        order = np.argsort(requests["arrival_s"])
        arrival_s = requests["arrival_s"][order] + origin_s
        judged = slice(*arrival_s.searchsorted([probe.start_s, probe.end_s]))
        adapter, *latencies = (requests[name][order[judged]] for name in _COLUMNS)
        return Finished(arrival_s[judged], self._numbers[adapter], *latencies)
