"""One group's traffic at one load, on which servers are tried."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from loratwin.core.profile import Profile
from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome, ServerConfig, simulate, simulate_fleet
from loratwin.core.twin.routers import Router, Weights
from loratwin.core.workload import Replay, Requests
from loratwin.core.workload.prefixes import joined_laps
from loratwin.plan.demand import LEAST_STEADY_S, MAX_RUN_REQUESTS, MOST_DRAWS, Demand, Window
from loratwin.plan.shares import Group
from loratwin.plan.stretches import LEAST_STRETCH_REQUESTS, stretches_of, worst_of

# A shorter log is also replayed in laps for this long, so that a slowly growing queue shows.
_LAPS_S = 1000.0
# Random routing is drawn as often as this many requests allow, from twice to `MOST_DRAWS` times.
_REQUESTS_IN_ALL_DRAWS = 400_000
# Above any ratio of latencies, so that a server that drops requests is worse than any other.
_DROPPING_RATIO = 1e9


class Servers(NamedTuple):
    """One server, or several alike behind a router."""

    profile: Profile
    config: ServerConfig
    replicas: int = 1
    router: Router | None = None
    slower: float = 0.0  # than the profile

    def run(self, replay: Replay, draw: int = 0) -> Outcome:
        profile = self.profile.slowed(self.slower)
        if self.router is None:
            return simulate(profile, replay, self.config)
        router = self.router.model_copy(update={"seed": draw})
        return simulate_fleet(profile, replay, [self.config] * self.replicas, router)

    def with_config(self, **changes: Any) -> "Servers":
        return self._replace(config=replace(self.config, **changes))


class Route(NamedTuple):
    """Some of the traffic, and the servers that get it. A pool is one route, a placement many."""

    group: Group
    servers: Servers

    def slowed(self, slower: float) -> "Route":
        return Route(self.group, self.servers._replace(slower=slower))


class Probe(NamedTuple):
    """A part of the log that stands in for the whole while a search runs."""

    window: Window
    draw: int = 0
    lead_s: float = 0.0  # replayed before the window and not judged: it fills queues and caches
    in_laps: bool = False


class Worst(NamedTuple):
    slo_ratio: float
    probe: Probe


class Trial:
    """`load` compresses the log's time, which keeps its bursts."""

    def __init__(self, demand: Demand, slo: Slo, group: Group, load: float) -> None:
        self.demand, self.slo, self.group, self.load = demand, slo, group, load
        self.ranks, self.peak = demand.ranks(group), demand.peak_window(group)
        self._replays: dict[Probe, Replay] = {}

    @cached_property
    def first_probe(self) -> Probe:
        demand = self.demand
        if LEAST_STEADY_S <= demand.log.span_s < _LAPS_S:
            return Probe(demand.whole, in_laps=True)
        if self.peak.requests < LEAST_STRETCH_REQUESTS:
            return Probe(demand.whole)
        return self._probe_of(self.peak.window, 0, with_lead=demand.has_prefixes)

    def replay(self, probe: Probe) -> Replay:
        if probe not in self._replays:
            self._replays[probe] = self._new_replay(probe)
        return self._replays[probe]

    def slo_ratio(self, servers: Servers, probe: Probe) -> float:
        return self.ratio_of(servers.run(self.replay(probe), probe.draw), probe)

    def ratio_of(self, outcome: Outcome, probe: Probe) -> float:
        """The largest ratio of a figure to its target, in a run of `probe`."""
        return self.worst_in(outcome, probe).slo_ratio

    def worst(self, servers: Servers) -> Worst:
        """Over all `runs`, or the first of them that misses."""
        worst = Worst(0.0, self.first_probe)
        for probe, outcome in self.runs(servers):
            worst = max(worst, self.worst_in(outcome, probe))
            if worst.slo_ratio > 1:
                break
        return worst

    def runs(self, servers: Servers) -> Iterator[tuple[Probe, Outcome]]:
        """The whole log, for every draw. A short log is also run in laps."""
        log = self.demand.log
        draws = 1 + (log.system_prompt_tokens is not None)
        is_random = isinstance(servers.router, Weights) and servers.replicas > 1
        if is_random or log.is_drawn or any(share.weight < 1 for share in self.group):
            draws = min(MOST_DRAWS, max(2, _REQUESTS_IN_ALL_DRAWS // len(log.requests.adapter)))
        for draw, window in product(range(draws), self.demand.parts(self.group)):
            probe = Probe(window, draw)
            # A part of a long log is not kept, since all of them together may not fit in memory.
            is_kept = window == self.demand.whole and draw == 0
            replay = self.replay(probe) if is_kept else self._new_replay(probe)
            yield probe, servers.run(replay, draw)
        if self.first_probe.in_laps:
            yield self.first_probe, servers.run(self.replay(self.first_probe))

    def worst_in(self, outcome: Outcome, probe: Probe) -> Worst:
        if outcome.status == "no_memory":
            return Worst(math.inf, probe)
        if outcome.unfinished:
            return Worst(_DROPPING_RATIO * outcome.arrived / (1 + outcome.finished), probe)
        if probe.in_laps:
            return Worst(self.slo.assess(outcome).slo_ratio, probe)
        requests, lead_s = outcome.requests, probe.lead_s / self.load
        if lead_s:
            requests = requests[requests["arrival_s"] >= lead_s]
            requests["arrival_s"] -= lead_s
        worst = worst_of(stretches_of(requests, self.slo, self.demand.window_s / self.load))
        if worst is None:
            return Worst(0.0, probe)
        start_s, length_s = (time_s * self.load for time_s in worst.window)
        window = Window(probe.window.start_s + start_s, length_s)
        return Worst(worst.slo_ratio, self._probe_of(window, probe.draw, with_lead=True))

    def _probe_of(self, window: Window, draw: int, with_lead: bool) -> Probe:
        return Probe(window, draw, with_lead * min(window.start_s, self.demand.window_s))

    def _new_replay(self, probe: Probe) -> Replay:
        start_s, length_s = probe.window
        window = Window(start_s - probe.lead_s, length_s + probe.lead_s)
        requests = self.demand.requests(self.group, window, probe.draw)
        if probe.in_laps:
            requests = _in_laps(requests, self.demand.log.span_s)
        requests = _densest(requests)
        return Replay.of(requests._replace(arrival_s=requests.arrival_s / self.load), self.ranks)


def _in_laps(lap: Requests, lap_s: float) -> Requests:
    """An even number of them, so that the two halves of the run are alike."""
    pairs = min(math.ceil(_LAPS_S / lap_s / 2), MAX_RUN_REQUESTS // max(1, 2 * len(lap.adapter)))
    starts_s = lap_s * np.arange(max(1, 2 * pairs))
    return joined_laps([lap._replace(arrival_s=lap.arrival_s + each_s) for each_s in starts_s])


def _densest(requests: Requests) -> Requests:
    """All of them; or, if one run cannot hold them, those that come closest together."""
    if len(requests.arrival_s) <= MAX_RUN_REQUESTS:
        return requests
    spans_s = requests.arrival_s[MAX_RUN_REQUESTS:] - requests.arrival_s[:-MAX_RUN_REQUESTS]
    start = int(spans_s.argmin())
    return requests.take(slice(start, start + MAX_RUN_REQUESTS))
