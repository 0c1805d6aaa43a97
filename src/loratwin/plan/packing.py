"""Filling GPUs one after another, each with as much as the twin accepts.

Every token of a step pays for every slot, at the largest rank. So busy adapters do best together on
a GPU with few slots, quiet ones together on a GPU with many, and high ranks apart from low ones.
Each order below puts such adapters side by side, and a GPU takes a run of neighbours.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import slot_rank
from loratwin.core.profile.step_time import TILE_RANK
from loratwin.plan.demand import Demand
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.shares import AdapterShare, Group, Placement, group_of

MAX_GPUS = 1024
_PIECES_PER_SPLIT = 16
_LEAST_WEIGHT = 1 / _PIECES_PER_SPLIT**3
# A GPU counts as full when this share more would not fit.
_FULL_WITHIN = 0.02
_A_LITTLE_LESS = 0.96
_GOLDEN_SHARE = 0.6180339887


def orders(demand: Demand) -> list[list[AdapterShare]]:
    def rank(share: AdapterShare) -> int:
        return max(TILE_RANK, slot_rank(demand.rank(share)))

    busiest_first = demand.busiest_first()
    candidates = [
        sorted(busiest_first, key=rank, reverse=True),
        busiest_first,
        sorted(evenly_mixed(busiest_first), key=rank, reverse=True),
    ]
    return [order for i, order in enumerate(candidates) if order not in candidates[:i]]


def evenly_mixed(shares: list[AdapterShare]) -> list[AdapterShare]:
    """Stepping by the golden ratio gives every run of neighbours the same mix."""
    return [shares[place] for place in np.argsort(np.arange(len(shares)) * _GOLDEN_SHARE % 1)]


def fill_gpus(
    evaluator: GpuEvaluator,
    order: list[AdapterShare],
    load: float,
    most_gpus: int,
    on_gpu: Callable[[], None],
) -> Placement | None:
    """None if the shares need over `most_gpus`, or if one of them fits no GPU.

    The shares keep their weights and intervals, so `order` may be a part of the traffic.
    """
    shares, groups = list(order), list[Group]()
    usual_size = 0.5 / load
    while shares:
        if len(groups) + 1 >= most_gpus:  # the last GPU takes all the rest, or nothing helps
            rest = group_of(shares)
            fits = most_gpus > 0 and evaluator.slots_that_fit(rest, load) is not None
            return [*groups, rest] if fits else None
        count = most_that_fit(evaluator, shares, load, usual_size)
        if count == 0:
            adapter, weight, _ = shares[0]
            if weight <= _LEAST_WEIGHT or not evaluator.fits_when_idle((AdapterShare(adapter),)):
                return None
            shares[:1] = shares[0].pieces(_PIECES_PER_SPLIT)
            continue
        taken, shares = shares[:count], shares[count:]
        usual_size = sum(map(evaluator.demand.size, taken)) or usual_size
        if shares and evaluator.demand.size(shares[0]) > 4 * _FULL_WITHIN * usual_size:
            for share in _gap_fillers(evaluator, taken, shares, load):
                taken.append(share)
                shares.remove(share)
        groups.append(group_of(taken))
        on_gpu()
    return groups


def _gap_fillers(
    evaluator: GpuEvaluator, taken: list[AdapterShare], rest: list[AdapterShare], load: float
) -> list[AdapterShare]:
    """The next share was too big, so top the GPU up with smaller ones of no higher rank."""
    demand, max_rank = evaluator.demand, evaluator.max_rank(group_of(taken))
    gap = demand.size(rest[0])
    fillers: list[AdapterShare] = []
    # Trying ever smaller shares bounds the runs, as in making change.
    while gap > 2 * _FULL_WITHIN * sum(map(demand.size, taken)) > 0:
        gap *= 0.6
        chosen = set(fillers)
        small = (p for p in rest if p.weight == 1 and p not in chosen and demand.size(p) <= gap)
        share = max((p for p in small if demand.rank(p) <= max_rank), key=demand.size, default=None)
        if share is None:
            break
        gap = demand.size(share)
        if evaluator.slots_that_fit(group_of([*taken, *fillers, share]), load) is not None:
            fillers.append(share)
    return fillers


def most_that_fit(
    evaluator: GpuEvaluator,
    shares: list[AdapterShare],
    load: float,
    guess: float,
    beside: Group = (),
) -> int:
    """How many of the first `shares` fit on one GPU, `beside` what it has. `guess` is a size."""
    sizes = np.cumsum([0, *map(evaluator.demand.size, shares)])

    def first(count: int) -> Group:
        return group_of([*beside, *shares[:count]])

    def fits_whole_log(count: int) -> bool:
        return evaluator.slots_that_fit(first(count), load) is not None

    count = _gallop(lambda count: evaluator.fits_probe(first(count), load), sizes, guess)
    if count == 0 or fits_whole_log(count):
        return count
    return _gallop(fits_whole_log, sizes[:count], _A_LITTLE_LESS * sizes[count])


def _gallop(does_fit: Callable[[int], bool], sizes: NDArray, guess: float) -> int:
    """The highest count that fits, from the guessed size and then by bisecting."""
    most = len(sizes) - 1
    fits, fails, ratio = 0, most + 1, 1.1
    while fails - fits > 1:
        if fits and fails <= most and sizes[fails] <= (1 + _FULL_WITHIN) * sizes[fits]:
            break
        count = int(np.clip(sizes.searchsorted(guess, "right") - 1, fits + 1, fails - 1))
        fits, fails = (count, fails) if does_fit(count) else (fits, count)
        if fails > most:
            guess = sizes[fits] * ratio
        else:
            guess = max(sizes[fails] / ratio, (sizes[fits] + sizes[fails]) / 2)
        ratio **= 1.5
    return fits
