"""Standby servers, so that a placement survives the loss of any one server.

A standby registers the adapters of the servers that it covers, and gets a trickle of their traffic.
When a server is lost, the router scales the remaining weights back up to 1.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.fleet import Fleet
from loratwin.plan.shares import AdapterShare, Group, Placement, routed
from loratwin.plan.trial import Route

_TRICKLE = 0.001
Cover = tuple[int, ...]


def with_standbys(
    evaluator: GpuEvaluator,
    fleet: Fleet,
    report: Callable[[str], None],
    earlier_covers: list[Cover] | None = None,
) -> Fleet | None:
    """One standby for all, if it can stand in for each. A standby that cannot becomes two."""
    primaries = [route.group for route in fleet.routes]
    slots = [route.servers.config.slots for route in fleet.routes]
    by_rank = sorted(range(len(slots)), key=lambda n: (evaluator.max_rank(primaries[n]), slots[n]))
    covers = earlier_covers or [tuple(by_rank)]
    while True:
        placement = routed([*primaries, *(_standby_group(primaries, each) for each in covers)])
        duties = duties_of(placement)
        chosen = []
        for cover, groups in zip(covers, duties[len(primaries) :], strict=True):
            report("Adding standby servers")
            chosen.append(_slots_for_all(evaluator, groups, [slots[number] for number in cover]))
        failing = [cover for cover, count in zip(covers, chosen, strict=True) if count is None]
        if not failing:
            break
        if any(len(cover) == 1 for cover in failing):
            return None
        covers = [
            half for each in covers for half in (_halves(each) if each in failing else [each])
        ]
    routes: list[list[Route]] = [
        [evaluator.route(group, count or 0) for group in groups]
        for groups, count in zip(duties, [*slots, *chosen], strict=True)
    ]
    return Fleet(
        [its[0] for its in routes],
        fleet.load,
        tuple(route for its in routes for route in its[1:]),
        {number: tuple(sorted(cover)) for number, cover in enumerate(covers, len(primaries))},
    )


def _standby_group(primaries: Placement, cover: Cover) -> list[AdapterShare]:
    """The other servers of a split adapter must not inherit a lost share, so that is mirrored."""
    weights: dict[int, float] = defaultdict(float)
    for share in (share for number in cover for share in primaries[number]):
        is_mirrored = share.weight < 1 or len(cover) == 1
        weight = share.weight if is_mirrored else _TRICKLE / (1 - _TRICKLE)
        weights[share.adapter] = max(weights[share.adapter], weight)
    return [AdapterShare(adapter, weight) for adapter, weight in weights.items()]


def duties_of(placement: Placement) -> list[list[Group]]:
    """For each server: its group, and then those that it gets when another server is lost."""
    duties = [{group: None} for group in placement]
    for lost in range(len(placement)):
        left = routed(placement[:lost] + placement[lost + 1 :])
        for its, group in zip(duties[:lost] + duties[lost + 1 :], left, strict=True):
            its[group] = None
    return [list(its) for its in duties]


def _slots_for_all(evaluator: GpuEvaluator, groups: list[Group], likely: list[int]) -> int | None:
    load = 1 + evaluator.slo.headroom
    most = evaluator.most_slots(groups[0])

    def candidates() -> Iterator[int | None]:
        yield min(most, max(likely))
        fitting = [evaluator.slots_that_fit(group, load) for group in groups]
        if None not in fitting:
            yield from sorted(set(filter(None, fitting)), reverse=True)

    for slots in candidates():
        if slots is not None and all(evaluator.passes(group, slots, load) for group in groups):
            return slots
    return None


def _halves(cover: Cover) -> list[Cover]:
    return [cover[: len(cover) // 2], cover[len(cover) // 2 :]]
