"""What stands in the way when a target is missed, and what would help."""

import numpy as np

from loratwin.plan.demand import Group
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.stored import Limit
from loratwin.units import format_ms

_NEARLY_FULL, _MOSTLY_IDLE = 0.97, 0.3


def limit_on_any_gpus(evaluator: GpuEvaluator) -> Limit | None:
    """A reason why no server could even start, or take the longest request."""
    profile, log = evaluator.profile, evaluator.demand.log
    tokens = log.requests.prompt_tokens + log.requests.output_tokens
    too_long = np.flatnonzero(tokens > profile.engine.max_model_len)
    if len(too_long):
        return Limit(
            binds="long_request",
            reason=f"{len(too_long):,} of the requests exceed the server's limit of "
            f"{profile.engine.max_model_len:,} tokens. The longest has {tokens.max():,}, and comes "
            f"{log.requests.arrival_s[tokens.argmax()]:,.0f} s into the log.",
            advice="Raise --max-model-len if the model's context allows, or take those requests "
            "out of the log.",
        )
    max_rank = evaluator.max_rank(evaluator.demand.everything)
    if evaluator.most_slots_that_start(max_rank) > 0:
        return None
    return Limit(
        binds="kv_memory",
        reason=f"One slot of rank {max_rank} leaves {profile.kv_tokens(1, max_rank):,} KV tokens, "
        f"too few for a max_model_len of {evaluator.max_model_len:,}.",
        advice="Use a GPU with more memory, a lower rank or shorter requests.",
    )


def limit_without_plan(evaluator: GpuEvaluator) -> Limit:
    """Why the search found nothing, however many GPUs it used."""
    demand, slo = evaluator.demand, evaluator.slo
    busiest_first = sorted(demand.everything, key=demand.size, reverse=True)
    for group in (demand.everything, *((share,) for share in busiest_first)):
        idle = slo.assess(evaluator.run_idle(group))
        whose = "requests" if len(group) > 1 else f"requests to {demand.name(group[0])!r}"
        if idle.tpot_ms > slo.tpot_ms:
            return Limit(
                binds="compute",
                reason=f"Even alone on a GPU, {whose} have a TPOT of {format_ms(idle.tpot_ms)}.",
                advice="Raise --tpot above that, or use a faster GPU or a smaller model.",
            )
        if idle.tail_ttft_ms > slo.ttft_ms:
            return Limit(
                binds="long_request",
                reason=f"Even alone on a GPU, the longest {whose} take "
                f"{format_ms(idle.tail_ttft_ms)} to prefill.",
                advice="Raise --ttft-p99 well above that, shorten prompts, or use a faster GPU.",
            )
    return Limit(
        binds="compute",
        reason="The traffic or its bursts need more than "
        f"{MAX_GPUS * evaluator.profile.gpus_per_server:,} GPUs at this target.",
        advice="Check the log's time unit, relax the target, or plan parts of the log apart.",
    )


def limit_on_gpu(
    evaluator: GpuEvaluator, group: Group, slots: int, load: float, more_gpus: str
) -> Limit:
    """What holds back a GPU that misses the target with its best number of slots."""
    outcome = evaluator.run(group, slots, load, seed=0)
    work = evaluator.demand.peak_window(group).work * load
    has_more_adapters = slots < len(evaluator.demand.ranks(group))
    if work < 1 and outcome.peak_kv_share > _NEARLY_FULL and outcome.preemptions:
        return Limit(
            binds="kv_memory",
            reason=f"The KV cache of {outcome.kv_tokens:,} tokens fills, and requests are "
            "preempted.",
            advice=f"{more_gpus}, lower the ranks, or use GPUs with more memory.",
        )
    if work < 1 and has_more_adapters and outcome.mean_batch_adapters > 0.6 * slots:
        why = (
            "would not start"
            if slots == evaluator.most_slots(group)
            else "slow every step too much"
        )
        return Limit(
            binds="slots",
            reason=f"Requests wait for one of {slots} slots, and more slots {why}.",
            advice=f"{more_gpus}, lower the ranks, or relax --ttft-p99.",
        )
    reason = f"The tokens alone take {work:.0%} of a GPU's time, before any cost of adapters."
    if work < _MOSTLY_IDLE and outcome.tpot.mean_ms <= evaluator.slo.tpot_ms:
        reason = f"Requests queue in bursts, though their tokens take {work:.0%} of a GPU's time."
    return Limit(
        binds="compute",
        reason=reason,
        advice=f"{more_gpus}, relax the target, or use faster GPUs.",
    )
