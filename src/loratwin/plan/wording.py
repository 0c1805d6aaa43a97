"""A plan in words, for the terminal and the report alike."""

import math
from datetime import timedelta
from itertools import groupby

from loratwin.core.profile import Profile
from loratwin.core.profile.margin import what_would_settle
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.traces.summary import describe_stretch
from loratwin.core.units import format_duration, format_ms
from loratwin.plan.stored import Check, Latencies, Plan, Rollout, Step, StretchFigures, Unspeculated

_SHOWN_CHANGES = 24


def unit(plan: Plan) -> str:
    """What one entry of the plan is."""
    return "Server" if plan.gpus_per_server > 1 else "GPU"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def latency(latency_ms: float | None) -> str:
    return format_ms(math.inf if latency_ms is None else latency_ms)


def verdict(plan: Plan) -> str:
    if not plan.gpus:
        return "No number of GPUs meets the target."
    gpus, is_one = counted(plan.total_gpus, "GPU"), plan.total_gpus == 1
    if plan.gpus_per_server > 1:
        gpus += f", as {counted(len(plan.gpus), 'server')} of {plan.gpus_per_server},"
    meet, miss = ("meets", "misses") if is_one else ("meet", "miss")
    if plan.verdict == "unsure":
        return f"Unsure: {gpus} {meet} the target as profiled, but not if {plan.slower:.0%} slower."
    return f"{gpus} {meet if plan.meets_target else miss} the target."


def verdict_lines(plan: Plan, profile: Profile) -> list[str]:
    """The verdict, what it gives up, its basis, and if unsure the command that would settle it."""
    lines = [f"{verdict(plan)} Latencies are simulated on {profile.name}."]
    own = profile.engine.max_model_len
    shortest = min((gpu.max_model_len or own for gpu in plan.gpus), default=own)
    if shortest < own and not isinstance(plan, Check):
        needed = plan.gpus_at_own_length
        gain = (
            f"which would take {counted(needed, 'GPU')}" if needed else "with which none was found"
        )
        lines.append(
            f"The plan lowers max_model_len to {shortest:,}, so vLLM refuses longer requests. "
            f"The model's own is {own:,}, {gain}."
        )
    lines.append(plan.basis)
    return [*lines, what_would_settle(profile)] if plan.verdict == "unsure" else lines


def target_text(plan: Plan) -> str:
    target, each = (
        plan.target,
        " for each adapter" * (bool(plan.adapters) and not plan.whole_log_rule),
    )
    tiers = "".join(f". For {name}, {limits_text(slo)}" for name, slo in plan.tier_targets.items())
    return (
        f"p99 TTFT ≤ {format_ms(target.ttft_p99_ms)}{each}, mean TPOT ≤ "
        f"{format_ms(target.tpot_ms)} and a stable queue, with {target.headroom:.0%} headroom"
        f"{tiers}"
    )


def limits_text(slo: Slo) -> str:
    return f"{format_ms(slo.ttft_ms)} and {format_ms(slo.tpot_ms)}"


def basis(plan: Plan, log: TrafficLog) -> str:
    scale = f" at {plan.scale:g} times its rate" * (plan.scale != 1)
    busiest = describe_stretch(log, plan.stretch.start_s, plan.stretch.length_s)
    rate = f"{plan.stretch.rate_per_s:,.3g} requests/s"
    if log.is_drawn:
        return f"Judged on {busiest}, {rate}{scale and ',' + scale}."
    if plan.stretch.length_s >= log.span_s:
        return f"Judged on the whole log{scale}. It has {rate}."
    return f"Judged on the whole log{scale}. Its busiest stretch is {busiest}, with {rate}."


