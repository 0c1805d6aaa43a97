"""A whole fleet on the whole log: as logged, and with the headroom on slower servers."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.parallel import in_parallel
from loratwin.core.profile.schema import MOST_SLOWER
from loratwin.core.search.bisection import highest_count
from loratwin.core.twin.latency import tail_ms
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import Fleet, Route, Stress
from loratwin.plan.sizing import Problem
from loratwin.plan.stored import Latencies, Room
from loratwin.plan.stretches import Finished, Stretch, stretches_in_turn, worst_stretches
from loratwin.plan.trial import Probe

_MOST_TIMELINE_POINTS, _TIGHT_STRETCHES = 1000, 4
_LEAST_DOUBT = 0.2  # the room is also given for servers that are at least this much slower
# Growth is followed up to this many requests, within these multiples of the log, to this share.
_MOST_GROWN_REQUESTS, _MOST_LOADS, _WITHIN = 4_000_000, (2.4, 24), 0.02


class Case(NamedTuple):
    """One route under one stress, over all its draws."""

    slo_ratio: float
    number: int  # of the route in the fleet
    route: Route  # that one, or what it is after a loss
    stress: Stress
    probe: Probe  # the worst
    stretches: list[Stretch]  # none if some requests never finish
    logged_stretches: list[Stretch]  # of the first draw alone
    peak_kv_shares: NDArray
    is_after_loss: bool
    missing_tiers: frozenset[int]


class Run(NamedTuple):
    """The fleet under one stress. The figures are of all its requests together."""

    stress: Stress
    cases: list[Case]
    stretches: list[Stretch]  # the worst
    timeline: list[Stretch]
    latencies: Latencies
    adapter_p99_ms: dict[int, float]
    tier_latencies: dict[int, Latencies]
    route_ratios: list[float]  # of each route's stretches in turn, if they were asked for

    @property
    def slo_ratio(self) -> float:
        of_cases = [case.slo_ratio for case in self.cases]
        return max(of_cases + [stretch.slo_ratio for stretch in self.stretches])


class Verdict:
    """Each route must meet the target in every stretch, and so must all requests together."""

    def __init__(self, problem: Problem, fleet: Fleet, counts_stretches: bool = False) -> None:
        self.problem, self.fleet, self._counts_stretches = problem, fleet, counts_stretches
        self.logged, self.loaded = Stress(problem.scale), problem.stress

    @cached_property
    def runs(self) -> list[Run]:
        """As logged and profiled, and then with the headroom and the margin if there are any."""
        stresses = list(dict.fromkeys([self.logged, self.loaded]))
        is_one_route = len(self.fleet) == 1
        return in_parallel(self._run, stresses) if is_one_route else list(map(self._run, stresses))

    @property
    def holds(self) -> bool:
        return all(run.slo_ratio <= 1 for run in self.runs)

    @property
    def cases(self) -> list[Case]:
        return [case for run in self.runs for case in run.cases]

    @property
    def stretches(self) -> list[Stretch]:
        """The worst of each route, and of all together."""
        lists = [run.stretches for run in self.runs] + [case.stretches for case in self.cases]
        return [stretch for own in lists for stretch in own]

    @property
    def worst(self) -> Case:
        return max(self.cases, key=lambda case: case.slo_ratio)

    def keys(self) -> dict[str, Any]:
        """A plan's keys for the verdict, and for how much more the fleet would bear."""
        (load, margin), holds = self.loaded, self.holds
        margin_pct = int(100 * margin + 1e-9)
        most_pct = max(200, int(100 * most_load(self.problem.demand) / load))
        slower_range = (margin_pct + 1, int(100 * MOST_SLOWER)) if holds else (0, margin_pct - 1)
        if self.runs[0].slo_ratio > 1:  # no speed that the margin covers would help
            slower_range = (0, -1)
        searches = [
            (lambda pct: Stress(load, pct / 100), *slower_range),
            (lambda pct: self.loaded.times(pct / 100), *((101, most_pct) if holds else (1, 99))),
        ]
        slower_pct, traffic_pct = in_parallel(lambda search: self._highest(*search), searches)
        tolerated = (margin if holds else None) if slower_pct is None else slower_pct / 100
        growth = round((traffic_pct or 100 * holds) / 100 - 1, 2)
        return {
            "verdict": "meets" if holds else "misses" if tolerated is None else "unsure",
            "meets_target": holds,
            "slower_tolerated": tolerated,
            "growth": growth,
            "room": () if tolerated is None else self._room(growth, most_pct),
        }

    def _room(self, growth: float, most_pct: int) -> tuple[Room, ...]:
        """Without the margin and with twice it, on the worst stretches alone."""
        (load, margin), own_pct = self.loaded, round(100 * (1 + growth))

        def at(slower: float) -> Room:
            limits = (own_pct, most_pct) if slower < margin else (1, own_pct)
            guess = round(own_pct * (1 + margin) / (1 + slower))
            found = self._highest(lambda pct: Stress(load * pct / 100, slower), *limits, guess)
            return Room(slower=slower, growth=round((found or limits[0]) / 100 - 1, 2))

        others = {0.0, min(MOST_SLOWER, max(_LEAST_DOUBT, 2 * margin))} - {margin}
        rooms = [Room(slower=margin, growth=growth), *in_parallel(at, list(others))]
        return tuple(sorted(rooms, key=lambda room: room.slower))

    def _highest(
        self, stress_at: Callable[[int], Stress], least: int, most: int, near: int | None = None
    ) -> int | None:
        """The most at which every route holds: sought on probes, and verified on the whole log.

        If it is known to be `near` some figure, the probes will do.
        """
        problem, is_rising = self.problem, self.holds
        cases = sorted(self.runs[-1].cases, key=lambda case: -case.slo_ratio)
        # A schedule makes every period about as tight as the worst.
        tight = sorted(self.runs[-1].timeline)[-_TIGHT_STRETCHES:]
        tight = tight if self.fleet[0].servers.timetable else []
        pending = [(c.route, [c.probe, *(Probe(*each[1:3]) for each in tight)]) for c in cases]
        found: int | None = most

        def passes(route: Route, probes: list[Probe], pct: int) -> bool:
            trial = problem.trial(route.group, stress_at(pct))
            # The number of laps depends on the load.
            own = dict.fromkeys(trial.busiest if probe.laps > 1 else probe for probe in probes)
            return not trial.is_hopeless(route.servers.replicas) and all(
                trial.ratio(route.servers, probe) <= 1 for probe in own
            )

        def first_miss(route: Route, pct: int) -> Probe | None:
            return problem.trial(route.group, stress_at(pct)).first_miss(route.servers)

        guess = near or (least if is_rising else most)
        while True:
            for route, probes in pending:
                is_passed = lambda pct: passes(route, probes, pct)  # noqa: B023, E731
                if (found := highest_count(is_passed, least, guess, most, _WITHIN)) is None:
                    return None
                most = guess = found
            for place, (route, probes) in enumerate([] if near else pending):
                if miss := first_miss(route, most):
                    probes.append(miss)
                    pending.insert(0, pending.pop(place))
                    break
            else:
                return most
            most = guess = most - math.ceil(_WITHIN * max(1, most))

    def _run(self, stress: Stress) -> Run:
        stretch_s = self.problem.demand.stretch_s
        duties = [
            (number, each)
            for number, route in enumerate(self.fleet)
            for each in (route, *route.after_losses)
        ]
        tried = in_parallel(lambda duty: self._case(*duty, stress), duties)
        cases, parts = (
            [case for case, _ in tried],
            [p for case, p in tried if not case.is_after_loss],
        )
        del tried
        if any(part is None for part in parts):
            return Run(stress, cases, [], [], Latencies(), {}, {}, [])
        ratios = [
            stretch.slo_ratio
            for part in filter(None, parts if self._counts_stretches else ())
            for _, slo, own in self.problem.targets.apart(part)
            for stretch in stretches_in_turn(own, slo, stretch_s)
        ]
        finished = Finished.merged(list(filter(None, parts)))
        del parts
        p99_ms = _p99_by_adapter(finished) if stress == self.logged else {}
        run = Run(stress, cases, [], [], latencies_of(*finished[2:]), p99_ms, {}, ratios)
        for tier, slo, own in self.problem.targets.apart(finished):
            worst = worst_stretches(own, slo, stretch_s) if len(self.fleet) > 1 else []
            run.stretches.extend(each._replace(tier=tier) for each in worst)
            in_turn = _thinned(stretches_in_turn(own, slo, stretch_s))
            run.timeline.extend(each._replace(tier=tier) for each in in_turn)
            run.tier_latencies[tier] = run.latencies if own is finished else latencies_of(*own[2:])
        return run

    def _case(self, number: int, route: Route, stress: Stress) -> tuple[Case, Finished | None]:
        """Also the requests of the first draw, unless some never finish."""
        results = self.problem.trial(route.group, stress).on_whole_log(route.servers)
        first = next(results)
        every = [first, *(result._replace(finished=None) for result in results)]
        worst = max(every, key=lambda result: result.slo_ratio)
        stretches = [each for result in every for each in result.stretches if worst.stretches]
        figures = (worst.probe, stretches, first.stretches, first.peak_kv_shares)
        missing = frozenset().union(*(result.missing_tiers for result in every))
        marks = (route is not self.fleet[number], missing)
        return Case(worst.slo_ratio, number, route, stress, *figures, *marks), first.finished


