"""Filling GPUs one after another, each with as much as the twin accepts.

Every token of a step pays for every slot, at the largest rank. So busy adapters do best together on
a GPU with few slots, quiet ones together on a GPU with many, and high ranks apart from low ones.
Each order below puts such adapters side by side, and a GPU takes a run of neighbours.
"""

from collections.abc import Callable

import numpy as np

from loratwin.plan.demand import AdapterShare, Demand, Group, group_of
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.profile import slot_rank
from loratwin.profile.step_time import TILE_RANK

MAX_GPUS = 1024
_PIECES_PER_SPLIT = 16
_LEAST_WEIGHT = 1 / _PIECES_PER_SPLIT**3
# A GPU counts as full when this share more would not fit.
_FULL_WITHIN = 0.02
_GOLDEN_SHARE = 0.6180339887


def orders(demand: Demand) -> list[list[AdapterShare]]:
    def rank(share: AdapterShare) -> int:
        return max(TILE_RANK, slot_rank(demand.rank(share)))

    busiest_first = sorted(demand.everything, key=demand.size, reverse=True)
    # Stepping by the golden ratio gives every run of neighbours the same mix of busy and quiet.
    places = np.argsort(np.arange(len(busiest_first)) * _GOLDEN_SHARE % 1)
    mixed = [busiest_first[place] for place in places]
    candidates = [
        sorted(busiest_first, key=rank, reverse=True),
        busiest_first,
        sorted(mixed, key=rank, reverse=True),
    ]
    return [order for i, order in enumerate(candidates) if order not in candidates[:i]]


def fill_gpus(
    evaluator: GpuEvaluator,
    order: list[AdapterShare],
    load: float,
    most_gpus: int,
    on_gpu: Callable[[], None],
) -> list[Group] | None:
    """None if the shares need over `most_gpus`, or if one of them fits no GPU."""
    shares, groups = list(order), list[Group]()
    usual_size = 0.5 / load
    while shares:
        if len(groups) == most_gpus:
            return None
        count = _most_that_fit(evaluator, shares, load, usual_size)
        if count == 0:
            adapter, weight = shares[0]
            if weight <= _LEAST_WEIGHT or not evaluator.fits_when_idle((AdapterShare(adapter),)):
                return None
            shares[:1] = [AdapterShare(adapter, weight / _PIECES_PER_SPLIT)] * _PIECES_PER_SPLIT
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


def _most_that_fit(
    evaluator: GpuEvaluator, shares: list[AdapterShare], load: float, guess: float
) -> int:
    """How many of the first `shares` fit: gallop from the guessed size, and then bisect."""
    sizes = np.cumsum([0, *map(evaluator.demand.size, shares)])
    fits, fails, ratio = 0, len(shares) + 1, 1.1
    while fails - fits > 1:
        if fits and fails <= len(shares) and sizes[fails] <= (1 + _FULL_WITHIN) * sizes[fits]:
            break
        count = int(np.clip(sizes.searchsorted(guess, "right") - 1, fits + 1, fails - 1))
        if evaluator.slots_that_fit(group_of(shares[:count]), load) is None:
            fails = count
        else:
            fits = count
        if fails > len(shares):
            guess = sizes[fits] * ratio
        else:
            guess = max(sizes[fails] / ratio, (sizes[fits] + sizes[fails]) / 2)
        ratio **= 1.5
    return fits
