"""An earlier plan's servers on today's traffic, and the fewest moves that mend them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from loratwin.core.errors import InputError
from loratwin.core.search.bisection import lowest_count
from loratwin.core.workload import BASE_MODEL
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import MAX_SERVERS, Fleet, Route, Servers, Stress
from loratwin.plan.placement import fill, most_that_fit, without
from loratwin.plan.shares import AdapterShare, Group, Placement, group_of, routed
from loratwin.plan.sizing import Problem, Sizer, surely_starts
from loratwin.plan.stored import GpuPlan, Plan

_SERVERS_TRIED = 6


def groups_of(gpus: list[GpuPlan] | tuple[GpuPlan, ...], demand: Demand) -> Placement:
    """By today's numbers, without the adapters that are gone. A group may be empty."""
    numbers = {name: number for number, name in enumerate(demand.log.names)}
    has_base = demand.everything[0].adapter == BASE_MODEL
    groups = []
    for gpu in gpus:
        pairs = zip(gpu.adapters, gpu.weights, strict=True)
        shares = [AdapterShare(numbers[name], weight) for name, weight in pairs if name in numbers]
        shares += [AdapterShare(BASE_MODEL, gpu.base_model_weight)] * has_base
        groups.append([share for share in shares if share.weight > 0])
    return routed(groups)


def unplaced(groups: Placement, demand: Demand) -> list[AdapterShare]:
    placed = {share.adapter for group in groups for share in group}
    return [share for share in demand.everything if share.adapter not in placed]


def with_newcomers(
    problem: Problem, gpus: tuple[GpuPlan, ...], servers: list[Servers]
) -> Placement:
    """Each new adapter joins the server that then fares best, of a few that have room to load it.

    Traffic to the base model is dealt evenly, if it has no place.
    """
    demand = problem.demand
    groups = groups_of(gpus, demand)

    def outlook(share: AdapterShare, number: int) -> tuple[bool, bool, float]:
        trial = problem.trial(group_of([*groups[number], share]), problem.stress)
        try:
            ratio = trial.ratio(servers[number], trial.busiest)
        except InputError:  # a request is too long for it, which the check then reports
            ratio = math.inf
        is_new_tier = len(trial.tiers) > len(problem.targets.in_group(groups[number]))
        return ratio > 1, is_new_tier and ratio <= 1, ratio

    for share in sorted(unplaced(groups, demand), key=demand.size, reverse=True):
        if share.adapter == BASE_MODEL:
            groups = routed([*group, share] for group in groups)
            continue
        able = [
            number
            for number, (gpu, (_, config, *_)) in enumerate(zip(gpus, servers, strict=True))
            if config.slots and demand.rank(share) <= (config.max_rank or 0) and not gpu.covers
        ]
        if not able:
            raise InputError(
                f"No server of the plan can load the new {demand.name(share)!r}, of rank "
                f"{demand.rank(share)}. Place it with loratwin plan --from, or give --except."
            )
        able.sort(key=lambda number: demand.size(*groups[number]))
        number = min(able[:_SERVERS_TRIED], key=partial(outlook, share))
        groups[number] = group_of([*groups[number], share])
    return routed(groups)


def moved_adapters(earlier: Plan, plan: Plan) -> tuple[str, ...]:
    """Those of both plans that some server must now load, and did not have, standbys aside."""
    had, has = (
        {(n, name) for n, gpu in enumerate(each.gpus) if not gpu.covers for name in gpu.adapters}
        for each in (earlier, plan)
    )
    return tuple(sorted({name for _, name in has - had} & {name for _, name in had}))


def covers_of(earlier: Plan, servers: int) -> list[tuple[int, ...]]:
    """Of its standbys, by the places of `mended`'s servers. The last also takes the new ones."""
    numbers = [number for number, gpu in enumerate(earlier.gpus) if not gpu.covers][:servers]
    covers = [tuple(numbers.index(n) for n in gpu.covers if n in numbers) for gpu in earlier.gpus]
    *first, last = list(filter(None, covers)) or [()]
    return [*first, (*last, *range(len(numbers), servers))] if last else []


def numbered_as(earlier: Plan, fleet: Fleet) -> Fleet:
    """Servers and standbys keep their numbers, and new ones get those that are free."""
    kept: dict[int, int] = {}
    for is_standby in (False, True):
        places = [n for n, route in enumerate(fleet) if bool(route.covers) == is_standby]
        numbers = [n for n, gpu in enumerate(earlier.gpus) if bool(gpu.covers) == is_standby]
        kept |= {place: n for place, n in zip(places, numbers, strict=False) if n < len(fleet)}
    free = iter(sorted({*range(len(fleet))} - {*kept.values()}))
    new = [kept[place] if place in kept else next(free) for place in range(len(fleet))]
    routes = (fleet[place] for place in sorted(range(len(fleet)), key=new.__getitem__))
    return [each._replace(covers=tuple(sorted(new[n] for n in each.covers))) for each in routes]


