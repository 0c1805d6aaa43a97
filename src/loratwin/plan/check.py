"""Whether the servers that someone runs, or has planned, meet a target on some traffic."""

import numpy as np

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.parallel import in_background
from loratwin.core.profile import Profile, slot_rank
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.twin import ServerConfig, routers
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.changes import best_change
from loratwin.plan.demand import Demand
from loratwin.plan.document import plan_of
from loratwin.plan.earlier import groups_of, unplaced
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.fleet import Fleet, highest_fleet_load, survives_losses
from loratwin.plan.limits import limit_after_losses, limit_of_fleet, limit_without_plan
from loratwin.plan.margin import judged
from loratwin.plan.planner import Goal, Report
from loratwin.plan.pool import most_replicas
from loratwin.plan.shares import AdapterShare, routed
from loratwin.plan.standby import duties_of
from loratwin.plan.stored import Change, Check, GpuPlan, Limit, LogWindow, Plan
from loratwin.plan.trial import Route, Servers
from loratwin.plan.verdict import Verdict, latencies_of
from loratwin.plan.warnings import plan_warnings, unlike_measured
from loratwin.plan.wording import counted

_NO_TRAFFIC = (AdapterShare(BASE_MODEL, 0.0),)


def config_of(gpu: GpuPlan) -> ServerConfig:
    return ServerConfig(gpu.max_loras, gpu.max_cpu_loras, gpu.max_lora_rank, gpu.max_model_len)