def findings(plan: Plan, in_full: bool = True) -> dict[str, str]:
    pairs = {"Target": target_text(plan)}
    if plan.scale != 1:
        pairs["Traffic"] = f"{plan.scale:g} times the logged requests"
    if count := sum(gpu.by_priority for gpu in plan.gpus if plan.tiers):
        pairs["Priorities"] = f"on {counted(count, 'server')}, the stricter tiers go first"
    if plan.layout == "pool" and len(plan.gpus) > 1:
        pairs["Layout"] = f"every server has every adapter, behind the router {plan.router}"
    if plan.schedule:
        pairs |= _schedule_findings(plan)
    if plan.cost_per_month:
        pairs["Cost"] = (
            f"{plan.cost_per_month:,.0f} a month, at {plan.price_per_gpu_hour:g} a GPU-hour"
        )
    if plan.spare and plan.meets_target:
        lost = "server" if plan.spare == 1 else f"{plan.spare} servers"
        pairs["Spare"] = f"the target holds after the loss of any {lost}"
    if plan.moved_adapters is not None:
        moved = len(plan.moved_adapters)
        pairs["Moved"] = (
            f"{moved:,} of {counted(len(plan.adapters), 'adapter')} from the earlier plan"
        )
    if plan.rollout:
        pairs["Change"] = rollout_text(plan, plan.rollout)
    if plan.p99_ttft_ms is not None:
        pairs["Simulated"] = _latencies(plan)
    if isinstance(plan, Check) and plan.planned:
        pairs |= _against_the_plan(plan, plan.planned)
    if isinstance(plan, Check) and plan.measured:
        pairs["Measured in the log"] = _latencies(plan.measured)
    if in_full and caution(plan) and plan.with_headroom and plan.with_headroom.p99_ttft_ms:
        pairs[caution(plan).capitalize()] = _latencies(plan.with_headroom)
    if plan.without_speculation:
        pairs["Speculation"] = _speculation_text(plan, plan.without_speculation)
    if plan.worst_window:
        pairs["Worst stretch"] = _stretch_text(plan, plan.worst_window)
    for adapter in plan.adapters:
        is_late = (adapter.p99_ttft_ms or 0) > plan.target_of(adapter.tier).ttft_ms
        if adapter.name == plan.worst_adapter and (in_full or is_late):
            pairs["Worst adapter"] = f"{adapter.name}, p99 TTFT {latency(adapter.p99_ttft_ms)}"
            if is_late and plan.meets_target and not plan.whole_log_rule:
                requests = counted(adapter.requests, "request")
                pairs["Worst adapter"] += f". Of its {requests}, few enough are late for chance"
    if plan.slower_tolerated is not None:
        pairs["Tolerates"] = f"servers up to {plan.slower_tolerated:.0%} slower than the profile"
    if plan.meets_target and plan.slower and 0 < (plan.gpus_as_estimated or 0) < plan.total_gpus:
        fewer = counted(plan.gpus_as_estimated or 0, "GPU")
        pairs["Without the margin"] = f"{fewer} would do. A more exact profile needs less margin"
    if short := sum(gpu.max_cpu_loras < len(gpu.adapters) for gpu in plan.gpus):
        why = "" if isinstance(plan, Check) else ", since more would not fit --host-memory"
        pairs["From disk"] = f"{counted(short, 'server')} must load some adapters from disk{why}"
    if plan.growth is not None:
        fits = f"{plan.growth:.0%} more"
        if plan.growth < 0:
            fits = f"none: at most {max(0.01, 1 + plan.growth):.0%} of this"
        pairs["Room to grow"] = f"{fits} traffic fits these flags with the headroom kept"
    if plan.limit:
        pairs["What binds"] = f"{plan.limit.binds.replace('_', ' ')}. {plan.limit.reason}"
        pairs["What would help"] = plan.limit.advice
    if isinstance(plan, Check) and (change := plan.best_change):
        where = "" if change.server is None else f" on {unit(plan)} {change.server}"
        where += " in place of the schedule" * bool(plan.schedule and "--replicas" in change.flag)
        outcome = "meets the target" if change.meets_target else "still misses the target"
        pairs["Best change"] = (
            f"{change.flag}{where}, which {outcome}. As logged: {_latencies(change)}"
        )
    return pairs


def rollout_text(plan: Plan, rollout: Rollout) -> str:
    numbers = ", ".join(map(str, rollout.restarted_servers))
    is_one = len(rollout.restarted_servers) == 1
    who = f"Server {numbers} restarts" if is_one else f"Servers {numbers} restart"
    who = "The replicas restart in turn" if plan.layout == "pool" and not is_one else who
    if not numbers:
        steps = f". The change takes {counted(len(rollout.steps), 'step')} and no spare GPU"
        return f"No server restarts{steps * bool(rollout.steps)}"
    spare = counted(rollout.spare_gpus, "spare GPU") if rollout.spare_gpus else "no spare GPU"
    return f"{who}. That takes {counted(len(rollout.steps), 'step')} and {spare}"


