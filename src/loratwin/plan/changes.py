"""The one change to some servers that helps most."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache

from loratwin.core.parallel import in_parallel
from loratwin.core.search.bisection import lowest_count
from loratwin.core.twin.routers import LeastLoaded, Scorers
from loratwin.plan.evaluator import GpuEvaluator, tune_slots
from loratwin.plan.fleet import route_passes
from loratwin.plan.pool import most_replicas
from loratwin.plan.stored import Change
from loratwin.plan.trial import Probe, Route, Servers, Trial
from loratwin.plan.verdict import Verdict

# A change that does not meet the target is named only if it cuts the worst ratio to this share.
_WORTHWHILE = 0.9
_REPLICAS_TIMES, _REPLICAS_MORE = 16, 16
_SLOT_SHARES = (0.25, 0.5, 1)
_USUAL_SEQUENCES = 256
_TOKEN_BUDGETS = (2048, 8192)


def best_change(evaluator: GpuEvaluator, verdict: Verdict) -> Change | None:
    """A flag of the worst route. More replicas cost money, so they come only if no flag will do."""
    number, run = verdict.worst_route()[0], verdict.runs[-1]  # the headroom must hold too
    group, servers = verdict.routes[number]
    trial, probe = (
        Trial(evaluator.demand, evaluator.slo, group, run.load),
        run.routes[number].worst.probe,
    )
    if not _starts(servers):
        probe = trial.first_probe
    flags = dict(_other_flags(evaluator, trial, servers, probe))
    flags = {flag: changed for flag, changed in flags.items() if _starts(changed)}
    before, *ratios = in_parallel(
        lambda each: trial.slo_ratio(each, probe), [servers, *flags.values()]
    )

    def tried(flag: str, changed: Servers) -> Change | None:
        after = verdict.with_route(number, Route(group, changed))
        is_mended = verdict.slo_ratio > 1 >= after.slo_ratio
        ratios = [each.route_ratio(number) for each in (verdict, after)]
        if not (is_mended or ratios[1] < _WORTHWHILE * ratios[0]):
            return None
        server = number if len(verdict.routes) > 1 else None
        figures = after.runs[0].latencies.model_dump()
        return Change(flag=flag, server=server, meets_target=after.slo_ratio <= 1, **figures)

    ratio, flag = min(zip(ratios, flags, strict=True), default=(before, ""))
    is_promising = ratio < _WORTHWHILE * before or ratio <= 1 < before
    change = tried(flag, flags[flag]) if is_promising else None
    is_met = verdict.slo_ratio <= 1 or (change and change.meets_target)
    if is_met or servers.router is None or not _starts(servers):
        return change
    replicas = _fewest_replicas(evaluator, Route(group, servers), verdict.runs[-1].load)
    more = replicas and tried(f"--replicas {replicas}", servers._replace(replicas=replicas))
    return more or change


def _other_flags(
    evaluator: GpuEvaluator, trial: Trial, servers: Servers, probe: Probe
) -> Iterator[tuple[str, Servers]]:
    profile, config, engine = servers.profile, servers.config, servers.profile.engine
    adapters, length = len(trial.ranks), evaluator.max_model_len

    def with_slots(slots: int) -> Servers:
        cpu_slots = config.cpu_slots and max(slots, config.cpu_slots)
        return servers.with_config(slots=slots, cpu_slots=cpu_slots)

    def with_engine(**changes: object) -> Servers:
        return servers._replace(profile=profile.with_changes(engine=changes))

    if most := _most(lambda slots: _starts(with_slots(slots)), adapters):
        ratio = cache(lambda slots: trial.slo_ratio(with_slots(slots), probe))
        # Far too few slots are all about as bad, so a walk from there may find no slope.
        starts = (min(most, config.slots), *(max(1, round(most * share)) for share in _SLOT_SHARES))
        slots = tune_slots(ratio, min(starts, key=ratio), most, enough_ratio=0)
        yield f"--max-loras {slots}", with_slots(slots)
    if not _starts(servers):
        yield f"--max-model-len {length}", servers.with_config(max_model_len=length)
    if (rank := evaluator.max_rank(trial.group)) < (config.max_rank or 0):
        yield f"--max-lora-rank {rank}", servers.with_config(max_rank=rank)
    if config.cpu_slots and config.cpu_slots < adapters:
        yield f"--max-cpu-loras {adapters}", servers.with_config(cpu_slots=adapters)
    if engine.max_sequences < min(_USUAL_SEQUENCES, engine.max_batched_tokens):
        yield f"--max-num-seqs {_USUAL_SEQUENCES}", with_engine(max_sequences=_USUAL_SEQUENCES)
    for tokens in _TOKEN_BUDGETS:
        if engine.max_batched_tokens != tokens >= engine.max_sequences:
            yield f"--max-num-batched-tokens {tokens}", with_engine(max_batched_tokens=tokens)
    if trial.demand.has_prefixes and not engine.prefix_caching:
        yield "--enable-prefix-caching", with_engine(prefix_caching=True)
    for router in (Scorers(), LeastLoaded()):
        if servers.replicas > 1 and router != servers.router:
            yield f"--router {router.text}", servers._replace(router=router)


def _fewest_replicas(evaluator: GpuEvaluator, route: Route, load: float) -> int | None:
    demand, now = evaluator.demand, route.servers.replicas
    if not evaluator.fits_when_idle(route.group):
        return None

    def fits(replicas: int) -> bool:
        more = Route(route.group, route.servers._replace(replicas=replicas))
        return route_passes(demand, evaluator.slo, more, load)

    most = min(most_replicas(len(demand.log.names)), _REPLICAS_TIMES * now + _REPLICAS_MORE)
    return lowest_count(fits, now + 1, now + 1, most)


def _starts(servers: Servers) -> bool:
    config = servers.config
    return servers.profile.starts(config.slots, config.max_rank or 1, config.max_model_len)


def _most(is_allowed: Callable[[int], bool], limit: int) -> int:
    return bisect_left(range(1, limit + 1), True, key=lambda count: not is_allowed(count))