class Checker:
    def __init__(
        self, profile: Profile, log: TrafficLog, goal: Goal, scale: float, report: Report
    ) -> None:
        require_between("--scale", scale, 0.001, 1000)
        self._profile, self._goal, self._scale, self._report = profile, goal, scale, report
        self._demand, self._margin = Demand(log, profile, goal.stretch_s), goal.margin(profile, log)

    def of_pool(self, config: ServerConfig, replicas: int) -> Check:
        """Replicas that each serve every adapter."""
        require_whole("--replicas", replicas, 1, most_replicas(len(self._demand.log.names)))
        if replicas <= self._goal.spare:
            raise InputError("--spare leaves no server. Lower it, or raise --replicas.")
        servers = Servers(self._profile, config, replicas, routers.router(self._goal.router))
        return self._check([Route(self._demand.everything, servers)])

    def of_placement(self, plan: Plan, configs: list[ServerConfig]) -> Check:
        """Traffic to the base model is dealt evenly, if the plan has no place for it."""
        if self._goal.spare > plan.spare:
            raise InputError("The plan has no standby server. Make one with plan --spare 1.")
        demand, groups = self._demand, groups_of(plan.gpus, self._demand)
        new = unplaced(groups, demand)
        if names := [demand.name(share) for share in new if share.adapter != BASE_MODEL]:
            raise InputError(
                f"The plan has no server for {some_of(names)}. Leave such adapters out with "
                "--except, or place them with loratwin plan --from."
            )
        groups = routed([*group, *new] for group in groups)
        servers = (Servers(self._profile, config) for config in configs)
        routes = list(map(Route, (group or _NO_TRAFFIC for group in groups), servers))
        check = self._check(routes)
        covers = (gpu.covers for gpu in plan.gpus)
        gpus = (g.model_copy(update={"covers": c}) for g, c in zip(check.gpus, covers, strict=True))
        return check.model_copy(update={"gpus": tuple(gpus)})

    def _check(self, routes: list[Route]) -> Check:
        slo, log, scale = self._goal.slo, self._demand.log, self._scale
        routes = list(map(self._filled_in, routes))
        demand, limit = self._without_refused_requests(routes)
        evaluator = GpuEvaluator(self._profile, demand, slo, self._margin.slower)
        self._report("Replaying the log")
        verdict = Verdict(demand, slo, routes, scale)
        limit = _limit_at_start(routes) or limit
        load = scale * (1 + slo.headroom)
        fleet = Fleet(routes, load, self._after_losses(routes))
        if not limit and verdict.slo_ratio <= 1 and not survives_losses(demand, slo, fleet, scale):
            limit = limit_after_losses(self._goal.spare, _more_servers(routes))
        holds = verdict.slo_ratio <= 1 and not limit
        can_run = not limit or limit.binds == "compute"
        most_load = in_background(
            lambda: can_run and highest_fleet_load(demand, slo, fleet, load * holds, self._report)
        )
        self._report("Trying changes")
        change = None if limit and limit.binds != "kv_memory" else best_change(evaluator, verdict)
        plan = plan_of(evaluator, verdict, with_curves=[routes[verdict.worst_route()[0]]])
        most = most_load()
        if not (limit or holds):
            limit = _limit_of_miss(evaluator, verdict, change)
        growth = round(most / load - 1, 3) if can_run and (most >= load) == holds else None
        fields: dict = dict(plan) | {
            **(judged(verdict, fleet, holds, scale) if can_run else {}),
            "basis": self._margin.basis,
            "limit": limit,
            "growth": growth,
            "spare": self._goal.spare,
            "stretch": _faster(plan.stretch, scale),
            "gpus": [
                g.model_copy(update={"stretch": _faster(g.stretch, scale)}) for g in plan.gpus
            ],
        }
        measured = latencies_of(*log.measured) if log.measured else None
        check = Check(**fields, scale=scale, measured=measured, best_change=change)
        warnings = (*unlike_measured(check), *plan_warnings(check, self._profile, log))
        return check.model_copy(update={"warnings": warnings})

    def _after_losses(self, routes: list[Route]) -> tuple[Route, ...]:
        (group, servers), spare = routes[0], self._goal.spare
        if not spare:
            return ()
        if servers.router:
            return (Route(group, servers._replace(replicas=servers.replicas - spare)),)
        duties = duties_of([tuple(s for s in route.group if s.weight) for route in routes])
        pairs = zip(routes, duties, strict=True)
        return tuple(Route(group, route.servers) for route, its in pairs for group in its[1:])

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
        servers = route.servers.with_config(max_rank=max_rank, cold_start=False)
        return Route(route.group, servers).slowed(self._margin.slower)

    def _without_refused_requests(self, routes: list[Route]) -> tuple[Demand, Limit | None]:
        """vLLM refuses a request that is over `max_model_len`, so the others are replayed alone."""
        demand, log = self._demand, self._demand.log
        lengths = np.full(len(log.names) + 1, np.iinfo(np.int32).max)
        for group, servers in routes:
            length = servers.config.max_model_len or self._profile.engine.max_model_len
            np.minimum.at(lengths, [share.adapter for share in group if share.weight], length)
        tokens = log.requests.prompt_tokens + log.requests.output_tokens
        is_kept = tokens <= lengths[log.requests.adapter]
        if is_kept.all():
            return demand, None
        reason = (
            f"vLLM refuses {counted(int((~is_kept).sum()), 'request')} as longer than its "
            f"max_model_len. The longest has {tokens[~is_kept].max():,} tokens."
        )
        if not is_kept.any():
            raise InputError(f"{reason} That is all of them: raise --max-model-len.")
        kept = log.take(is_kept)
        limit = Limit(
            binds="long_request",
            reason=f"{reason} The latencies are those of the others.",
            advice="Raise --max-model-len if the model's context allows.",
        )
        return Demand(kept, self._profile, self._goal.stretch_s), limit


def _faster(window: LogWindow, scale: float) -> LogWindow:
    return window.model_copy(update={"rate_per_s": scale * window.rate_per_s})


def _more_servers(routes: list[Route]) -> str:
    return "Add replicas" if routes[0].servers.router else "Plan again with plan --from"


def _limit_of_miss(evaluator: GpuEvaluator, verdict: Verdict, change: Change | None) -> Limit:
    if change and change.meets_target:
        return limit_of_fleet(evaluator, verdict, f"Give {change.flag}")
    if not evaluator.fits_when_idle(evaluator.demand.everything):
        return limit_without_plan(evaluator)
    return limit_of_fleet(evaluator, verdict, _more_servers(verdict.routes))


def _limit_at_start(routes: list[Route]) -> Limit | None:
    for _, (profile, config, *_) in routes:
        rank = config.max_rank or 1
        if not profile.starts(config.slots, rank, config.max_model_len):
            return Limit(
                binds="kv_memory",
                reason=f"vLLM will not start: {counted(config.slots, 'slot')} of rank {rank} leave "
                f"{profile.kv_tokens(config.slots, rank):,} KV tokens, and max_model_len needs "
                f"{profile.tokens_to_start(config.max_model_len):,}.",
                advice="Lower --max-model-len, --max-loras or --max-lora-rank.",
            )
    return None
