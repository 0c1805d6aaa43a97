"""Standby servers, so that a placement survives the loss of any one server.

A standby registers the adapters of the servers that it covers, and gets a trickle of their traffic.
When a server is lost, the router scales the remaining weights back up to 1.
"""

from collections import defaultdict
from collections.abc import Callable

from loratwin.plan.fleet import Fleet, Route
from loratwin.plan.shares import AdapterShare, Group, Placement, routed
from loratwin.plan.sizing import Sizer

_TRICKLE = 0.001
Cover = tuple[int, ...]


def with_standbys(
    sizer: Sizer, fleet: Fleet, covers: list[Cover], report: Callable[[str], None]
) -> Fleet | None:
    """One standby for all, if it can stand in for each. A standby that cannot becomes two.

    `covers` are an earlier plan's, which are kept if they cover every server.
    """
    primaries, slots = [r.group for r in fleet], [r.servers.config.slots for r in fleet]
    by_rank = sorted(range(len(fleet)), key=lambda n: (fleet[n].servers.config.max_rank, slots[n]))
    if sorted(sum(covers, ())) != sorted(by_rank):
        covers = [tuple(by_rank)]
    while True:
        placement = routed([*primaries, *(_standby_group(primaries, each) for each in covers)])
        chosen = {}
        for cover, groups in zip(covers, _duties_of(placement)[len(fleet) :], strict=True):
            report("Adding standby servers")
            chosen[cover] = _slots_for_all(sizer, groups, max(slots[number] for number in cover))
        failing = [cover for cover, count in chosen.items() if count is None]
        if not failing:
            break
        if any(len(cover) == 1 for cover in failing):
            return None
        covers = [
            half for each in covers for half in (_halves(each) if each in failing else [each])
        ]
    standbys = [
        sizer.route(group, count or 0)._replace(covers=tuple(sorted(cover)))
        for group, (cover, count) in zip(placement[len(fleet) :], chosen.items(), strict=True)
    ]
    kept = (route._replace(group=group) for route, group in zip(fleet, placement, strict=False))
    return with_duties([*kept, *standbys])


def with_duties(fleet: Fleet) -> Fleet:
    """Each server with what it gets when any other is lost."""
    duties = _duties_of([tuple(share for share in route.group if share.weight) for route in fleet])
    return [
        route._replace(after_losses=tuple(Route(group, route.servers) for group in groups[1:]))
        for route, groups in zip(fleet, duties, strict=True)
    ]


def _standby_group(primaries: Placement, cover: Cover) -> list[AdapterShare]:
    """The other servers of a split adapter must not inherit a lost share, so that is mirrored."""
    weights: dict[int, float] = defaultdict(float)
    for share in (share for number in cover for share in primaries[number]):
        is_mirrored = share.weight < 1 or len(cover) == 1
        weight = share.weight if is_mirrored else _TRICKLE / (1 - _TRICKLE)
        weights[share.adapter] = max(weights[share.adapter], weight)
    return [AdapterShare(adapter, weight) for adapter, weight in weights.items()]


def _duties_of(placement: Placement) -> list[list[Group]]:
    """For each server: its group, and then those that it gets when another server is lost."""
    duties = [{group: None} for group in placement]
    for lost in range(len(placement)):
        left = routed(placement[:lost] + placement[lost + 1 :])
        for its, group in zip(duties[:lost] + duties[lost + 1 :], left, strict=True):
            its[group] = None
    return [list(its) for its in duties]


def _slots_for_all(sizer: Sizer, groups: list[Group], likely: int) -> int | None:
    stress = sizer.problem.stress

    def serves_all(slots: int) -> bool:
        return all(sizer.passes(group, slots, stress) for group in groups)

    if (likely := min(likely, sizer.most_slots(groups[0]))) >= 0 and serves_all(likely):
        return likely
    fitting = {sizer.slots_that_fit(group, stress) for group in groups}
    candidates = [] if None in fitting else sorted(filter(None, fitting), reverse=True)
    return next(filter(serves_all, candidates), None)


def _halves(cover: Cover) -> list[Cover]:
    return [cover[: len(cover) // 2], cover[len(cover) // 2 :]]
