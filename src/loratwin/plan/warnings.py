"""What an operator should know before trusting a plan."""

from collections.abc import Iterable

from loratwin.core.estimate.lora_modules import ignored_modules
from loratwin.core.estimate.served import names_are_alike
from loratwin.core.profile import Profile
from loratwin.core.search.cautions import (
    outside_calibration,
    uncached_prefixes,
    unmeasured_attention,
)
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.units import format_duration, format_ms
from loratwin.plan.stored import Check, Plan
from loratwin.plan.stretches import LEAST_STRETCH_REQUESTS

_NOTICEABLE_STALL_MS = 50
_SHORT_LOG_S = 60
# A simulated latency is doubted if the measured one differs from it by these factors.
_UNLIKE_TIMES = {"p99_ttft_ms": ("p99 TTFT", 3), "mean_tpot_ms": ("mean TPOT", 1.5)}


def unknown_to_litellm(names: Iterable[str]) -> list[str]:
    """It has no way to quote a `*`, or a name that it would look up in the environment."""
    return [name for name in names if "*" in name or name.startswith("os.environ/")]


def unlike_measured(check: Check) -> list[str]:
    if check.measured is None or check.scale != 1:
        return []
    unlike = [
        f"{label} is {format_ms(measured)} in the log and {format_ms(simulated)} in the twin"
        for key, (label, times) in _UNLIKE_TIMES.items()
        for measured, simulated in [(getattr(check.measured, key), getattr(check, key))]
        if measured and simulated and not 1 / times < measured / simulated < times
    ]
    advice = "Do not trust this verdict: check the flags, or correct the profile with calibrate."
    return [f"The log disagrees: {'; '.join(unlike)}. {advice}"] if unlike else []


def plan_warnings(plan: Plan, profile: Profile, log: TrafficLog) -> tuple[str, ...]:
    if not plan.gpus:
        return ()
    warnings = outside_calibration(
        profile,
        max(gpu.max_cpu_loras for gpu in plan.gpus),
        max(gpu.max_loras for gpu in plan.gpus),
        max(gpu.max_lora_rank for gpu in plan.gpus),
        max(gpu.stretch.rate_per_s for gpu in plan.gpus),
    )
    if others := sorted(name for name in log.base_models if not names_are_alike(name, plan.model)):
        warnings.append(
            f"Some adapters were trained on {others[0][:200]!r}, but the plan is for "
            f"{plan.model!r}. If their shapes differ, estimate yours; if not, give --model."
        )
    warnings += unmeasured_attention(profile, log.requests.prompt_tokens)
    warnings += uncached_prefixes(profile, log.requests.prefixes is not None)
    count = len(log.requests.adapter)
    if not log.is_drawn and (log.span_s < _SHORT_LOG_S or count < LEAST_STRETCH_REQUESTS):
        warnings.append(
            f"The log is too short to show your traffic: {count:,} requests over "
            f"{format_duration(log.span_s)}. Give one that covers your busiest hour."
        )
    late = [a for a in plan.adapters if (a.p99_ttft_ms or 0) > plan.target_of(a.tier).ttft_ms]
    if late and plan.meets_target and plan.whole_log_rule:
        warnings.append(
            f"The target holds for the requests as a whole, but p99 TTFT is above it for "
            f"{len(late):,} of the adapters."
        )
    if plan.layout == "placement" and (odd := unknown_to_litellm(log.names)):
        warnings.append(f"LiteLLM cannot route {some_of(odd)}, so the plan has no router.")
    if plan.schedule and log.started_at is None:
        warnings.append("The log has no dates, so the schedule takes it to start at 00:00 UTC.")
    if ignored := ignored_modules(profile, log.modules):
        warnings.append(
            f"--lora-target-modules leaves out {', '.join(sorted(ignored))}, so some adapters will "
            "not answer as they were trained to."
        )
    if plan.layout == "pool" and "residency" in (plan.router or ""):
        warnings.append(
            "The residency scorer is only proposed for llm-d, so it has no gateway.yaml."
        )
    if profile.load.first_use_ms >= _NOTICEABLE_STALL_MS:
        warnings.append(
            f"This vLLM stalls for {format_ms(profile.load.first_use_ms)} at each adapter's first "
            "request. The figures are for warm servers, such as serve.sh starts."
        )
    return tuple(warnings)