def most_load(demand: Demand, servers: int = 1) -> float:
    least, most = _MOST_LOADS
    return max(least, min(_MOST_GROWN_REQUESTS / len(demand.log.requests.adapter), most * servers))


def latencies_of(ttft_ms: NDArray, tpot_ms: NDArray) -> Latencies:
    """NaN is a latency that is not known."""
    ttft_ms, tpot_ms = ttft_ms[~np.isnan(ttft_ms)], tpot_ms[~np.isnan(tpot_ms)]
    return Latencies(
        p50_ttft_ms=finite(tail_ms(ttft_ms, 0, 0.5)) if len(ttft_ms) else None,
        p99_ttft_ms=finite(tail_ms(ttft_ms, 0, 0.99)) if len(ttft_ms) else None,
        mean_tpot_ms=finite(float(tpot_ms.mean(dtype=float))) if len(tpot_ms) else None,
    )


def finite(latency_ms: float) -> float | None:
    return round(latency_ms, 2) if math.isfinite(latency_ms) else None


def _thinned(stretches: list[Stretch]) -> list[Stretch]:
    """A long log keeps the worst of every few stretches."""
    stride = len(stretches) // _MOST_TIMELINE_POINTS + 1
    return [max(stretches[first : first + stride]) for first in range(0, len(stretches), stride)]


def _p99_by_adapter(finished: Finished) -> dict[int, float]:
    keys = (finished.adapter + 1).astype(np.uint16)
    ttft_ms = finished.ttft_ms[np.argsort(keys, kind="stable")]
    by_adapter = enumerate(np.split(ttft_ms, np.bincount(keys).cumsum()[:-1]), -1)
    return {adapter: tail_ms(own_ms, 0, 0.99) for adapter, own_ms in by_adapter if len(own_ms)}
