"""A fleet and its verdict, as the `Plan` that is stored."""

from dataclasses import replace

import numpy as np

from loratwin.core.parallel import in_parallel
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.baselines import lower_bound
from loratwin.plan.demand import Demand
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.shares import Group
from loratwin.plan.stored import AdapterPlan, GpuPlan, LogWindow, Plan, SlotPoint, StretchFigures
from loratwin.plan.stretches import Stretch, worst_of
from loratwin.plan.trial import Route, Trial
from loratwin.plan.verdict import FleetRun, ServerRun, Verdict, finite

_CURVE_RATIOS = (0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 4)
_MOST_TIMELINE_POINTS = 1000


def plan_without_servers(evaluator: GpuEvaluator) -> Plan:
    profile, demand = evaluator.profile, evaluator.demand
    return Plan(
        profile=profile.name,
        model=profile.model.name,
        target=evaluator.slo,
        stretch=_peak_of(demand, demand.everything),
        stretch_s=demand.stretch_s,
        meets_target=False,
        verdict="misses",
        slower=evaluator.slower,
        gpus=(),
        gpus_per_server=profile.gpus_per_server,
        adapters=_adapter_plans(demand, {}),
        lower_bound_gpus=profile.gpus_per_server * lower_bound(demand, 1 + evaluator.slo.headroom),
        gpu_type=profile.estimate.gpu_type if profile.estimate else None,
    )


def plan_of(evaluator: GpuEvaluator, verdict: Verdict, with_curves: list[Route]) -> Plan:
    """Only the routes in `with_curves` get their latency against slots."""
    logged, loaded = verdict.runs[0], verdict.runs[-1]
    curves = in_parallel(lambda route: _slot_curve(evaluator, route, loaded.load), with_curves)
    curve_by_route = dict(zip(map(id, with_curves), curves, strict=True))
    gpus = []
    for number, route in enumerate(verdict.routes):
        meets_target = all(run.routes[number].worst.slo_ratio <= 1 for run in verdict.runs)
        alike = _gpu_plan(evaluator, route, meets_target, curve_by_route.get(id(route), ()))
        gpus += [_with_figures(alike, server) for server in logged.routes[number].servers]
    adapters = _adapter_plans(evaluator.demand, logged.adapter_p99_ms)
    worst = max(adapters, key=lambda adapter: adapter.p99_ttft_ms or 0, default=None)
    router = verdict.routes[0].servers.router
    return plan_without_servers(evaluator).model_copy(
        update={
            "layout": "pool" if router else "placement",
            "router": router.text if router else None,
            "gpus": tuple(gpus),
            "adapters": adapters,
            "worst_adapter": worst.name if worst and worst.p99_ttft_ms else None,
            **logged.latencies.model_dump(),
            "with_headroom": loaded.latencies,
            "worst_window": _worst_window(verdict),
            "timeline": tuple(
                _figures(stretch, run is not logged)
                for run in verdict.runs
                for stretch in _thinned(run.stretches)
            ),
        }
    )


def _gpu_plan(
    evaluator: GpuEvaluator, route: Route, meets_target: bool, curve: tuple[SlotPoint, ...]
) -> GpuPlan:
    demand, config = evaluator.demand, route.servers.config
    shares = [share for share in route.group if share.adapter != BASE_MODEL]
    max_rank, replicas = config.max_rank or 1, route.servers.replicas
    peak = _peak_of(demand, route.group)
    return GpuPlan(
        adapters=tuple(map(demand.name, shares)),
        weights=tuple(share.weight / replicas for share in shares),
        base_model_weight=sum(s.weight for s in route.group if s.adapter == BASE_MODEL) / replicas,
        max_loras=config.slots,
        max_cpu_loras=max(config.slots, len(shares))
        if config.cpu_slots is None
        else config.cpu_slots,
        max_lora_rank=max_rank,
        max_model_len=config.max_model_len,
        kv_tokens=route.servers.profile.kv_tokens(config.slots, max_rank),
        meets_target=meets_target,
        p99_ttft_ms=None,
        mean_tpot_ms=None,
        peak_kv_share=0,
        stretch=peak.model_copy(update={"rate_per_s": peak.rate_per_s / replicas}),
        most_slots_that_start=evaluator.most_slots_that_start(max_rank),
        slot_curve=curve,
    )


