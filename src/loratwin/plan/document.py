"""A fleet and its verdict, as the `Plan` that is stored."""

from typing import Any

import numpy as np

from loratwin.core.parallel import in_parallel
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import Route
from loratwin.plan.schedule import periods_of
from loratwin.plan.shares import AdapterShare, Group
from loratwin.plan.sizing import Problem, most_slots_that_start
from loratwin.plan.stored import (
    AdapterPlan,
    GpuPlan,
    Latencies,
    LogWindow,
    Plan,
    SlotPoint,
    StretchFigures,
    TierPlan,
    Unspeculated,
)
from loratwin.plan.stretches import Stretch
from loratwin.plan.verdict import Verdict, finite

MOST_CURVES, _WORST_ADAPTERS = 6, 5
_CURVE_RATIOS = (0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 4)


def plan_without_servers(problem: Problem) -> Plan:
    profile, demand = problem.profile, problem.demand
    adapters = _adapter_plans(problem, {})
    return Plan(
        profile=profile.name,
        model=profile.model.name,
        target=problem.slo,
        tiers=_tier_plans(problem, None),
        scale=problem.scale,
        stretch=_peak_of(demand, demand.everything, problem.scale),
        meets_target=False,
        verdict="misses",
        slower=problem.slower,
        gpus=(),
        gpus_per_server=profile.gpus_per_server,
        adapters=adapters,
        lower_bound_gpus=profile.gpus_per_server * demand.lower_bound(problem.stress.load),
        gpu_type=profile.estimate.gpu_type if profile.estimate else None,
    )


def plan_of(verdict: Verdict, can_run: bool = True) -> Plan:
    """Servers that cannot run the log miss, however their replay of the rest went."""
    problem, fleet, (logged, *_) = verdict.problem, verdict.fleet, verdict.runs
    missing = {case.number for case in verdict.cases if case.slo_ratio > 1}
    drawn = sorted(range(len(fleet)), key=lambda n: (n not in missing, -len(fleet[n].group)))
    curves = in_parallel(lambda n: _slot_curve(verdict, fleet[n]), drawn[:MOST_CURVES])
    curve_of = dict(zip(drawn, curves, strict=False))
    gpus = [gpu for n in range(len(fleet)) for gpu in _gpu_plans(verdict, n, curve_of.get(n, ()))]
    bare, adapters = plan_without_servers(problem), _adapter_plans(problem, logged.adapter_p99_ms)
    worst = max(
        adapters, key=lambda a: (a.p99_ttft_ms or 0) / bare.target_of(a.tier).ttft_ms, default=None
    )
    return bare.model_copy(
        update={
            **(verdict.keys() if can_run else {}),
            "layout": "pool" if fleet[0].servers.router else "placement",
            "gpus": tuple(gpus),
            "schedule": periods_of(fleet[0].servers, problem.demand.log),
            "adapters": adapters,
            "tiers": _tier_plans(problem, verdict, can_run),
            "worst_adapter": worst.name if worst and worst.p99_ttft_ms else None,
            **logged.latencies.model_dump(),
            "with_headroom": verdict.runs[-1].latencies,
            "without_speculation": _without_speculation(verdict),
            "worst_window": _worst_window(verdict),
            "timeline": tuple(
                _figures(problem, stretch, run is not logged)
                for run in verdict.runs
                for stretch in run.timeline
            ),
        }
    )


def _without_speculation(verdict: Verdict) -> Unspeculated | None:
    if (plain := verdict.problem.profile.without_speculation()) is None:
        return None

    def on_plain(route: Route) -> Route:
        after_losses = tuple(map(on_plain, route.after_losses))
        return route._replace(
            servers=route.servers._replace(profile=plain), after_losses=after_losses
        )

    other = Verdict(verdict.problem, list(map(on_plain, verdict.fleet)))
    return Unspeculated(**dict(other.runs[0].latencies), meets_target=other.holds)


