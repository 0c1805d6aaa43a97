"""From traffic and a latency target to a plan.

A search, for a placement or for a pool, proposes ever safer fleets. The plan is the first that
meets the target on the whole log.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.estimate.lora_modules import with_slots_for
from loratwin.core.parallel import in_background
from loratwin.core.profile import Profile
from loratwin.core.profile.margin import Margin, margin_of
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import routers
from loratwin.plan import limits
from loratwin.plan.demand import DEFAULT_WINDOW_S, Demand
from loratwin.plan.document import plan_of, plan_without_servers
from loratwin.plan.earlier import moved_adapters
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.fleet import Fleet, highest_fleet_load, survives_losses
from loratwin.plan.long_requests import few_that_set_the_size, name_requests
from loratwin.plan.margin import judged
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.placement import PlacementSearch
from loratwin.plan.pool import DEFAULT_ROUTER, PoolSearch, most_replicas
from loratwin.plan.stored import MOST_SPARE, NAME, Layout, Limit, Plan
from loratwin.plan.verdict import Verdict
from loratwin.plan.warnings import plan_warnings
from loratwin.plan.wording import counted

Report = Callable[[str], None]
# Beside a placement, a pool is sized only up to this many times its servers, and this many more.
_POOL_TIMES, _POOL_MORE = 4, 16
# It starts from this many times the servers, since a size that fails takes longer to try.
_POOL_GUESS = 1.25


def make_plan(
    profile: Profile,
    log: TrafficLog,
    slo: Slo | None = None,
    gpus: int | None = None,
    stretch_s: float = DEFAULT_WINDOW_S,
    report: Report = lambda stage: None,
    *,
    layout: str | None = None,
    router: str = DEFAULT_ROUTER,
    spare: int = 0,
    earlier: Plan | None = None,
    slower: float | None = None,
) -> Plan:
    """The fewest GPUs that meet `slo`, or the best that `gpus` of them can do.

    They are judged as `slower` than the profile, which by default is by the profile's own margin.
    """
    goal = Goal(slo or Slo(), gpus, stretch_s, layout, router, spare, earlier, slower)
    return Planner(profile, log, goal, report).plan()


@dataclass(frozen=True)
class Goal:
    """What is asked of a plan. Without a `layout`, it has the earlier plan's or is a placement."""

    slo: Slo
    gpus: int | None = None
    stretch_s: float = DEFAULT_WINDOW_S
    layout: str | None = None
    router: str = DEFAULT_ROUTER
    spare: int = 0
    earlier: Plan | None = None
    slower: float | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(NAME, self.name):
            raise InputError(
                f"--name is {self.name!r}. Give up to 40 small letters, digits and inner hyphens."
            )
        require_between("The stretch in seconds", self.stretch_s, 10, 86_400)
        require_whole("--spare", self.spare, 0, MOST_SPARE)
        if routers.router(self.router).model_fields_set & {"seed", "weights", "base_weights"}:
            raise InputError(f"--router is {self.router!r}. Only the scorers take settings here.")
        if self.layout not in (None, *get_args(Layout)):
            raise InputError(f"--layout is {self.layout!r}. Give placement or pool.")
        if self.spare > 1 and not self.is_pool:
            raise InputError("A placement takes only --spare 1. For more, give --layout pool.")
        if self.earlier is None:
            return
        if not self.earlier.gpus:
            raise InputError("The plan of --from has no servers. Give another, or leave it out.")
        if self.gpus is not None:
            raise InputError("--from keeps the earlier plan's servers. Leave out --gpus.")
        if self.layout not in (None, self.earlier.layout):
            raise InputError(f"The plan of --from is a {self.earlier.layout}. Leave out --layout.")

    def margin(self, profile: Profile, log: TrafficLog) -> Margin:
        return margin_of(profile, bool(log.names), self.slower, len(log.requests[0]) / log.span_s)

    @property
    def is_pool(self) -> bool:
        return (self.layout or (self.earlier and self.earlier.layout)) == "pool"


