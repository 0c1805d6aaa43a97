"""Filling servers one after another, each with as much as the twin accepts.

Every token of a step pays for every slot, at the largest rank. So busy adapters do best together on
a server with few slots, quiet ones together on one with many, and high ranks apart from low ones.
The adapters are put in such an order, and a server takes a run of neighbours.
"""

from collections.abc import Callable

import numpy as np

from loratwin.core.profile.step_time import TILE_RANK
from loratwin.core.search.bisection import highest_count
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import Stress
from loratwin.plan.shares import AdapterShare, Group, Placement, evenly_mixed, group_of
from loratwin.plan.sizing import Problem, Sizer
from loratwin.plan.trial import Probe

Order = list[AdapterShare]
# A server counts as full when this share more would not fit.
_FULL_WITHIN = 0.02
# An adapter is split into at least this many pieces, each about this share of a server.
_LEAST_PIECES, _PIECE_SHARE, _LEAST_WEIGHT = 16, 0.04, 2**-12
# The share of a server's time that its tokens usually take.
_USUAL_WORK = 0.5


def orders(problem: Problem) -> list[Order]:
    """By rank and then demand. The others may save a server where few adapters share each.

    Tiers go apart in the first, so that a strict target holds back no more servers than it must.
    """
    demand, stress, targets = problem.demand, problem.stress, problem.targets

    def strictness(share: AdapterShare) -> tuple[float, float]:
        slo = targets.slos[targets.tier_of[share.adapter + 1]]
        return slo.tpot_ms, slo.ttft_ms * (not problem.by_priority)

    def rank(share: AdapterShare) -> int:
        return max(TILE_RANK, demand.max_rank((share,)))

    busiest_first, usual_size = demand.busiest_first(), _USUAL_WORK / stress.load
    by_rank = sorted(busiest_first, key=rank, reverse=True)
    is_large = lambda share: demand.size(share) > usual_size / 4  # noqa: E731
    split = [_pieces(demand, each, usual_size) if is_large(each) else [each] for each in by_rank]
    candidates = [
        by_rank,
        busiest_first,
        sorted(evenly_mixed(busiest_first), key=rank, reverse=True),
        [piece for pieces in split for piece in pieces],
    ]
    if problem.tiers:
        candidates = [o for each in candidates for o in (sorted(each, key=strictness), each)]
    return [order for i, order in enumerate(candidates) if order not in candidates[:i]]


def fill(
    sizer: Sizer, order: Order, stress: Stress, most_servers: int, on_server: Callable[[], None]
) -> Placement | None:
    """None if the shares need over `most_servers`, or if one of them fits no server."""
    demand, shares, groups = sizer.demand, list(order), list[Group]()
    usual_size = _USUAL_WORK / stress.load
    while shares:
        if len(groups) + 1 >= most_servers:  # the last takes all the rest, or nothing helps
            rest = group_of(shares)
            fits = most_servers > 0 and sizer.slots_that_fit(rest, stress) is not None
            return [*groups, rest] if fits else None
        taken = most_that_fit(sizer, shares, stress, usual_size)
        if not taken:
            adapter, weight, _ = shares[0]
            if weight <= _LEAST_WEIGHT or not sizer.problem.fits_when_idle(
                (AdapterShare(adapter),)
            ):
                return None
            shares[:1] = _pieces(demand, shares[0], usual_size)
            continue
        shares, usual_size = without(shares, taken), demand.size(*taken) or usual_size
        groups.append(group_of(taken))
        on_server()
    return groups


def most_that_fit(
    sizer: Sizer, shares: Order, stress: Stress, likely_size: float, beside: Group = ()
) -> Order:
    """The first `shares` that fit on one server `beside` what it has, and some that top it up."""
    probes, most, step = list[Probe](), len(shares), _FULL_WITHIN
    guess = int(np.cumsum(list(map(sizer.demand.size, shares))).searchsorted(likely_size, "right"))

    def fits_probes(taken: Order) -> bool:
        return sizer.fits_probes(group_of([*beside, *taken]), stress, probes)

    while count := highest_count(lambda n: fits_probes(shares[:n]), 1, guess, most, _FULL_WITHIN):
        for taken in _topped_up(sizer.demand, shares[:count], shares[count:], fits_probes)[::-1]:
            if sizer.slots_that_fit(group_of([*beside, *taken]), stress, probes) is not None:
                return taken
        most = guess = min(count - 1, round(count * (1 - step)))
        step = min(0.5, 1.5 * step)
    return []


def without(shares: Order, taken: Order) -> Order:
    gone = set(taken)
    return [share for share in shares if share not in gone]


def _pieces(demand: Demand, share: AdapterShare, usual_size: float) -> Order:
    count = _LEAST_PIECES
    while (
        demand.size(share) > count * _PIECE_SHARE * usual_size
        and share.weight > count * _LEAST_WEIGHT
    ):
        count *= 2
    return share.pieces(count)


def _topped_up(
    demand: Demand, taken: Order, rest: Order, fits: Callable[[Order], bool]
) -> list[Order]:
    """Ever fuller servers. If the next share is too big, smaller ones of no higher rank may fit."""
    fuller, least_gap = [taken], 2 * _FULL_WITHIN * demand.size(*taken)
    if not rest or (gap := demand.size(rest[0])) <= 2 * least_gap:
        return fuller
    max_rank = demand.max_rank(group_of(taken))
    small = [share for share in rest if share.weight == 1 and demand.rank(share) <= max_rank]
    # Trying ever smaller shares bounds the runs, as in making change.
    while gap > least_gap and (small := [s for s in small if 0 < demand.size(s) <= 0.6 * gap]):
        share = max(small, key=demand.size)
        gap = demand.size(share)
        if fits([*fuller[-1], share]):
            fuller.append([*fuller[-1], share])
    return fuller
