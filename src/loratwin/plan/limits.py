"""What stands in the way when a target is missed, and what would help."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.estimate.budget import pinned_gib
from loratwin.core.parallel import in_parallel
from loratwin.core.profile import Profile
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.summary import clock_time
from loratwin.core.units import format_ms
from loratwin.core.workload import BASE_MODEL, Replay, Requests
from loratwin.plan.demand import least_work_s
from loratwin.plan.fleet import MAX_SERVERS, Servers
from loratwin.plan.sizing import Problem, surely_starts
from loratwin.plan.stored import Limit
from loratwin.plan.trial import Trial
from loratwin.plan.verdict import Case, Verdict
from loratwin.plan.wording import counted

FEW = (1, 3, 10)  # requests that are so long that they may set a fleet's size
_NAMED = 3
# Such a prompt is this many times the median, and its prefill takes this share of the target.
_TIMES_THE_MEDIAN, _TARGET_SHARE = 10, 0.25
_MOSTLY_IDLE = 0.3
_FEW_SERVERS = MAX_SERVERS // 8
_MORE_MEMORY = 4
# A limit binds if lifting it meets the target, or cuts the miss to this share.
_RELIEF = 0.5


def limit_on_any_gpus(problem: Problem) -> Limit | None:
    """A reason why no server could even start, or take the longest request."""
    profile, log = problem.profile, problem.demand.log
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
    group, length = problem.demand.everything, problem.model_lengths()[-1]
    max_rank, slots = problem.demand.max_rank(group), min(1, len(log.names))
    if problem.cpu_slots(group) < slots:
        return Limit(
            binds="host_memory",
            reason=f"One adapter of rank {max_rank} pins {pinned_gib(profile, [max_rank]):.3g} GiB "
            f"of host memory, and {problem.adapters_gib:.3g} GiB is left for adapters.",
            advice="Give a larger --host-memory, or use a lower rank.",
        )
    if surely_starts(profile, slots, max_rank, length):
        return None
    return Limit(
        binds="kv_memory",
        reason=f"One slot of rank {max_rank} leaves {profile.kv_tokens(1, max_rank):,} KV tokens, "
        f"too few to start surely with a max_model_len of {length:,}.",
        advice="Use a GPU with more memory, a lower rank or shorter requests.",
    )


def limit_without_plan(problem: Problem, is_pool: bool) -> Limit:
    """Why the search found nothing, however many GPUs it used."""
    demand, targets = problem.demand, problem.targets
    wholes = targets.in_group(demand.everything).values()
    for group in (*wholes, *((share,) for share in demand.busiest_first())):
        slo = targets.slos[tier := targets.tier_of[group[0].adapter + 1]]
        idle = slo.assess(problem.run_idle(group))
        whose = f"requests of the tier {targets.names[tier]!r}" if tier else "requests"
        whose = whose if len(group) > 1 else f"requests to {demand.name(group[0])!r}"
        flag = "its tier's " if tier else "--"
        if idle.tpot_ms > slo.tpot_ms:
            return Limit(
                binds="compute",
                reason=f"Even alone on a GPU, {whose} have a TPOT of {format_ms(idle.tpot_ms)}.",
                advice=f"Raise {flag}tpot above that, or use a faster GPU or a smaller model.",
            )
        if idle.tail_ttft_ms > slo.ttft_ms:
            return Limit(
                binds="long_request",
                reason=f"Even alone on a GPU, the longest {whose} take "
                f"{format_ms(idle.tail_ttft_ms)} to prefill.",
                advice=f"Raise {flag}ttft-p99 well above that, shorten prompts, or use a faster "
                "GPU."
                + " With --whole-log-rule, a few late adapters are allowed."
                * (len(group) == 1),
            )
    if demand.lower_bound(problem.stress.load) < _FEW_SERVERS:
        return Limit(
            binds="compute",
            reason="However the requests are divided, those that arrive together delay each "
            "other too much.",
            advice=f"Relax the target, {'try --layout pool, ' * (not is_pool)}or use a faster GPU.",
        )
    return Limit(
        binds="compute",
        reason="The traffic or its bursts need more than "
        f"{MAX_SERVERS * problem.profile.gpus_per_server:,} GPUs at this target.",
        advice="Check the log's time unit, relax the target, or plan parts of the log apart.",
    )


def limit_of_fleet(verdict: Verdict, first_advice: str, spare: int) -> Limit:
    """What holds back the worst route of a fleet that misses: as logged, if it misses there."""
    missing = [case for case in verdict.cases if case.slo_ratio > 1]
    if spare and all(case.is_after_loss for case in missing):
        reason = f"The target holds, but not after the loss of {counted(spare, 'server')}."
        return Limit(binds="compute", reason=reason, advice=f"{first_advice}, or lower --spare.")
    case = max(
        missing or verdict.cases,
        key=lambda case: (not case.is_after_loss, case.stress == verdict.logged, case.slo_ratio),
    )
    limit, before = _limit_of_case(verdict.problem, case), ""
    if missing and case.stress != verdict.logged:
        margin = " and the margin" * bool(case.stress.slower)
        before = f"The traffic fits, but not with the headroom{margin}. "
    if case.probe.laps > 1 and case.stretches and max(case.stretches).slo_ratio < case.slo_ratio:
        before += "If this traffic goes on, the queue keeps growing. "
    return Limit(
        binds=limit.binds, reason=before + limit.reason, advice=f"{first_advice}, {limit.advice}"
    )


def _limit_of_case(problem: Problem, case: Case) -> Limit:
    """Its advice continues a sentence.

    The worst stretch is run again with each limit lifted in turn. If none helps, compute binds.
    """
    trial, probe, servers = (
        problem.trial(case.route.group, case.stress),
        case.probe,
        case.route.servers,
    )
    replay, config = trial.replay(probe), servers.config
    rows = longest_rows(replay.requests, problem.profile, problem.slo)
    lifted = {"kv_memory": (_with_more_memory(servers), replay)}
    is_only_slow = bool(case.stretches) and case.slo_ratio <= max(case.stretches).slo_ratio
    is_only_slow &= all(
        s.tail_ttft_ms <= trial.targets.slos[s.tier].ttft_ms for s in case.stretches
    )
    if 0 < config.slots < len(trial.ranks) and not is_only_slow:
        lifted["slots"] = (
            servers,
            trial.replay_of(_without_slot_waits(trial, replay, config.slots)),
        )
    if len(rows):
        others = replay.requests.take(np.delete(np.arange(replay.expected_requests), rows))
        lifted["long_request"] = (servers, trial.replay_of(others))
    pairs = [(servers, replay), *lifted.values()]
    outcomes = in_parallel(lambda pair: trial.run(pair[0], probe, pair[1]), pairs)
    ratio, *ratios = (trial.judge([(probe, outcome)]).slo_ratio for outcome in outcomes)
    least, binds = min(zip(ratios, lifted, strict=True))
    if least >= ratio or least > max(1, _RELIEF * ratio):
        work = trial.peak.work * case.stress.load / servers.replicas
        reason = f"The tokens alone take {work:.0%} of a GPU's time, before any cost of adapters."
        tpot_ms = min(problem.targets.slos[tier].tpot_ms for tier in trial.tiers)
        if work < _MOSTLY_IDLE and outcomes[0].tpot.mean_ms <= tpot_ms:
            reason = (
                f"Requests queue in bursts, though their tokens take {work:.0%} of a GPU's time."
            )
        return Limit(binds="compute", reason=reason, advice="relax the target, or use faster GPUs.")
    if binds == "kv_memory":
        return Limit(
            binds="kv_memory",
            reason=f"The KV cache of {outcomes[0].kv_tokens // servers.replicas:,} tokens fills, "
            "so requests wait for room or are preempted.",
            advice="lower the ranks, or use GPUs with more memory.",
        )
    if binds == "slots":
        return Limit(
            binds="slots",
            reason=f"Requests wait for a slot, of which a server has {config.slots:,}.",
            advice="lower the ranks, or relax --ttft-p99.",
        )
    log, longest = problem.demand.log, replay.requests.take(rows)
    longest = longest._replace(
        arrival_s=(longest.arrival_s + trial.origin_s(probe)) % log.span_s,
        adapter=np.append(trial.adapters, BASE_MODEL)[longest.adapter],
    )
    return Limit(
        binds="long_request",
        reason=f"Requests wait behind {name_requests(log, longest)}.",
        advice="shorten the longest prompts, or relax --ttft-p99.",
    )


def _with_more_memory(servers: Servers) -> Servers:
    tokens = _MORE_MEMORY * servers.profile.memory.kv_tokens_without_slots
    return servers._replace(
        profile=servers.profile.with_changes(memory={"kv_tokens_without_slots": tokens})
    )


def _without_slot_waits(trial: Trial, replay: Replay, slots: int) -> Requests:
    """The same requests to only as many adapters as there are slots, so steps cost no more."""
    tiers = trial.targets.tier_of[trial.adapters + 1]
    folded = np.append(np.arange(len(tiers)), BASE_MODEL)
    for own in (np.flatnonzero(tiers == tier) for tier in np.unique(tiers)):
        folded[own] = own[np.arange(len(own)) % max(1, slots * len(own) // len(tiers))]
    return replay.requests._replace(adapter=folded[replay.requests.adapter])


def longest_rows(requests: Requests, profile: Profile, slo: Slo) -> NDArray[np.intp]:
    """At most ten, the longest prompt first."""
    prompt_tokens = requests.prompt_tokens
    rows = np.flatnonzero(prompt_tokens >= _TIMES_THE_MEDIAN * np.median(prompt_tokens))
    rows = rows[np.argsort(-prompt_tokens[rows], kind="stable")[: FEW[-1]]]
    prefills = requests.take(rows).with_prefixes(None)
    prefill_s = least_work_s(prefills._replace(output_tokens=np.ones_like(rows)), profile)
    return rows[1e3 * prefill_s >= _TARGET_SHARE * slo.ttft_ms]


def name_requests(log: TrafficLog, requests: Requests) -> str:
    """A copy or a later lap of a request is not named again."""
    names: dict[tuple[int, int], str] = {}
    for arrival_s, adapter, tokens, _ in zip(
        *(column.tolist() for column in requests), strict=True
    ):
        whose = "the base model" if adapter == BASE_MODEL else repr(log.names[adapter])
        text = f"the prompt of {tokens:,} tokens to {whose} at {clock_time(log, arrival_s)}"
        names.setdefault((adapter, tokens), text)
    more = f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return "; ".join(list(names.values())[:_NAMED]) + more
