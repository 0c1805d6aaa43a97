"""What stands in the way when a target is missed, and what would help."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.parallel import in_parallel
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import Outcome
from loratwin.core.units import format_ms
from loratwin.core.workload import BASE_MODEL, Replay
from loratwin.plan.baselines import lower_bound
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.long_requests import longest_rows, name_requests, without_rows
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.stored import Limit
from loratwin.plan.trial import Probe, Route, Servers, Trial
from loratwin.plan.verdict import Verdict
from loratwin.plan.wording import counted

_MOSTLY_IDLE = 0.3
_FEW_GPUS = MAX_GPUS // 8
_MORE_MEMORY = 4
# A limit binds if lifting it meets the target, or cuts the miss to this share.
_RELIEF = 0.5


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
    for group in (demand.everything, *((share,) for share in demand.busiest_first())):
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
    if lower_bound(demand, 1 + slo.headroom) < _FEW_GPUS:
        return Limit(
            binds="compute",
            reason="However the requests are divided, those that arrive together delay each "
            "other too much.",
            advice="Relax the target, or use a faster GPU.",
        )
    return Limit(
        binds="compute",
        reason="The traffic or its bursts need more than "
        f"{MAX_GPUS * evaluator.profile.gpus_per_server:,} GPUs at this target.",
        advice="Check the log's time unit, relax the target, or plan parts of the log apart.",
    )


def limit_of_fleet(evaluator: GpuEvaluator, verdict: Verdict, first_advice: str) -> Limit:
    """What holds back the worst route of a fleet that misses the target."""
    number, run = verdict.worst_route()
    route, probe = verdict.routes[number], run.routes[number].worst.probe
    limit = _limit_of_route(evaluator, route, run.load, probe)
    reason = limit.reason
    if run is not verdict.runs[0]:
        margin = " and the margin" * bool(evaluator.slower)
        reason = f"The traffic fits, but not with the headroom{margin}. {reason}"
    return Limit(binds=limit.binds, reason=reason, advice=f"{first_advice}, {limit.advice}")


def limit_after_losses(spare: int, first_advice: str) -> Limit:
    reason = f"The target holds, but not after the loss of {counted(spare, 'server')}."
    return Limit(binds="compute", reason=reason, advice=f"{first_advice}, or lower --spare.")


def _limit_of_route(evaluator: GpuEvaluator, route: Route, load: float, probe: Probe) -> Limit:
    """What holds back a route that misses in `probe`. Its advice continues a sentence.

    The probe is run again with each limit lifted in turn. If none helps much, compute binds.
    """
    trial = Trial(evaluator.demand, evaluator.slo, route.group, load)
    servers, replay = route.servers, trial.replay(probe)
    rows = longest_rows(replay.requests, evaluator.profile, evaluator.slo)
    lifted = {"kv_memory": (_with_more_memory(servers), replay)}
    if 0 < servers.config.slots < len(trial.ranks):
        lifted["slots"] = (servers, _without_slot_waits(replay, servers.config.slots))
    if len(rows):
        shorter = Replay.of(without_rows(replay.requests, rows), replay.ranks)
        lifted["long_request"] = (servers, shorter)
    outcome, *others = in_parallel(
        lambda pair: pair[0].run(pair[1], probe.draw), [(servers, replay), *lifted.values()]
    )
    ratios = {
        name: trial.ratio_of(other, probe) for name, other in zip(lifted, others, strict=True)
    }
    binds = min(ratios, key=ratios.__getitem__)
    ratio = trial.ratio_of(outcome, probe)
    if ratios[binds] >= ratio or ratios[binds] > max(1, _RELIEF * ratio):
        return _compute_limit(trial, servers, outcome)
    if binds == "kv_memory":
        return Limit(
            binds="kv_memory",
            reason=f"The KV cache of {outcome.kv_tokens // servers.replicas:,} tokens fills, so "
            "requests wait for room or are preempted.",
            advice="lower the ranks, or use GPUs with more memory.",
        )
    if binds == "slots":
        return Limit(
            binds="slots",
            reason=f"Requests wait for a slot, of which a server has {servers.config.slots:,}.",
            advice="lower the ranks, or relax --ttft-p99.",
        )
    arrival_s = replay.requests.arrival_s[rows] * load + probe.window.start_s - probe.lead_s
    log, prompt_tokens = evaluator.demand.log, replay.requests.prompt_tokens[rows]
    named = name_requests(log, _rows_in_log(log, arrival_s, prompt_tokens))
    return Limit(
        binds="long_request",
        reason=f"Requests wait behind {named}.",
        advice="shorten the longest prompts, or relax --ttft-p99.",
    )


def _with_more_memory(servers: Servers) -> Servers:
    tokens = _MORE_MEMORY * servers.profile.memory.kv_tokens_without_slots
    return servers._replace(
        profile=servers.profile.with_changes(memory={"kv_tokens_without_slots": tokens})
    )


def _without_slot_waits(replay: Replay, slots: int) -> Replay:
    """The same requests to only as many adapters as there are slots, so steps cost no more."""
    adapter = replay.requests.adapter
    folded = np.where(adapter == BASE_MODEL, adapter, adapter % slots)
    return Replay.of(replay.requests._replace(adapter=folded), replay.ranks[:slots])


def _rows_in_log(log: TrafficLog, arrival_s: NDArray, prompt_tokens: NDArray) -> NDArray:
    """The log's rows with these lengths that are nearest in time. Laps repeat a row."""
    rows = []
    for time_s, tokens in zip(arrival_s % log.span_s, prompt_tokens, strict=True):
        alike = np.flatnonzero(log.requests.prompt_tokens == tokens)
        rows.append(alike[np.abs(log.requests.arrival_s[alike] - time_s).argmin()])
    return np.array(list(dict.fromkeys(rows)))


def _compute_limit(trial: Trial, servers: Servers, outcome: Outcome) -> Limit:
    work = trial.peak.work * trial.load / servers.replicas
    reason = f"The tokens alone take {work:.0%} of a GPU's time, before any cost of adapters."
    if work < _MOSTLY_IDLE and outcome.tpot.mean_ms <= trial.slo.tpot_ms:
        reason = f"Requests queue in bursts, though their tokens take {work:.0%} of a GPU's time."
    return Limit(binds="compute", reason=reason, advice="relax the target, or use faster GPUs.")