def step_text(plan: Plan, step: Step) -> str:
    who = "each replica in turn" if step.server is None else f"server {step.server}"
    who = f"a stand-in for {who}" if step.is_stand_in else who
    elsewhere = counted(len({each.adapter for each in step.detours}), "adapter")
    return {
        "start": f"Start {who}",
        "replace": f"Replace {who}: the new one starts before the old one stops",
        "restart": f"Restart {who}",
        "resize": f"Give the pool its new {'schedule' if plan.schedule else 'size'}",
        "route": f"Route {elsewhere} to other servers for now"
        if step.detours
        else "Route as planned",
        "stop": f"Stop {who}",
    }[step.action]


def _schedule_findings(plan: Plan) -> dict[str, str]:
    hours, fixed = plan.gpu_hours_per_day or 0, 24 * plan.total_gpus
    runs = [next(run) for _, run in groupby(plan.schedule, lambda period: period.replicas)]
    changes = [f"{run.replicas} from {time_of_day(run.start_s)}" for run in runs]
    more = f", and {len(runs) - _SHOWN_CHANGES} more changes" * (len(runs) > _SHOWN_CHANGES)
    return {
        "Replicas (UTC)": ", ".join(changes[:_SHOWN_CHANGES]) + more,
        "GPU-hours": f"{hours:,.0f} a day, with starts and draining: {1 - hours / fixed:.0%} fewer "
        f"than the {fixed:,} of a fixed pool",
    }


def time_of_day(time_s: float) -> str:
    return "{:02}:{:02}".format(*divmod(round(time_s / 60), 60))


def _against_the_plan(check: Check, planned: Latencies) -> dict[str, str]:
    pairs = {"Planned": _latencies(planned)}
    if held := [f"{each.within_target:,} of {each.stretches:,}" for each in check.held]:
        judged = "".join(f", and in {each} {caution(check)}" for each in held[1:])
        pairs["Held"] = f"in {held[0]} of the servers' stretches as logged{judged}"
    if new := check.placed_adapters:
        places = [f"{name!r} on {unit(check)} {number}" for name, number in new.items()]
        more = f" and {len(new) - 5:,} more" * (len(new) > 5)
        pairs["New adapters"] = f"{', '.join(places[:5])}{more}. To deploy them, use plan --from"
    return pairs


def caution(plan: Plan) -> str:
    """What the second replay adds to the first, if anything."""
    added = ["headroom"] * bool(plan.target.headroom) + ["margin"] * bool(plan.slower)
    return f"with the {' and '.join(added)}" if added else ""


def _latencies(figures: Latencies | Plan) -> str:
    named = {
        "median TTFT": figures.p50_ttft_ms,
        "p99 TTFT": figures.p99_ttft_ms,
        "mean TPOT": figures.mean_tpot_ms,
    }
    known = [f"{name} {format_ms(ms)}" for name, ms in named.items() if ms is not None]
    return ", ".join(known) or "some requests never finish"


def _speculation_text(plan: Plan, plain: Unspeculated) -> str:
    """The target decides, and then the time for a token."""
    own, other = ((each.meets_target, -(each.mean_tpot_ms or math.inf)) for each in (plan, plain))
    return (
        f"{'helps' if own > other else 'does not help'} at this load. Without it, the same servers "
        f"{'meet' if plain.meets_target else 'miss'} the target, with {_latencies(plain)}"
    )


def _stretch_text(plan: Plan, stretch: StretchFigures) -> str:
    where = "" if stretch.server is None else f" on {unit(plan)} {stretch.server}"
    where += f", in the tier {stretch.tier}" * bool(stretch.tier)
    if stretch.adapters:
        return (
            f"p99 TTFT over {format_ms(stretch.p99_ttft_ms)} for {some_of(stretch.adapters)}{where}"
            f", in the whole log{f', {caution(plan)}' * stretch.has_headroom}"
        )
    length, start = format_duration(stretch.length_s), timedelta(seconds=round(stretch.start_s))
    end_s = max((each.start_s + each.length_s for each in plan.timeline), default=math.inf)
    when = f"in the {length} from {start} into the log"
    if stretch.length_s > 1.5 * end_s:
        when = f"with the log repeated for {length}"
    return (
        f"p99 TTFT {format_ms(stretch.p99_ttft_ms)} and mean TPOT {format_ms(stretch.mean_tpot_ms)}"
        f"{where}, {when}{f', {caution(plan)}' * stretch.has_headroom}"
    )
