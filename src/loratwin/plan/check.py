"""Whether the servers that someone runs, or has planned, meet a target on some traffic."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from loratwin.core.errors import InputError, require_whole
from loratwin.core.estimate.budget import pinned_gib
from loratwin.core.profile import Profile, slot_rank
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import ServerConfig, routers
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.advice import Adviser
from loratwin.plan.demand import Demand
from loratwin.plan.document import plan_of, plan_without_servers
from loratwin.plan.earlier import with_newcomers
from loratwin.plan.fleet import Fleet, Route, Servers, most_replicas
from loratwin.plan.goal import Goal
from loratwin.plan.limits import limit_of_fleet, limit_without_plan
from loratwin.plan.schedule import timetable_of
from loratwin.plan.search import Report
from loratwin.plan.shares import AdapterShare
from loratwin.plan.standby import with_duties
from loratwin.plan.stored import Change, Check, Held, Latencies, Limit, Plan, Summary
from loratwin.plan.verdict import Run, Verdict, latencies_of
from loratwin.plan.warnings import plan_warnings, unlike_measured
from loratwin.plan.wording import counted

_OF_THE_SERVERS = ("layout", "gpus", "schedule", "startup_s", "drain_s", "without_speculation")
_NO_TRAFFIC = (AdapterShare(BASE_MODEL, 0.0),)


def earlier_summary(plan: Plan, profile: Profile, log: TrafficLog, goal: Goal) -> Summary | None:
    """Of a plan's servers as they are. None if they cannot even take this traffic."""
    goal = replace(goal, spare=plan.spare, router=plan.router or goal.router)
    try:
        return Checker(profile, log, goal, lambda _: None, lambda _: profile).summary(plan)
    except InputError:
        return None


def _held(run: Run) -> Held:
    """A server may miss only between two of its stretches, or after a loss. That counts as one."""
    ratios, missing = run.route_ratios, {case.number for case in run.cases if case.slo_ratio > 1}
    missed = max(sum(ratio > 1 for ratio in ratios), len(missing), run.slo_ratio > 1)
    return Held(stretches=len(ratios), within_target=max(0, len(ratios) - missed))