def mended(
    sizer: Sizer, earlier: Plan, stress: Stress, report: Callable[[str], None]
) -> Fleet | None:
    """Servers keep what they can. The rest goes where there is room, and then to new servers."""
    demand, gpus = sizer.demand, [gpu for gpu in earlier.gpus if not gpu.covers]
    groups = groups_of(gpus, demand)
    homeless, kept, has_room, restarting = unplaced(groups, demand), [], [], set()
    for number, group in enumerate(groups):
        report("Trying the earlier plan")
        is_fine = not group or as_before(sizer, gpus[number], group, stress)
        leaving = set() if is_fine else set(_fewest_to_evict(sizer, group, stress))
        kept.append(tuple(share for share in group if share not in leaving))
        homeless += sorted(leaving)
        has_room += [number] * bool(kept[-1])
        restarting |= set() if is_fine else {number}
    # A server that takes an adapter must restart, so those that restart anyway go first.
    for number in sorted(has_room, key=lambda n: (n not in restarting, demand.size(*kept[n]))):
        report("Moving adapters")
        max_rank = demand.max_rank(kept[number])
        # A higher rank enlarges every slot, so such adapters are tried last.
        homeless.sort(key=lambda share: (demand.rank(share) > max_rank, demand.size(share)))
        taken = most_that_fit(sizer, homeless, stress, demand.size(*homeless), kept[number])
        kept[number], homeless = group_of([*kept[number], *taken]), without(homeless, taken)
    homeless.sort(key=lambda share: (demand.rank(share), demand.size(share)), reverse=True)
    added = fill(sizer, homeless, stress, MAX_SERVERS - len(has_room), lambda: report("Placing"))
    if added is None:
        return None
    fleet = []
    for number, group in enumerate(routed(_without_gaps([*kept, *added]))):
        route = as_before(sizer, gpus[number], group, stress) if number < len(gpus) else None
        slots = None if route else sizer.slots_that_fit(group, stress)
        fleet.append(route or sizer.route(group, slots or sizer.best_slots(group, stress)))
    return fleet


def as_before(sizer: Sizer, gpu: GpuPlan, group: Group, stress: Stress) -> Route | None:
    """The server with the flags that it has, if they still do, so that it need not restart."""
    problem, fresh = sizer.problem, sizer.route(group, gpu.max_loras)
    length = gpu.max_model_len or problem.profile.engine.max_model_len
    needed = problem.cpu_slots(group)
    has_all = needed == len(problem.demand.adapters(group))
    cpu_slots = max(gpu.max_cpu_loras if has_all else gpu.max_loras, needed)
    stated = gpu.max_model_len or (length if problem.profile.server_args else None)
    config = replace(gpu.config, cpu_slots=cpu_slots or None, max_model_len=stated)
    servers = fresh.servers._replace(config=config)
    suits = (
        gpu.max_lora_rank >= problem.demand.max_rank(group)
        and bool(gpu.max_loras) >= bool(needed)
        and problem.demand.longest_tokens(group) <= length <= problem.profile.engine.max_model_len
        and surely_starts(problem.profile, gpu.max_loras, gpu.max_lora_rank, length)
    )
    does_pass = suits and sizer.trial(group, stress).first_miss(servers) is None
    return Route(group, servers) if does_pass else None


def _fewest_to_evict(sizer: Sizer, group: Group, stress: Stress) -> list[AdapterShare]:
    """The busiest go first, since each relieves the most. The last is the smallest that will do."""

    def fits_without(leaving: list[AdapterShare]) -> bool:
        gone = set(leaving)
        left = tuple(share for share in group if share not in gone)
        return not left or sizer.slots_that_fit(left, stress) is not None

    def fewest_of(order: list[AdapterShare]) -> int:
        return lowest_count(lambda count: fits_without(order[:count]), 1, 1, len(order)) or 1

    if fits_without([]):
        return []
    demand, usual = sizer.demand, sorted(map(sizer.demand.rank, group))[len(group) // 2]
    busiest = sorted(group, key=demand.size, reverse=True)
    # A few adapters whose rank has grown may be what enlarges every slot.
    highest = sorted(busiest, key=lambda share: demand.rank(share) <= usual)
    order = min(busiest, highest, key=fewest_of)
    count = fewest_of(order)
    leaving, rest = order[: count - 1], order[count - 1 :][::-1]
    last = len(rest) - 1
    place = lowest_count(lambda place: fits_without([*leaving, rest[place]]), 0, last, last)
    return [*leaving, rest[last if place is None else place]]


def _without_gaps(groups: Placement) -> Placement:
    """An emptied server's number goes to the last server, so that the others keep theirs."""
    groups = list(groups)
    while () in groups:
        gap, last = groups.index(()), groups.pop()
        if gap < len(groups):
            groups[gap] = last
    return groups
