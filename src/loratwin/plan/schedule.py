"""The fewest replicas of a pool in each period of the day.

Each period is sized alone. Then the whole log is replayed with replicas coming and going, and the
periods that miss get one more.
"""

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.parallel import in_parallel
from loratwin.core.search.bisection import lowest_count
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin.simulation import MAX_REPLICAS
from loratwin.core.units import DAY_S, format_duration
from loratwin.plan.fleet import Route, Servers
from loratwin.plan.search import Report
from loratwin.plan.sizing import Problem
from loratwin.plan.stored import Period, Plan
from loratwin.plan.timetable import Timetable
from loratwin.plan.trial import LAPS_S, Probe, Result, Trial

# A period of which the log has less than this share keeps every replica.
_SEEN_SHARE = 0.9


def require_periods(log: TrafficLog, period_s: float) -> None:
    least_s = max(LAPS_S, 2 * _SEEN_SHARE * period_s)
    if log.is_drawn or log.span_s < least_s:
        has = "steady rates" if log.is_drawn else f"only {format_duration(log.span_s)}"
        raise InputError(
            f"The traffic has {has}, so it says too little for a schedule. Give a whole day's log."
        )


def timetable_of(plan: Plan, log: TrafficLog) -> Timetable:
    resting = tuple(len(plan.gpus) - period.replicas for period in plan.schedule)
    return Timetable(plan.schedule[0].length_s, log.clock_s, resting)


def periods_of(servers: Servers, log: TrafficLog) -> tuple[Period, ...]:
    if (timetable := servers.timetable) is None:
        return ()
    length_s, resting = timetable.period_s, timetable.resting
    counts = np.bincount(timetable.periods_at(log.requests.arrival_s), minlength=len(resting))
    return tuple(
        Period(start_s=n * length_s, length_s=length_s, replicas=servers.replicas - off, requests=c)
        for n, (off, c) in enumerate(zip(resting, counts.tolist(), strict=True))
    )


def always_on(route: Route, log: TrafficLog, period_s: float) -> Route:
    return route.following(_without_rest(log, period_s))


def scheduled(problem: Problem, route: Route, period_s: float, report: Report) -> Route:
    """`route` carries the busiest period. Its spare replicas serve all day."""
    log, trial = problem.demand.log, problem.trial(route.group, problem.stress)
    servers = (*route.after_losses, route)[0].servers
    timetable = _without_rest(log, period_s)
    report("Sizing each period")
    resting = np.zeros(len(timetable.resting), int)
    starts_s = _busiest_starts_s(log, timetable)
    resting[list(starts_s)] = in_parallel(
        lambda start_s: servers.replicas - _fewest(trial, servers, start_s, period_s),
        list(starts_s.values()),
    )
    while True:
        timetable = timetable._replace(resting=tuple(resting.tolist()))
        if len(timetable.shifts_s(route.servers.replicas, 0, log.span_s)) > MAX_REPLICAS:
            raise InputError(
                f"Replicas would start over {MAX_REPLICAS:,} times in this log. Give a longer "
                "--schedule, or fewer days with --since."
            )
        report("Replaying the schedule")
        results = trial.on_whole_log(servers._replace(timetable=timetable))
        miss = next((each for each in results if each.slo_ratio > 1), None)
        if miss is None or not resting.any():
            return route.following(timetable)
        resting[_to_blame(miss, timetable) or np.flatnonzero(resting)] -= 1


def without_idle(route: Route) -> Route:
    """By chance, every period may do with fewer replicas than the pool was first sized for."""
    if (timetable := route.servers.timetable) is None:
        return route
    idle = min(timetable.resting)
    timetable = timetable._replace(resting=tuple(count - idle for count in timetable.resting))
    servers = route.servers._replace(replicas=route.servers.replicas - idle, timetable=timetable)
    return Route(route.group, servers, tuple(map(without_idle, route.after_losses)))


def _without_rest(log: TrafficLog, period_s: float) -> Timetable:
    return Timetable(period_s, log.clock_s, (0,) * round(DAY_S / period_s))


def _busiest_starts_s(log: TrafficLog, timetable: Timetable) -> dict[int, float]:
    """For each period that the log shows, the start of that period on its busiest day."""
    period_s, starts_s = timetable.period_s, timetable.starts_s(0, log.span_s)
    seen_s = np.minimum(starts_s + period_s, log.span_s) - np.maximum(starts_s, 0)
    starts_s = starts_s[seen_s >= _SEEN_SHARE * period_s]
    counts = np.ptp(log.requests.arrival_s.searchsorted([starts_s, starts_s + period_s]), axis=0)
    starts_s = starts_s[np.argsort(counts, kind="stable")]
    periods = timetable.periods_at(starts_s + period_s / 2)
    return dict(zip(periods.tolist(), starts_s.tolist(), strict=True))


def _fewest(trial: Trial, servers: Servers, start_s: float, period_s: float) -> int:
    """With some time on either side, so that no stretch falls between two periods."""
    around_s, arrival_s = trial.demand.stretch_s / 2, trial.demand.log.requests.arrival_s
    probe = Probe(max(0, start_s - around_s), start_s + period_s + around_s)
    rate_per_s = np.ptp(arrival_s.searchsorted([start_s, start_s + period_s])) / period_s
    guess = int(servers.replicas * rate_per_s * trial.peak.length_s / max(1, trial.peak.requests))

    def passes(replicas: int) -> bool:
        outcome = trial.run(servers._replace(replicas=replicas), probe)
        return trial.judge([(probe, outcome)]).slo_ratio <= 1

    fewest = lowest_count(passes, 1, guess + 1, servers.replicas - 1) or servers.replicas
    trial.forget(probe)
    return fewest


def _to_blame(miss: Result, timetable: Timetable) -> list[int]:
    """Periods that have replicas to spare. For late adapters, the one in which they wait most."""
    periods: set[int] = set()
    for stretch in (each for each in miss.stretches if each.slo_ratio > 1):
        times_s = timetable.starts_s(stretch.start_s, stretch.end_s) + timetable.period_s / 2
        if stretch.adapters and (finished := miss.finished):
            is_late = finished.ttft_ms >= stretch.tail_ttft_ms
            times_s = finished.arrival_s[is_late & np.isin(finished.adapter, stretch.adapters)]
        own = [each for each in timetable.periods_at(times_s).tolist() if timetable.resting[each]]
        periods.update([max(own, key=own.count)] if own and stretch.adapters else own)
    return sorted(periods)
