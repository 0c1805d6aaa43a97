"""A whole fleet on the whole log: as logged, and with the headroom on slower servers."""

import math
from collections import defaultdict
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.parallel import in_parallel
from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.demand import Demand
from loratwin.plan.stored import Latencies
from loratwin.plan.stretches import Stretch, stretches_of, upper_tail_ms
from loratwin.plan.trial import Probe, Route, Trial, Worst

_KEPT = np.dtype([("arrival_s", "f8"), ("adapter", "i4"), ("ttft_ms", "f4"), ("tpot_ms", "f4")])


class ServerRun(NamedTuple):
    stretches: list[Stretch]  # none if it does not finish every request
    peak_kv_share: float


class RouteRun(NamedTuple):
    worst: Worst
    servers: list[ServerRun]


class FleetRun(NamedTuple):
    """At one load. Times are the log's own."""

    load: float
    routes: list[RouteRun]
    stretches: list[Stretch]  # of all servers together
    latencies: Latencies
    adapter_p99_ms: dict[int, float]
    slo_ratio: float


class Verdict:
    """All requests together must meet the target in every stretch.

    So must those of each route, unless the fleet `is_judged_together`.
    """

    def __init__(
        self,
        demand: Demand,
        slo: Slo,
        routes: list[Route],
        scale: float = 1.0,
        is_judged_together: bool = False,
    ) -> None:
        self.demand, self.slo, self.routes = demand, slo, routes
        self.is_judged_together = is_judged_together
        self._scale = scale

    @cached_property
    def runs(self) -> list[FleetRun]:
        """As logged and profiled, and then with the headroom and the margin if there are any."""
        cautious = (self._scale * (1 + self.slo.headroom), self.routes[0].servers.slower)
        cases = list(dict.fromkeys([(self._scale, 0.0), cautious]))
        if len(self.routes) == 1:
            return in_parallel(lambda case: self._run_fleet(*case), cases)
        return [self._run_fleet(*case) for case in cases]

    def holds_when(self, slower: float) -> bool:
        """Whether the target is met on servers that are so much slower than the profile."""
        load = self._scale * (1 + self.slo.headroom)
        return self.runs[0].slo_ratio <= 1 and self._run_fleet(load, slower).slo_ratio <= 1

    @property
    def slo_ratio(self) -> float:
        return max(run.slo_ratio for run in self.runs)

    def route_ratio(self, number: int) -> float:
        return max(run.routes[number].worst.slo_ratio for run in self.runs)

    def with_route(self, number: int, route: Route) -> "Verdict":
        routes = [*self.routes[:number], route, *self.routes[number + 1 :]]
        return Verdict(self.demand, self.slo, routes, self._scale, self.is_judged_together)

    def worst_route(self) -> tuple[int, FleetRun]:
        """Its number, in the first run that misses, or else in the last."""
        run = next((run for run in self.runs if run.slo_ratio > 1), self.runs[-1])
        return max(range(len(run.routes)), key=lambda number: run.routes[number].worst), run

    def _run_fleet(self, load: float, slower: float) -> FleetRun:
        slowed = [route.slowed(slower) for route in self.routes]
        routes, draws = zip(*in_parallel(partial(self._run_route, load), slowed), strict=True)
        if not all(draws):
            return FleetRun(load, list(routes), [], Latencies(), {}, math.inf)
        ratios = [] if self.is_judged_together else [route.worst.slo_ratio for route in routes]
        for draw in reversed(range(max(map(len, draws)))):  # the first gives the figures
            requests = np.concatenate([its[draw % len(its)] for its in draws])
            stretches = stretches_of(requests, self.slo, self.demand.window_s)
            ratios += [stretch.slo_ratio for stretch in stretches]
        del draws
        latencies = latencies_of(requests["ttft_ms"], requests["tpot_ms"])
        by_adapter = _p99_by_adapter(requests) if (load, slower) == (self._scale, 0) else {}
        return FleetRun(load, list(routes), stretches, latencies, by_adapter, max(ratios))

    def _run_route(self, load: float, route: Route) -> tuple[RouteRun, list[NDArray]]:
        """Also its requests in each draw that is needed, unless some never finish."""
        trial, replicas = Trial(self.demand, self.slo, route.group, load), route.servers.replicas
        worst, homes, kv_shares = Worst(0.0, trial.first_probe), [], np.zeros(replicas)
        parts: dict[int, list[NDArray]] = defaultdict(list)
        is_whole = True
        for probe, outcome in trial.runs(route.servers):
            worst = max(worst, trial.worst_in(outcome, probe))
            if probe.in_laps or (probe.draw and not self.is_judged_together):
                continue
            is_whole &= outcome.status != "no_memory" and not outcome.unfinished
            parts[probe.draw].append(_in_log_terms(outcome, trial, probe))
            if outcome.per_replica is None:
                kv_shares = np.maximum(kv_shares, outcome.peak_kv_share)
            else:
                kv_shares = np.maximum(kv_shares, outcome.per_replica["peak_kv_share"])
                homes.append(outcome.requests["replica"].astype(np.int16))
        if not is_whole:
            return RouteRun(worst, [ServerRun([], share) for share in kv_shares.tolist()]), []
        draws = list(map(np.concatenate, parts.values()))
        by_server = _split(draws[0], np.concatenate(homes), replicas) if homes else draws[:1]
        stretches = [stretches_of(own, self.slo, self.demand.window_s) for own in by_server]
        return RouteRun(worst, list(map(ServerRun, stretches, kv_shares.tolist()))), draws


def latencies_of(ttft_ms: NDArray, tpot_ms: NDArray) -> Latencies:
    """NaN is a latency that is not known."""
    ttft_ms, tpot_ms = ttft_ms[~np.isnan(ttft_ms)], tpot_ms[~np.isnan(tpot_ms)]
    return Latencies(
        p50_ttft_ms=finite(upper_tail_ms(ttft_ms, 0.5)) if len(ttft_ms) else None,
        p99_ttft_ms=finite(upper_tail_ms(ttft_ms)) if len(ttft_ms) else None,
        mean_tpot_ms=finite(float(tpot_ms.mean(dtype=float))) if len(tpot_ms) else None,
    )


def finite(latency_ms: float) -> float | None:
    return round(latency_ms, 2) if math.isfinite(latency_ms) else None


def _in_log_terms(outcome: Outcome, trial: Trial, probe: Probe) -> NDArray:
    requests, finished = np.empty(len(outcome.requests), _KEPT), outcome.requests
    requests["arrival_s"] = finished["arrival_s"] * trial.load + probe.window.start_s
    requests["adapter"] = trial.demand.numbers(trial.group)[finished["adapter"]]
    requests["ttft_ms"], requests["tpot_ms"] = finished["ttft_ms"], finished["tpot_ms"]
    return requests


def _p99_by_adapter(requests: NDArray) -> dict[int, float]:
    keys = (requests["adapter"] - BASE_MODEL).astype(np.uint16)
    by_adapter = enumerate(_split(requests["ttft_ms"], keys, int(keys.max()) + 1), BASE_MODEL)
    return {adapter: upper_tail_ms(ttft_ms) for adapter, ttft_ms in by_adapter if len(ttft_ms)}


def _split(values: NDArray, keys: NDArray, count: int) -> list[NDArray]:
    ends = np.bincount(keys, minlength=count).cumsum()
    return np.split(values[np.argsort(keys, kind="stable")], ends[:-1])
