"""A plan in words, for the terminal and the report alike."""

import math
from datetime import timedelta

from loratwin.core.profile import Profile
from loratwin.core.profile.margin import what_would_settle
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.traces.summary import describe_stretch
from loratwin.core.units import format_duration, format_ms
from loratwin.plan.compare import RULES
from loratwin.plan.stored import Check, Latencies, Plan, StretchFigures, Unspeculated

_HEADINGS = (
    "Adapters", "max_loras", "max_lora_rank", "max_model_len",
    "Requests/s", "Worst p99 TTFT", "Worst TPOT",
)  # fmt: skip
TYPE_HEADINGS = (
    "GPU type", "Price a GPU-hour", "GPUs", "Tensor parallel", "Batched tokens",
    "Cost a month", "Per million tokens",
)  # fmt: skip


def unit(plan: Plan) -> str:
    """What one entry of the plan is."""
    return "Server" if plan.gpus_per_server > 1 else "GPU"


def gpu_headings(plan: Plan) -> tuple[str, ...]:
    return (unit(plan), *_HEADINGS)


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
    return (
        f"p99 TTFT ≤ {format_ms(target.ttft_p99_ms)}{each}, mean TPOT ≤ "
        f"{format_ms(target.tpot_ms)} and a stable queue, with {target.headroom:.0%} headroom"
    )


def basis(plan: Plan, log: TrafficLog) -> str:
    scale = (
        f" at {plan.scale:g} times its rate" if isinstance(plan, Check) and plan.scale != 1 else ""
    )
    busiest = describe_stretch(log, plan.stretch.start_s, plan.stretch.length_s)
    rate = f"{plan.stretch.rate_per_s:,.3g} requests/s"
    if log.is_drawn:
        return f"Judged on {busiest}, {rate}{scale and ',' + scale}."
    if plan.stretch.length_s >= log.span_s:
        return f"Judged on the whole log{scale}. It has {rate}."
    return f"Judged on the whole log{scale}. Its busiest stretch is {busiest}, with {rate}."


def findings(plan: Plan, in_full: bool = True) -> dict[str, str]:
    pairs = {"Target": target_text(plan)}
    if plan.layout == "pool" and len(plan.gpus) > 1:
        pairs["Layout"] = f"every server has every adapter, behind the router {plan.router}"
    if plan.spare and plan.meets_target:
        lost = "server" if plan.spare == 1 else f"{plan.spare} servers"
        pairs["Spare"] = f"the target holds after the loss of any {lost}"
    if plan.moved_adapters is not None:
        moved = len(plan.moved_adapters)
        pairs["Moved"] = (
            f"{moved:,} of {counted(len(plan.adapters), 'adapter')} from the earlier plan"
        )
    if plan.p99_ttft_ms is not None:
        pairs["Simulated"] = _latencies(plan)
    if isinstance(plan, Check) and plan.measured:
        pairs["Measured in the log"] = _latencies(plan.measured)
    if in_full and caution(plan) and plan.with_headroom and plan.with_headroom.p99_ttft_ms:
        pairs[caution(plan).capitalize()] = _latencies(plan.with_headroom)
    if plan.without_speculation:
        pairs["Speculation"] = _speculation_text(plan, plan.without_speculation)
    if plan.worst_window:
        pairs["Worst stretch"] = _stretch_text(plan, plan.worst_window)
    for adapter in plan.adapters:
        is_late = (adapter.p99_ttft_ms or 0) > plan.target.ttft_ms
        if adapter.name == plan.worst_adapter and (in_full or is_late):
            pairs["Worst adapter"] = f"{adapter.name}, p99 TTFT {latency(adapter.p99_ttft_ms)}"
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
        outcome = "meets the target" if change.meets_target else "still misses the target"
        pairs["Best change"] = (
            f"{change.flag}{where}, which {outcome}. As logged: {_latencies(change)}"
        )
    return pairs


def caution(plan: Plan) -> str:
    """What the second replay adds to the first, if anything."""
    added = ["headroom"] * bool(plan.target.headroom) + ["margin"] * bool(plan.slower)
    return f"with the {' and '.join(added)}" if added else ""


def failing_first(plan: Plan) -> list[int]:
    """The servers' numbers. A pool's first stands for all."""
    return sorted(range(len(plan.distinct_gpus)), key=lambda number: plan.gpus[number].meets_target)


def gpu_rows(plan: Plan) -> list[tuple[str, ...]]:
    return [_gpu_row(number, plan) for number in failing_first(plan)]


def other_ways(plan: Plan) -> dict[str, str]:
    """The GPUs that each needs."""
    if not plan.baselines:
        return {}
    bare, over = " (with no spare)" * bool(plan.spare), f"over {plan.baselines_up_to}"
    return {
        f"A pool behind the router {plan.router}": str(plan.pool_gpus or "none found"),
        f"A placement{bare}": str(plan.search_gpus or "none found"),
        **{RULES[name].in_words + bare: str(n or over) for name, n in plan.baselines.items()},
    }


def type_rows(plan: Plan) -> list[tuple[str, ...]]:
    return [
        (
            row.gpu_type,
            f"{row.price_per_gpu_hour:g}",
            *(
                _cell(count, ",")
                for count in (row.gpus, row.tensor_parallel, row.max_num_batched_tokens)
            ),
            _cell(row.cost_per_month, ",.0f"),
            _cell(row.cost_per_million_tokens, ".3g"),
        )
        for row in plan.gpu_types
    ]


def type_notes(plan: Plan) -> list[str]:
    failures = [f"{row.gpu_type} has no plan. {row.reason}" for row in plan.gpu_types if row.reason]
    return ["Estimated. Tokens are those of prompts and outputs, at the mean rate.", *failures]


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _gpu_row(number: int, plan: Plan) -> tuple[str, ...]:
    gpu, miss = plan.gpus[number], "unsure" if plan.verdict == "unsure" else "misses"
    latencies_ms = gpu.judged_p99_ttft_ms, gpu.judged_mean_tpot_ms
    marks = [miss] * (not gpu.meets_target) + ["standby"] * bool(gpu.covers)
    label = f"0–{len(plan.gpus) - 1}" if len(plan.gpus) > len(plan.distinct_gpus) else str(number)
    return (
        f"{label} ({', '.join(marks)})" if marks else label,
        f"{len(gpu.adapters):,}" + (" + base" if gpu.base_model_weight else ""),
        str(gpu.max_loras),
        str(gpu.max_lora_rank) if gpu.adapters else "-",
        str(gpu.max_model_len or "default"),
        f"{gpu.stretch.rate_per_s:.3g}",
        *("-" if ms is None else format_ms(ms) for ms in latencies_ms),
    )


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