class Checker:
    """`with_settings` gives the profile that the user would get with other settings of vLLM."""

    def __init__(
        self,
        profile: Profile,
        log: TrafficLog,
        goal: Goal,
        report: Report,
        with_settings: Callable[[dict[str, Any]], Profile],
    ) -> None:
        self._log, self._goal, self._report = log, goal, report
        self._problem, self._with_settings = goal.problem(profile, log), with_settings
        self._profile, self._demand = self._problem.profile, self._problem.demand

    def of_pool(self, config: ServerConfig, replicas: int) -> Check:
        """Replicas that each serve every adapter."""
        return self._check(self._pool(config, replicas))

    def of_plan(self, plan: Plan, configs: list[ServerConfig], replicas: int | None) -> Check:
        """Other `replicas` replace a pool's schedule."""
        fleet = self._fleet_of(plan, configs, replicas)
        had = {adapter.name for adapter in plan.adapters}
        placed = {
            name: number
            for number, route in enumerate(fleet if plan.layout == "placement" else ())
            for name in (self._demand.log.names[n] for n in self._demand.adapters(route.group))
            if name not in had
        }
        planned = Latencies(**{key: getattr(plan, key) for key in Latencies.model_fields})
        fields = {"planned": planned, "placed_adapters": dict(sorted(placed.items()))}
        return self._check(fleet, **fields, name=plan.name, drain_s=plan.drain_s)

    def summary(self, plan: Plan) -> Summary:
        fleet = self._fleet_of(plan, [gpu.config for gpu in plan.gpus], None)
        verdict = Verdict(self._problem, fleet)
        is_unsure = not verdict.holds and Verdict(replace(self._problem, slower=0), fleet).holds
        word = "meets" if verdict.holds else "unsure" if is_unsure else "misses"
        own = dict(plan_without_servers(self._problem)) | dict(verdict.runs[0].latencies)
        own |= {key: getattr(plan, key) for key in _OF_THE_SERVERS}
        judged = plan.model_copy(update=own | {"verdict": word})
        return judged.with_cost(self._goal.price_per_gpu_hour).summary

    def _pool(self, config: ServerConfig, replicas: int) -> Fleet:
        require_whole("--replicas", replicas, 1, most_replicas(len(self._log.names)))
        if replicas <= self._goal.spare:
            raise InputError("--spare leaves no server. Lower it, or raise --replicas.")
        servers = Servers(self._profile, config, replicas, routers.router(self._goal.router))
        return [
            self._filled_in(Route(self._demand.everything, servers)).surviving(self._goal.spare)
        ]

    def _fleet_of(self, plan: Plan, configs: list[ServerConfig], replicas: int | None) -> Fleet:
        if plan.layout == "placement":
            return self._placement(plan, configs)
        (route,) = self._pool(configs[0], len(configs) if replicas is None else replicas)
        if replicas is not None or not plan.schedule:
            return [route]
        if min(plan.servers_by_period) <= self._goal.spare:
            raise InputError("--spare leaves no server in some periods of the schedule. Lower it.")
        return [route.following(timetable_of(plan, self._log))]

    def _placement(self, plan: Plan, configs: list[ServerConfig]) -> Fleet:
        if self._goal.spare > plan.spare:
            raise InputError("The plan has no standby server. Make one with plan --spare 1.")
        servers = [Servers(self._profile, config) for config in configs]
        groups = with_newcomers(self._problem, plan.gpus, servers)
        fleet = [
            self._filled_in(Route(group or _NO_TRAFFIC, own, (), gpu.covers))
            for group, own, gpu in zip(groups, servers, plan.gpus, strict=True)
        ]
        return with_duties(fleet) if self._goal.spare else fleet

    def _check(self, fleet: Fleet, **more: Any) -> Check:
        log, problem = self._log, self._problem
        is_refused, limit = self._refused_requests(fleet)
        if limit:
            kept = self._demand.log.take(~is_refused)
            demand = Demand(kept, self._profile, self._goal.stretch_s, is_numbered=True)
            problem = replace(problem, demand=demand)
        limit = self._limit_at_start(fleet) or limit
        self._report("Replaying the log")
        verdict = Verdict(problem, fleet, counts_stretches="planned" in more)
        plan = plan_of(verdict, can_run=not limit)
        more["held"] = list(map(_held, takewhile(lambda run: run.route_ratios, verdict.runs)))
        self._report("Trying changes")
        adviser = Adviser(self._problem, verdict, self._goal.spare, self._with_settings)
        change = adviser.best_change(must_change=not plan.meets_target)
        if not (limit or plan.meets_target):
            limit = self._limit_of_miss(verdict, change)
        refused = set(self._demand.log.requests.adapter[is_refused].tolist())
        gpus = [
            gpu.model_copy(update={"meets_target": False})
            if any(share.adapter in refused for share in route.group) or self._is_over_host(route)
            else gpu
            for gpu, route in zip(
                plan.gpus, (r for r in fleet for _ in range(r.servers.replicas)), strict=True
            )
        ]
        fields: dict[str, Any] = (
            dict(plan) | self._goal.keys(self._profile, log) | {"limit": limit, "gpus": gpus}
        )
        measured = latencies_of(*log.measured) if log.measured else None
        check = Check(**fields | more, measured=measured, best_change=change)
        check = check.with_cost(self._goal.price_per_gpu_hour)
        warnings = (*unlike_measured(check), *plan_warnings(check, self._profile, log))
        return check.model_copy(update={"warnings": warnings})

    def _filled_in(self, route: Route) -> Route:
        config, demand = route.servers.config, self._demand
        largest = max(route.group, key=demand.rank)
        name, rank = demand.name(largest), demand.rank(largest)
        if rank and not config.slots:
            raise InputError(
                f"{name!r} is an adapter, but LoRA is off. Give --slots, or add --enable-lora."
            )
        if rank > (config.max_rank or rank):
            raise InputError(
                f"{name!r} has rank {rank}, and vLLM would not load it with --max-lora-rank "
                f"{config.max_rank}. Raise that, or correct the rank with --adapters or --rank."
            )
        max_rank = slot_rank(config.max_rank or max(1, rank))
        return route._replace(
            servers=route.servers.with_config(max_rank=max_rank, cold_start=False)
        )

    def _refused_requests(self, fleet: Fleet) -> tuple[np.ndarray, Limit | None]:
        """vLLM refuses a request that is over `max_model_len`, so the others are replayed alone."""
        requests = self._demand.log.requests
        lengths = np.full(len(self._log.names) + 1, np.iinfo(np.int32).max)
        for group, servers, *_ in fleet:
            length = servers.config.max_model_len or self._profile.engine.max_model_len
            np.minimum.at(lengths, [share.adapter for share in group if share.weight], length)
        tokens = requests.prompt_tokens + requests.output_tokens
        is_refused = tokens > lengths[requests.adapter]
        if not is_refused.any():
            return is_refused, None
        reason = (
            f"vLLM refuses {counted(int(is_refused.sum()), 'request')} as longer than its "
            f"max_model_len. The longest has {tokens[is_refused].max():,} tokens."
        )
        if is_refused.all():
            raise InputError(f"{reason} That is all of them: raise --max-model-len.")
        return is_refused, Limit(
            binds="long_request",
            reason=f"{reason} The latencies are those of the others.",
            advice="Raise --max-model-len if the model's context allows.",
        )

    def _is_over_host(self, route: Route) -> bool:
        """Only if the user has said how much memory the host has."""
        adapters = len(self._demand.adapters(route.group))
        held = min(adapters, route.servers.config.cpu_slots or adapters)
        return bool(self._problem.host_gib) and held > self._problem.cpu_slots(route.group)

    def _limit_at_start(self, fleet: Fleet) -> Limit | None:
        for route in fleet:
            (profile, config, *_), rank = route.servers, route.servers.config.max_rank or 1
            if not route.servers.start:
                return Limit(
                    binds="kv_memory",
                    reason=f"vLLM will not start: {counted(config.slots, 'slot')} of rank {rank} "
                    f"leave {profile.kv_tokens(config.slots, rank):,} KV tokens, and max_model_len "
                    f"needs {profile.tokens_to_start(config.max_model_len):,}.",
                    advice="Lower --max-model-len, --max-loras or --max-lora-rank.",
                )
            if self._is_over_host(route):
                ranks = sorted(map(self._demand.rank, route.group))[::-1][: config.cpu_slots]
                return Limit(
                    binds="host_memory",
                    reason=f"The adapters pin {pinned_gib(profile, filter(None, ranks)):,.0f} GiB "
                    f"of host memory, and {self._problem.adapters_gib:,.0f} GiB is left for them.",
                    advice="Lower --max-cpu-loras, or use hosts with more memory.",
                )
        return None

    def _limit_of_miss(self, verdict: Verdict, change: Change | None) -> Limit:
        is_pool, spare = verdict.fleet[0].servers.router is not None, self._goal.spare
        if change and change.meets_target:
            return limit_of_fleet(verdict, f"Give {change.flag}", spare)
        if not verdict.problem.fits_when_idle(verdict.problem.demand.everything):
            return limit_without_plan(verdict.problem, is_pool)
        more = "Add replicas" if is_pool else "Plan again with plan --from"
        return limit_of_fleet(verdict, more, spare)
