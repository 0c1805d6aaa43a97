"""A plan in words, for the terminal and the report alike."""

import math

from loratwin.plan.stored import Plan
from loratwin.search.slo import Slo
from loratwin.units import format_ms

_HEADINGS = (
    "Adapters", "max_loras", "max_lora_rank", "max_model_len",
    "Requests/s", "p99 TTFT", "Mean TPOT",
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
    verb = "meet" if plan.meets_target else "miss"
    ending = "" if plan.total_gpus > 1 else ("s" if plan.meets_target else "es")
    servers = ""
    if plan.gpus_per_server > 1:
        servers = f", as {counted(len(plan.gpus), 'server')} of {plan.gpus_per_server},"
    return f"{counted(plan.total_gpus, 'GPU')}{servers} {verb}{ending} the target."


def target_text(target: Slo) -> str:
    return (
        f"p99 TTFT ≤ {format_ms(target.ttft_p99_ms)}, mean TPOT ≤ "
        f"{format_ms(target.tpot_ms)} and a stable queue, with {target.headroom:.0%} headroom"
    )


def findings(plan: Plan) -> dict[str, str]:
    pairs = {"Target": target_text(plan.target)}
    if plan.limit:
        pairs["What binds"] = f"{plan.limit.binds.replace('_', ' ')}. {plan.limit.reason}"
        pairs["What would help"] = plan.limit.advice
    if plan.growth is not None:
        fits = f"{plan.growth:.0%} more"
        if plan.growth < 0:
            fits = f"none: only {1 + plan.growth:.0%} of this"
        pairs["Room to grow"] = f"{fits} traffic fits these flags with the headroom kept"
    for adapter in plan.adapters:
        if adapter.name == plan.worst_adapter:
            pairs["Worst adapter"] = f"{adapter.name}, p99 TTFT {latency(adapter.p99_ttft_ms)}"
    return pairs


def gpu_rows(plan: Plan) -> list[tuple[str, ...]]:
    return [
        (
            str(number) + ("" if gpu.meets_target else " (misses)"),
            f"{gpu.max_cpu_loras:,}" + (" + base" if gpu.base_model_weight else ""),
            str(gpu.max_loras),
            str(gpu.max_lora_rank) if gpu.adapters else "-",
            str(gpu.max_model_len or "default"),
            f"{gpu.stretch.rate_per_s:.3g}",
            latency(gpu.p99_ttft_ms),
            latency(gpu.mean_tpot_ms),
        )
        for number, gpu in enumerate(plan.gpus)
    ]


def baseline_counts(plan: Plan) -> dict[str, str]:
    over = f"over {plan.baselines_up_to}"
    return {name: str(gpus or over) for name, gpus in plan.baselines.items()}