def _gpu_plans(verdict: Verdict, number: int, curve: tuple[SlotPoint, ...]) -> list[GpuPlan]:
    """One for each replica of a route. A pool is judged as a whole, so they share its figures."""
    demand, (group, servers, _, covers) = verdict.problem.demand, verdict.fleet[number]
    profile, config, replicas, *_ = servers
    cases = [case for case in verdict.cases if case.number == number]
    shares = sorted((share for share in group if share.adapter != BASE_MODEL), key=demand.name)
    max_rank, shortest = config.max_rank or 1, verdict.problem.model_lengths()[-1]
    logged = _highest(cases[0].logged_stretches)
    judged = _highest(*(case.stretches for case in cases))
    gpu = GpuPlan(
        adapters=tuple(map(demand.name, shares)),
        weights=tuple(share.weight / replicas for share in shares),
        base_model_weight=sum(s.weight for s in group if s.adapter == BASE_MODEL) / replicas,
        max_loras=config.slots,
        max_cpu_loras=config.cpu_slots or max(config.slots, len(shares)),
        max_lora_rank=max_rank,
        max_model_len=config.max_model_len,
        by_priority=config.by_priority,
        kv_tokens=profile.kv_tokens(config.slots, max_rank),
        covers=covers,
        meets_target=all(case.slo_ratio <= 1 for case in cases),
        p99_ttft_ms=logged[0],
        mean_tpot_ms=logged[1],
        judged_p99_ttft_ms=judged[0],
        judged_mean_tpot_ms=judged[1],
        peak_kv_share=0,
        stretch=_peak_of(demand, group, verdict.logged.load / replicas),
        most_slots_that_start=max(0, most_slots_that_start(profile, max_rank, shortest)),
        slot_curve=curve,
    )
    peaks = cases[0].peak_kv_shares
    kv_shares = np.broadcast_to(peaks.max() if servers.timetable else peaks, replicas).round(4)
    return [gpu.model_copy(update={"peak_kv_share": share}) for share in kv_shares.tolist()]


def _highest(*runs: list[Stretch]) -> list[float | None]:
    """Each latency. A run has no stretches if its requests never finish."""
    pairs = [(each.tail_ttft_ms, each.tpot_ms) for stretches in runs for each in stretches]
    return np.max(pairs, axis=0).round(2).tolist() if all(runs) else [None, None]


def _slot_curve(verdict: Verdict, route: Route) -> tuple[SlotPoint, ...]:
    """On the route's busiest stretch, with `max_model_len` lowered so that the most slots start."""
    problem, config = verdict.problem, route.servers.config
    trial, length = problem.trial(route.group, verdict.loaded), problem.model_lengths()[-1]
    starting = most_slots_that_start(route.servers.profile, config.max_rank or 1, length)
    counts = {max(1, round(config.slots * ratio)) for ratio in _CURVE_RATIOS}
    points = []
    for slots in sorted({min(count, len(trial.ranks), max(0, starting)) for count in counts} - {0}):
        cpu_slots = config.cpu_slots and max(slots, config.cpu_slots)
        servers = route.servers.with_config(slots=slots, cpu_slots=cpu_slots, max_model_len=length)
        result = trial.judge([(trial.busiest, trial.run(servers, trial.busiest))])
        ttft_ms, tpot_ms = _highest(result.stretches)
        points.append(SlotPoint(max_loras=slots, p99_ttft_ms=ttft_ms, mean_tpot_ms=tpot_ms))
    return tuple(points)


def _worst_window(verdict: Verdict) -> StretchFigures | None:
    """Of any server of a placement, or of all requests together, in either replay."""
    is_apart, logged = len(verdict.fleet) > 1, verdict.logged
    if any(case.slo_ratio > 1 and not case.stretches for case in verdict.cases):
        return None
    found: list[tuple[Stretch, bool, int | None]] = [
        (stretch, run.stress != logged, None) for run in verdict.runs for stretch in run.stretches
    ]
    for case in verdict.cases:
        number = case.number if is_apart else None
        found += [(stretch, case.stress != logged, number) for stretch in case.stretches]
    if not found:
        return None
    worst = max(found, key=lambda each: each[0].slo_ratio)
    names = sorted(verdict.problem.demand.name(AdapterShare(each)) for each in worst[0].adapters)
    return _figures(verdict.problem, *worst).model_copy(update={"adapters": tuple(names)})