def _with_figures(gpu: GpuPlan, run: ServerRun) -> GpuPlan:
    return gpu.model_copy(
        update={
            "p99_ttft_ms": finite(max((s.tail_ttft_ms for s in run.stretches), default=np.nan)),
            "mean_tpot_ms": finite(max((s.tpot_ms for s in run.stretches), default=np.nan)),
            "peak_kv_share": round(run.peak_kv_share, 4),
        }
    )


def _slot_curve(evaluator: GpuEvaluator, route: Route, load: float) -> tuple[SlotPoint, ...]:
    """On the route's busiest stretch, with `max_model_len` lowered so that the most slots start."""
    config, adapters = route.servers.config, len(evaluator.demand.ranks(route.group))
    most = min(adapters, evaluator.most_slots_that_start(config.max_rank or 1))
    trial, points = Trial(evaluator.demand, evaluator.slo, route.group, load), []
    counts = {min(most, max(1, round(config.slots * ratio))) for ratio in _CURVE_RATIOS}
    for slots in sorted(counts - {0}):
        changed = replace(
            config, slots=slots, cpu_slots=None, max_model_len=evaluator.max_model_len
        )
        outcome = route.servers._replace(config=changed).run(trial.replay(trial.first_probe))
        ttft_ms, tpot_ms, *_ = evaluator.slo.assess(outcome)
        points.append(
            SlotPoint(max_loras=slots, p99_ttft_ms=finite(ttft_ms), mean_tpot_ms=finite(tpot_ms))
        )
    return tuple(points)


def _worst_window(verdict: Verdict) -> StretchFigures | None:
    """In the first run that misses, or else in the one with the headroom."""
    run = verdict.worst_route()[1]
    found = [(stretch, number) for number, stretch in _judged_stretches(verdict, run) if stretch]
    stretch, number = max(found, key=lambda each: each[0].slo_ratio, default=(None, None))
    return _figures(stretch, run is not verdict.runs[0], number) if stretch else None


def _judged_stretches(verdict: Verdict, run: FleetRun) -> list[tuple[int | None, Stretch | None]]:
    """The worst of the fleet, and of each server of a placement. A pool is judged as a whole."""
    is_apart = len(verdict.routes) > 1 and not verdict.is_judged_together
    servers = [route.servers[0] for route in run.routes] if is_apart else []
    own = ((number, worst_of(server.stretches)) for number, server in enumerate(servers))
    return [(None, worst_of(run.stretches)), *own]


def _thinned(stretches: list[Stretch]) -> list[Stretch]:
    """A long log keeps the worst of every few stretches."""
    stride = len(stretches) // _MOST_TIMELINE_POINTS + 1
    worst = (worst_of(stretches[i : i + stride]) for i in range(0, len(stretches), stride))
    return list(filter(None, worst))


def _figures(stretch: Stretch, has_headroom: bool, server: int | None = None) -> StretchFigures:
    return StretchFigures(
        start_s=stretch.window.start_s,
        length_s=stretch.window.length_s,
        requests=stretch.requests,
        p99_ttft_ms=round(stretch.tail_ttft_ms, 2),
        mean_tpot_ms=round(stretch.tpot_ms, 2),
        has_headroom=has_headroom,
        server=server,
    )


def _peak_of(demand: Demand, group: Group) -> LogWindow:
    (start_s, length_s), _, requests = demand.peak_window(group)
    return LogWindow(start_s=start_s, length_s=length_s, rate_per_s=requests / length_s)


def _adapter_plans(demand: Demand, p99_ms: dict[int, float]) -> tuple[AdapterPlan, ...]:
    log = demand.log
    counts = log.request_counts()[1:]
    return tuple(
        AdapterPlan(
            name=name,
            rank=int(rank),
            path=str(log.paths[name]) if name in log.paths else None,
            requests=count,
            p99_ttft_ms=finite(p99_ms.get(number, np.nan)),
        )
        for number, (name, rank, count) in enumerate(zip(log.names, log.ranks, counts, strict=True))
    )