class Planner:
    """It counts in servers, each of which may take several GPUs."""

    def __init__(self, profile: Profile, log: TrafficLog, goal: Goal, report: Report) -> None:
        profile = with_slots_for(profile, log.modules)
        self.profile, self._log, self._goal, self._report = profile, log, goal, report
        self._size = _servers_in(goal, profile, log)
        self._margin, demand = goal.margin(profile, log), Demand(log, profile, goal.stretch_s)
        self._evaluator = GpuEvaluator(profile, demand, goal.slo, self._margin.slower)
        self._router = routers.router(goal.router)
        self._pools = PoolSearch(self._evaluator, self._router, goal.spare, report)
        self._placements = PlacementSearch(self._evaluator, goal.spare, goal.earlier, report)

    def fewest_gpus(self, most_gpus: int | None = None) -> int | None:
        """The size of a fleet that is known to meet the target, without the search for room."""
        most = MAX_GPUS if most_gpus is None else most_gpus // self.profile.gpus_per_server
        if limits.limit_on_any_gpus(self._evaluator):
            return None
        found = self._first_that_holds(is_roomy=False, most=min(most, MAX_GPUS))
        return self._in_gpus(found[0].servers) if found else None

    def limit_without_plan(self) -> Limit:
        evaluator = self._evaluator
        return limits.limit_on_any_gpus(evaluator) or limits.limit_without_plan(evaluator)

    def plan(self) -> Plan:
        evaluator, goal = self._evaluator, self._goal
        plan = plan_without_servers(evaluator)
        if limit := limits.limit_on_any_gpus(evaluator):
            return self._finished(plan, limit=limit)
        pool_size = (lambda: None) if goal.is_pool else self._size_a_pool_meanwhile()
        if not goal.is_pool:
            self._placements.try_rules()
        if found := self._first_that_holds(is_roomy=True):
            plan = self._plan_of(*found, holds=True)
        elif self._size and evaluator.fits_when_idle(evaluator.demand.everything):
            plan = self._best_effort(self._size)
        else:
            plan = plan.model_copy(update={"limit": limits.limit_without_plan(evaluator)})
        plan = self._with_gpus_as_estimated(plan)
        plan = self._with_long_requests(plan)
        self._report("Sizing a pool")
        return self._finished(plan, pool_gpus=self._in_gpus(pool_size()), **self._comparisons())

    def _first_that_holds(
        self, is_roomy: bool, most: int = MAX_GPUS
    ) -> tuple[Fleet, Verdict] | None:
        search = self._pools if self._goal.is_pool else self._placements
        demand, slo = self._evaluator.demand, self._goal.slo
        for fleet in search.fleets(self._size, is_roomy, most):
            self._report("Checking the whole log")
            verdict = Verdict(demand, slo, fleet.routes, 1.0, fleet.is_judged_together)
            if verdict.slo_ratio <= 1 and survives_losses(demand, slo, fleet):
                return fleet, verdict
        return None

    def _with_gpus_as_estimated(self, plan: Plan) -> Plan:
        """A fleet that meets the target only without the margin is better than none."""
        self._report("Planning without the margin")
        goal = replace(self._goal, slower=0.0)
        if plan.verdict == "misses" and self._margin.slower:
            bold = Planner(self.profile, self._log, goal, self._report)
            if found := bold._first_that_holds(is_roomy=True):
                fleet = found[0].slowed(self._margin.slower)
                demand, is_together = self._evaluator.demand, fleet.is_judged_together
                verdict = Verdict(demand, goal.slo, fleet.routes, 1.0, is_together)
                holds = verdict.slo_ratio <= 1 and survives_losses(demand, goal.slo, fleet)
                limit = None if holds else plan.limit
                plan = self._plan_of(fleet, verdict, holds).model_copy(update={"limit": limit})
        fewest = plan.total_gpus if plan.verdict != "misses" else None
        if goal.gpus or (self._margin.slower and len(plan.gpus) > 1):
            bold = Planner(self.profile, self._log, replace(goal, gpus=None), self._report)
            if not goal.is_pool:
                bold._placements.try_rules()
            found_gpus = bold.fewest_gpus(fewest)
            fewest = min(filter(None, (found_gpus, fewest)), default=None)
        return plan.model_copy(update={"gpus_as_estimated": fewest})

    def _plan_of(self, fleet: Fleet, verdict: Verdict, holds: bool) -> Plan:
        demand, slo = self._evaluator.demand, self._goal.slo
        self._report("Tracing latency against slots")
        plan = plan_of(self._evaluator, verdict, with_curves=fleet.routes)
        plan = plan.model_copy(update=judged(verdict, fleet, holds))
        if fleet.is_judged_together:
            return plan
        load = 1 + slo.headroom
        most = highest_fleet_load(demand, slo, fleet, holds * load, self._report)
        # Latency is not quite monotonic in traffic, so a higher load may pass where this misses.
        growth = round(most / load - 1, 3) if (most >= load) == holds else None
        covers = fleet.covers or {}
        gpus = [g.model_copy(update={"covers": covers.get(n, ())}) for n, g in enumerate(plan.gpus)]
        return plan.model_copy(update={"growth": growth, "gpus": tuple(gpus)})

    def _best_effort(self, size: int) -> Plan:
        """A plan that misses, for the servers that the user has."""
        evaluator, goal = self._evaluator, self._goal
        if goal.is_pool:
            fleet, fewest = next(self._pools.fleets(size, is_roomy=True)), self._pools.fewest()
        else:
            fleet, groups = self._placements.best_effort(size), self._placements.fewest()
            fewest = len(groups) + goal.spare if groups else None
        verdict = Verdict(evaluator.demand, goal.slo, fleet.routes)
        if verdict.slo_ratio <= 1 and not goal.spare:
            return self._plan_of(fleet, verdict, holds=True)
        more = f"Use {self._in_gpus(fewest)} GPUs" if (fewest or 0) > size else "Use more GPUs"
        plan = self._plan_of(fleet, verdict, holds=False)
        if verdict.slo_ratio > 1:
            plan = plan.model_copy(
                update={"limit": limits.limit_of_fleet(evaluator, verdict, more)}
            )
        else:
            plan = plan.model_copy(update={"limit": limits.limit_after_losses(goal.spare, more)})
        if goal.spare and not fleet.after_losses:  # it has no standby, at any speed
            return plan.model_copy(update={"verdict": "misses", "slower_tolerated": None})
        return plan

    def _size_a_pool_meanwhile(self) -> Callable[[], int | None]:
        servers = len(self._placements.fewest() or ()) + self._goal.spare
        guess = round(_POOL_GUESS * servers)
        quiet = PoolSearch(self._evaluator, self._router, self._goal.spare, lambda _: None)
        return in_background(lambda: quiet.fewest(_POOL_TIMES * servers + _POOL_MORE, guess))

    def _with_long_requests(self, plan: Plan) -> Plan:
        """Name the few requests, if any, without which fewer GPUs would do."""
        goal, has_plan = self._goal, bool(plan.gpus)
        if goal.gpus or goal.earlier or len(plan.gpus) == 1 + goal.spare:
            return plan

        def fewer_gpus(log: TrafficLog) -> int | None:
            self._report("Planning without the longest requests")
            planner = Planner(self.profile, log, goal, lambda _: None)
            return planner.fewest_gpus(plan.total_gpus - 1 if has_plan else None)

        found = few_that_set_the_size(self._log, self.profile, goal.slo, fewer_gpus)
        if found is None:
            return plan
        text = (
            f"Without {counted(len(found[0]), 'request')}, {counted(found[1], 'GPU')} would do: "
            f"{name_requests(self._log, found[0])}."
        )
        if has_plan or plan.limit is None:
            return plan.model_copy(update={"warnings": (text,)})
        limit = Limit(
            binds="long_request",
            reason=f"{plan.limit.reason} {text}",
            advice=f"{plan.limit.advice} Or serve the longest requests apart.",
        )
        return plan.model_copy(update={"limit": limit})

    def _comparisons(self) -> dict[str, Any]:
        search = self._placements
        return {
            "search_gpus": self._in_gpus(len(search.by_search or ())),
            "baselines": {n: self._in_gpus(len(g or ())) for n, g in search.by_rule.items()},
            "baselines_up_to": self._in_gpus(search.rules_up_to) or 0,
        }

    def _finished(self, plan: Plan, **fields: Any) -> Plan:
        goal = self._goal
        fields |= {"spare": goal.spare, "layout": "pool" if goal.is_pool else "placement"}
        fields |= {"router": self._router.text, "basis": self._margin.basis}
        if goal.earlier and plan.gpus:
            fields["moved_adapters"] = () if goal.is_pool else moved_adapters(goal.earlier, plan)
        fields["name"] = goal.name or (goal.earlier.name if goal.earlier else _name_of(plan))
        plan = plan.model_copy(update=fields)
        warnings = (*plan.warnings, *plan_warnings(plan, self.profile, self._log))
        return plan.model_copy(update={"warnings": warnings})

    def _in_gpus(self, servers: int | None) -> int | None:
        return servers * self.profile.gpus_per_server if servers else None


def _name_of(plan: Plan) -> str:
    """Two plans get the same name only if they are for the same thing."""
    about = (plan.profile, plan.model, plan.target, sorted(each.name for each in plan.adapters))
    return f"vllm-{hashlib.sha256(ascii(about).encode()).hexdigest()[:6]}"


def _servers_in(goal: Goal, profile: Profile, log: TrafficLog) -> int | None:
    if goal.gpus is None:
        return None
    each, most = (
        profile.gpus_per_server,
        most_replicas(len(log.names)) if goal.is_pool else MAX_GPUS,
    )
    label = "--gpus" if each == 1 else f"Each server takes {each} GPUs, and --gpus"
    label = f"The spares count too. {label}" if goal.spare else label
    require_whole(label, goal.gpus, each * (1 + goal.spare), each * most)
    return goal.gpus // each