def _figures(
    problem: Problem, stretch: Stretch, has_headroom: bool, server: int | None = None
) -> StretchFigures:
    return StretchFigures(
        start_s=round(stretch.start_s, 3),
        length_s=round(stretch.end_s - stretch.start_s, 3),
        requests=stretch.requests,
        p99_ttft_ms=round(stretch.tail_ttft_ms, 2),
        mean_tpot_ms=round(stretch.tpot_ms, 2),
        has_headroom=has_headroom,
        server=server,
        tier=problem.targets.names[stretch.tier] if problem.tiers else None,
    )


def _peak_of(demand: Demand, group: Group, times: float) -> LogWindow:
    start_s, length_s, _, requests = demand.peak(group)
    return LogWindow(start_s=start_s, length_s=length_s, rate_per_s=times * requests / length_s)


def _tier_plans(
    problem: Problem, verdict: Verdict | None, can_run: bool = True
) -> tuple[TierPlan, ...]:
    """The general target's comes last."""
    demand, targets, plans = problem.demand, problem.targets, list[TierPlan]()
    counts, groups = demand.log.request_counts(), targets.in_group(demand.everything)
    for tier in (*range(1, len(targets.slos)), 0) if problem.tiers else ():
        numbers = demand.adapters(groups.get(tier, ())).tolist()
        fields: dict[str, Any] = {
            "name": targets.names[tier],
            "is_general": tier == 0,
            "target": targets.slos[tier],
            "adapters": len(numbers),
            "requests": sum(counts[share.adapter + 1] for share in groups.get(tier, ())),
        }
        if verdict:
            logged, own = verdict.runs[0], [each for each in verdict.stretches if each.tier == tier]
            has_missed = any(tier in case.missing_tiers for case in verdict.cases)
            p99_ms = logged.adapter_p99_ms
            worst = sorted((n for n in numbers if n in p99_ms), key=lambda n: -p99_ms[n])
            fields |= dict(logged.tier_latencies.get(tier, Latencies()))
            fields["judged_p99_ttft_ms"], fields["judged_mean_tpot_ms"] = _highest(own)
            fields["meets_target"] = can_run and not (has_missed or any(s[0] > 1 for s in own))
            fields["worst_adapters"] = [demand.log.names[n] for n in worst[:_WORST_ADAPTERS]]
        plans += [TierPlan(**fields)] * bool(tier or tier in groups)
    return tuple(plans)


def _adapter_plans(problem: Problem, p99_ms: dict[int, float]) -> tuple[AdapterPlan, ...]:
    log, targets = problem.demand.log, problem.targets
    counts, tiers = log.request_counts()[1:], targets.tier_of[1:].tolist()
    priorities = targets.priorities.tolist()

    def label(name: str, tier: int) -> str | None:
        """That of an adapter without a target of its own is kept too, for a later plan."""
        others = log.tiers.get(name, frozenset()).difference(targets.names[1:])
        return targets.names[tier] if tier else min(others, default=None)

    return tuple(
        AdapterPlan(
            name=name,
            rank=int(log.ranks[number]),
            path=str(log.paths[name]) if name in log.paths else None,
            tokens_per_step=log.tokens_per_step.get(name),
            tier=label(name, tiers[number]),
            priority=priorities[tiers[number]],
            requests=counts[number],
            p99_ttft_ms=finite(p99_ms.get(number, np.nan)),
        )
        for name, number in sorted(zip(log.names, range(len(counts)), strict=True))
    )
