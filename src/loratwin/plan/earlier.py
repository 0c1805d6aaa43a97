"""An earlier plan's servers on today's traffic, and the fewest moves that mend them."""

from bisect import bisect_left
from collections.abc import Callable

from loratwin.core.workload import BASE_MODEL
from loratwin.plan.demand import Demand
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.packing import MAX_GPUS, fill_gpus, most_that_fit
from loratwin.plan.shares import AdapterShare, Group, Placement, group_of, routed
from loratwin.plan.stored import GpuPlan, Plan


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


def moved_adapters(earlier: Plan, plan: Plan) -> tuple[str, ...]:
    """Those of both plans that some server must now load, and did not have."""
    had = {(number, name) for number, gpu in enumerate(earlier.gpus) for name in gpu.adapters}
    has = {(number, name) for number, gpu in enumerate(plan.gpus) for name in gpu.adapters}
    return tuple(sorted({name for _, name in has - had} & {name for _, name in had}))


def mended(
    evaluator: GpuEvaluator, groups: Placement, load: float, report: Callable[[str], None]
) -> Placement | None:
    """Servers keep what they can. The rest goes where there is room, and then to new servers."""
    demand, homeless = evaluator.demand, unplaced(groups, evaluator.demand)
    kept, has_room = [], []
    for number, group in enumerate(groups):
        report("Trying the earlier plan")
        leaving = set(_fewest_to_evict(evaluator, group, load))
        kept.append(tuple(share for share in group if share not in leaving))
        homeless += sorted(leaving)
        has_room += [number] * bool(kept[-1])
    homeless.sort(key=demand.size)
    for number in sorted(has_room, key=lambda number: sum(map(demand.size, kept[number]))):
        report("Moving adapters")
        max_rank = evaluator.max_rank(kept[number])
        # A higher rank enlarges every slot, so such adapters are tried last.
        homeless.sort(key=lambda share: (demand.rank(share) > max_rank, demand.size(share)))
        size = sum(map(demand.size, homeless))
        count = most_that_fit(evaluator, homeless, load, size, beside=kept[number])
        kept[number], homeless = group_of([*kept[number], *homeless[:count]]), homeless[count:]
    homeless.sort(key=lambda share: (demand.rank(share), demand.size(share)), reverse=True)
    added = fill_gpus(
        evaluator, homeless, load, MAX_GPUS - len(has_room), lambda: report("Placing")
    )
    return None if added is None else routed(_without_gaps([*kept, *added]))


def _fewest_to_evict(evaluator: GpuEvaluator, group: Group, load: float) -> list[AdapterShare]:
    """The busiest go first, since each relieves the most. The last is the smallest that will do."""

    def fits_without(leaving: list[AdapterShare]) -> bool:
        gone = set(leaving)
        left = tuple(share for share in group if share not in gone)
        return not left or evaluator.slots_that_fit(left, load) is not None

    def fewest_of(order: list[AdapterShare]) -> int:
        return _first_true(lambda count: fits_without(order[:count]), 1, len(order))

    if fits_without([]):
        return []
    demand, usual = evaluator.demand, sorted(map(evaluator.demand.rank, group))[len(group) // 2]
    busiest = sorted(group, key=demand.size, reverse=True)
    # A few adapters whose rank has grown may be what enlarges every slot.
    highest = sorted(busiest, key=lambda share: demand.rank(share) <= usual)
    choices = []
    for order in [busiest] if busiest == highest else [busiest, highest]:
        count = fewest_of(order)
        choices.append((order[: count - 1], order[count - 1 :][::-1]))
    leaving, smallest_first = min(choices, key=lambda choice: len(choice[0]))
    place = _first_true(
        lambda place: fits_without([*leaving, smallest_first[place]]), 0, len(smallest_first) - 1
    )
    return [*leaving, smallest_first[place]]


def _first_true(is_true: Callable[[int], bool], low: int, high: int) -> int:
    """`high` is known to be true."""
    return low + bisect_left(range(low, high), True, key=is_true)


def _without_gaps(groups: Placement) -> Placement:
    """An emptied server's number goes to the last server, so that the others keep theirs."""
    groups = list(groups)
    while () in groups:
        gap, last = groups.index(()), groups.pop()
        if gap < len(groups):
            groups[gap] = last
    return groups
