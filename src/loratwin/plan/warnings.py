"""What an operator should know before trusting a plan."""

from loratwin.estimate.served import names_are_alike
from loratwin.plan.demand import MAX_LAP_REQUESTS
from loratwin.plan.stored import Plan
from loratwin.profile import Profile
from loratwin.search.cautions import (
    estimate_warnings,
    outside_calibration,
    uncached_prefixes,
    unmeasured_attention,
)
from loratwin.traces.log import TrafficLog
from loratwin.units import format_ms

NOT_MODELLED = "The twin does not model speculative decoding."
_NOTICEABLE_STALL_MS = 50


def plan_warnings(plan: Plan, profile: Profile, log: TrafficLog) -> tuple[str, ...]:
    if not plan.gpus:
        return tuple(estimate_warnings(profile, has_lora=bool(plan.adapters)))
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
    if any(gpu.stretch.rate_per_s * gpu.stretch.length_s > MAX_LAP_REQUESTS for gpu in plan.gpus):
        warnings.append(
            f"A GPU gets over {MAX_LAP_REQUESTS:,} requests in its busiest stretch, so it was "
            "judged on that many, where they come closest together."
        )
    late = [a for a in plan.adapters if (a.p99_ttft_ms or 0) > plan.target.ttft_p99_ms]
    if late and plan.meets_target:
        warnings.append(
            f"The target holds for each GPU's requests as a whole, but p99 TTFT is above it for "
            f"{len(late):,} of the adapters."
        )
    if plan.meets_target and (plan.growth or 0) < -0.01:
        warnings.append(
            "The target holds on the log as it is, but not with the full headroom if its busiest "
            "stretch goes on for longer."
        )
    if profile.load.first_use_ms >= _NOTICEABLE_STALL_MS:
        warnings.append(
            f"This vLLM stalls for {format_ms(profile.load.first_use_ms)} at each adapter's first "
            "request. The plan is for a warm server: send every adapter one request after a start."
        )
    return tuple(warnings)
