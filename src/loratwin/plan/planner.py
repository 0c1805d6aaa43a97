"""From traffic and a latency target to a plan.

A search orders the adapters and fills servers with them, or sizes a pool. The plan is the first of
its fleets that meets the target on the whole log.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loratwin.core.errors import require_whole
from loratwin.core.parallel import in_background
from loratwin.core.profile import Profile
from loratwin.core.profile.versions import has_priorities
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import routers
from loratwin.plan import limits
from loratwin.plan.compare import simple_rules
from loratwin.plan.demand import DEFAULT_STRETCH_S
from loratwin.plan.document import plan_of, plan_without_servers
from loratwin.plan.earlier import moved_adapters
from loratwin.plan.fleet import MAX_SERVERS, Fleet, most_replicas, servers_in
from loratwin.plan.goal import Goal
from loratwin.plan.rollout import rollout_of
from loratwin.plan.schedule import always_on, require_periods, scheduled, without_idle
from loratwin.plan.search import (
    PlacementSearch,
    PoolSearch,
    Report,
    Search,
    fewest_at_longest_length,
)
from loratwin.plan.sizing import Problem
from loratwin.plan.stored import Limit, Plan
from loratwin.plan.verdict import Verdict
from loratwin.plan.warnings import plan_warnings, unknown_to_litellm
from loratwin.plan.wording import counted

# If a fleet fails its last check, the next is made for this much more traffic.
_RETRY_LOADS = (1.04, 1.1, 1.2, 1.5, 2.0)
# For a comparison, a pool is sized only up to this many times the servers, and this many more.
_POOL_TIMES, _POOL_MORE = 4, 16


def make_plan(
    profile: Profile,
    log: TrafficLog,
    slo: Slo | None = None,
    gpus: int | None = None,
    stretch_s: float = DEFAULT_STRETCH_S,
    report: Report = lambda stage: None,
    **options: Any,
) -> Plan:
    """The fewest GPUs that meet `slo`, or the best that `gpus` of them can do.

    The `options` are the other fields of `Goal`.
    """
    return Planner(profile, log, Goal(slo or Slo(), gpus, stretch_s, **options), report).plan()


class Planner:
    """It counts in servers, each of which may take several GPUs."""

    def __init__(self, profile: Profile, log: TrafficLog, goal: Goal, report: Report) -> None:
        self.problem, self._log, self._goal, self._report = (
            goal.problem(profile, log),
            log,
            goal,
            report,
        )
        self.profile, self._size = self.problem.profile, _servers_in(goal, profile, log)
        if goal.schedule_s:
            require_periods(log, goal.schedule_s)

    def plan(self) -> Plan:
        return self._plan

    @cached_property
    def _plan(self) -> Plan:
        problem, goal = self.problem, self._goal
        if limit := limits.limit_on_any_gpus(problem):
            return self._finished(plan_without_servers(problem), limit=limit)
        _, fewest, at_own_length = self._fewest
        bold = replace(problem, slower=0.0)
        as_estimated = in_background(lambda: self._fewest_without_margin(bold, fewest))
        verdict = self._first_that_holds(*self._fewest[:2])
        if verdict is None:  # a fleet that meets the target only without the margin is some help
            as_profiled = (
                self._first_that_holds(*self._search(bold)[:2]) if problem.slower else None
            )
            fleet = as_profiled.fleet if as_profiled else self._best_effort()
            verdict = Verdict(problem, fleet) if fleet else None
        self._report("Finding the room to grow")
        plan = plan_of(verdict) if verdict else plan_without_servers(problem)
        if goal.spare and plan.layout == "placement" and not any(gpu.covers for gpu in plan.gpus):
            missed = {"verdict": "misses", "meets_target": False, "slower_tolerated": None}
            plan = plan.model_copy(update=missed | {"growth": None})
        counts = (as_estimated(), plan.total_gpus * (plan.verdict != "misses"))
        fields: dict[str, Any] = {"gpus_as_estimated": min(filter(None, counts), default=None)}
        fields["gpus_at_own_length"] = self._in_gpus(at_own_length)
        if not plan.meets_target:
            fields["limit"] = self._limit(verdict)
        if goal.compare:
            fields |= self.comparisons()
        return self._finished(self._with_long_requests(plan.model_copy(update=fields)))

    def fewest_gpus(self, most_gpus: int | None = None) -> int | None:
        """Without the search for room, and the last check of the fleet as a whole."""
        if limits.limit_on_any_gpus(self.problem):
            return None
        if most_gpus is None:
            return self._in_gpus(self._fewest[1])
        return self._in_gpus(
            self._search(self.problem, most_gpus // self.profile.gpus_per_server)[1]
        )

    @cached_property
    def _fewest(self) -> tuple[Search, Fleet | None, Fleet | None]:
        return self._search(self.problem)

    def _search(
        self, problem: Problem, most: int = MAX_SERVERS, is_pool: bool = False
    ) -> tuple[Search, Fleet | None, Fleet | None]:
        goal, report = self._goal, self._report

        def search_of(problem: Problem) -> Search:
            if goal.is_pool or is_pool:
                earlier = goal.earlier if goal.is_pool else None
                return PoolSearch(problem, goal.spare, routers.router(goal.router), earlier, report)
            return PlacementSearch(problem, goal.spare, goal.earlier, report)

        def fewest(most: int, **changes: Any) -> tuple[Search, Fleet | None, Fleet | None]:
            own = replace(problem, **changes)
            return fewest_at_longest_length(search_of, own, min(most, MAX_SERVERS), self._size or 0)

        may_prioritise = self._may_prioritise(goal.is_pool or is_pool)
        if goal.earlier:  # another policy would restart every server
            had = any(gpu.by_priority for gpu in goal.earlier.gpus)
            return fewest(most, by_priority=may_prioritise and had)
        found = fewest(most)
        most = servers_in(found[1]) - 1 if found[1] else most
        # Priorities can save no more than the loosest TTFT target would, which is quicker to try.
        ttft_ms = max(slo.ttft_ms for slo in problem.targets.slos)
        slo, *loose = (replace(each, ttft_ms=ttft_ms) for each in problem.targets.slos)
        tiers = dict(zip(problem.tiers, loose, strict=True))
        if may_prioritise and most >= (self._size or 1) and fewest(most, slo=slo, tiers=tiers)[1]:
            other = fewest(most, by_priority=True)
            return other if other[1] else found
        return found

    def _may_prioritise(self, is_pool: bool) -> bool:
        """Only behind LiteLLM, which is the one router whose config can set them."""
        is_routed = not is_pool or isinstance(routers.router(self._goal.router), routers.Weights)
        return (
            self.problem.targets.has_priorities(self.problem.demand.everything)
            and has_priorities(self.profile.engine.vllm_version)
            and is_routed
            and not unknown_to_litellm(self._log.names)
        )

    def _first_that_holds(self, search: Search, fewest: Fleet | None) -> Verdict | None:
        problem, period_s = search.problem, self._goal.schedule_s
        for fleet in self._fleets(search, fewest):
            fleets = [fleet]
            if period_s:
                route = scheduled(problem, fleet[0], period_s, self._report)
                route = route if self._size else without_idle(route)
                fleets = [[route], [always_on(fleet[0], self._log, period_s)]]
            self._report("Checking the whole log")
            verdicts = (Verdict(problem, each) for each in fleets)
            if verdict := next((each for each in verdicts if each.holds), None):
                return verdict
        return None

    def _fleets(self, search: Search, fewest: Fleet | None) -> Iterator[Fleet]:
        """Ever safer ones, of the fewest servers or of those that the user has."""
        most = self._size or MAX_SERVERS
        if fewest is None or servers_in(fewest) > most:
            return
        if roomiest := search.roomiest(self._size or servers_in(fewest), fewest):
            yield roomiest
        yield fewest
        retries = (search.fewest(search.problem.stress.times(x), most) for x in _RETRY_LOADS)
        yield from filter(None, retries)

    def _fewest_without_margin(self, bold: Problem, fewest: Fleet | None) -> int | None:
        most = servers_in(fewest) - 1 if fewest else MAX_SERVERS
        fewer = self._search(bold, most)[1] if most and self.problem.slower else None
        return self._in_gpus(fewer or fewest)

    def _best_effort(self) -> Fleet | None:
        """A fleet that misses, of the servers that the user has."""
        if not (self._size and self.problem.fits_when_idle(self.problem.demand.everything)):
            return None
        search, fewest, _ = self._fewest
        return search.roomiest(self._size, fewest) or search.least_bad(self._size)

    def _limit(self, verdict: Verdict | None) -> Limit:
        needed = self._in_gpus(self._fewest[1]) or 0
        more = f"Use {needed} GPUs" if needed > (self._goal.gpus or 0) else "Use more GPUs"
        if verdict is None or not (needed or self._size):
            return limits.limit_without_plan(self.problem, self._goal.is_pool)
        return limits.limit_of_fleet(verdict, more, self._goal.spare)

    def _with_long_requests(self, plan: Plan) -> Plan:
        """Name the few requests, if any, without which fewer GPUs would do."""
        goal, log, found = self._goal, self._log, None
        if goal.gpus or goal.earlier or len(plan.gpus) == 1 + goal.spare:
            return plan
        rows = limits.longest_rows(log.requests, self.profile, goal.slo)
        for count in sorted({min(count, len(rows)) for count in limits.FEW} - {0}, reverse=True):
            self._report("Planning without the longest requests")
            others = log.take(np.delete(np.arange(len(log.requests.adapter)), rows[:count]))
            planner = Planner(self.profile, others, goal, lambda _: None)
            most = found[1] if found else plan.total_gpus - 1 if plan.gpus else None
            if (gpus := planner.fewest_gpus(most)) is None:
                break
            found = count, gpus
        if found is None:
            return plan
        text = (
            f"Without {counted(found[0], 'request')}, {counted(found[1], 'GPU')} would do: "
            f"{limits.name_requests(log, log.requests.take(rows[: found[0]]))}."
        )
        if plan.gpus or plan.limit is None:
            return plan.model_copy(update={"warnings": (text,)})
        limit = Limit(
            binds="long_request",
            reason=f"{plan.limit.reason} {text}",
            advice=f"{plan.limit.advice} Or serve the longest requests apart.",
        )
        return plan.model_copy(update={"limit": limit})

    def comparisons(self) -> dict[str, Any]:
        """A plan's keys for the other layout and the simple rules."""
        self._report("Trying other ways")
        problem, each, fewest = self.problem, self.profile.gpus_per_server, self._fewest[1]
        servers = servers_in(fewest) if fewest else problem.demand.lower_bound(problem.stress.load)
        most, placed, pool = min(MAX_SERVERS, 3 * servers + 4), fewest, fewest
        if self._goal.is_pool:
            placing = replace(
                self._goal, layout="placement", earlier=None, spare=0, schedule_s=None
            )
            placed = Planner(self.profile, self._log, placing, self._report)._fewest[1]
        else:
            pool = self._search(problem, _POOL_TIMES * servers + _POOL_MORE, is_pool=True)[1]
        return {
            "baselines": {name: n and each * n for name, n in simple_rules(problem, most).items()},
            "baselines_up_to": each * most,
            "search_gpus": self._in_gpus([route for route in placed or () if not route.covers]),
            "pool_gpus": self._in_gpus(pool),
        }

    def _finished(self, plan: Plan, **fields: Any) -> Plan:
        goal = self._goal
        fields |= goal.keys(self.profile, self._log)
        fields["layout"] = "pool" if goal.is_pool else "placement"
        if goal.earlier and plan.gpus:
            fields["moved_adapters"] = () if goal.is_pool else moved_adapters(goal.earlier, plan)
        own = _name_of(plan, fields["layout"], goal.spare, goal.gpus, goal.scale, goal.schedule_s)
        fields["name"] = goal.name or (goal.earlier.name if goal.earlier else own)
        plan = plan.model_copy(update=fields).with_cost(goal.price_per_gpu_hour)
        if goal.earlier and plan.gpus:
            before = (goal.earlier, goal.earlier_profile or self.profile)
            plan = plan.model_copy(update={"rollout": rollout_of(*before, plan, self.profile)})
        warnings = (*plan.warnings, *plan_warnings(plan, self.profile, self._log))
        return plan.model_copy(update={"warnings": warnings})

    def _in_gpus(self, fleet: Fleet | None) -> int | None:
        return servers_in(fleet) * self.profile.gpus_per_server if fleet else None


def _name_of(plan: Plan, *more: object) -> str:
    """Two plans get the same name only if they are for the same thing."""
    names = sorted(each.name for each in plan.adapters)
    about = (plan.profile, plan.model, plan.target, names, plan.tier_targets, *more)
    return f"vllm-{hashlib.sha256(ascii(about).encode()).hexdigest()[:6]}"


def _servers_in(goal: Goal, profile: Profile, log: TrafficLog) -> int | None:
    if goal.gpus is None:
        return None
    each = profile.gpus_per_server
    most = most_replicas(len(log.names)) if goal.is_pool else MAX_SERVERS
    label = "--gpus" if each == 1 else f"Each server takes {each} GPUs, and --gpus"
    label = f"The spares count too. {label}" if goal.spare else label
    require_whole(label, goal.gpus, each * (1 + goal.spare), each * most)
    return goal.gpus // each
