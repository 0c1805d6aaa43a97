"""The fewest GPUs for some traffic, and the most traffic for some GPUs."""

import math
from collections.abc import Callable

from loratwin.plan.baselines import Baseline, by_demand, lower_bound
from loratwin.plan.demand import AdapterShare, Group
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.packing import MAX_GPUS, fill_gpus, orders

LEAST_LOAD, MOST_LOAD = 1e-3, 1e3
_BALANCED = Baseline("By demand, best G", by_demand, None)
_LOAD_WITHIN = 1.04
# Among more GPUs, the last one's spare room is too little to be worth a second search.
_SPREAD_UP_TO_GPUS = 8


class Search:
    def __init__(self, evaluator: GpuEvaluator, report: Callable[[str], None]) -> None:
        self._evaluator, self._report = evaluator, report
        self._orders: list[list[AdapterShare]] = orders(evaluator.demand)

    def fewest_gpus(self, load: float, most_gpus: int = MAX_GPUS) -> list[Group] | None:
        best = None
        for order in list(self._orders):
            if most_gpus < lower_bound(self._evaluator.demand, load):
                return best
            if groups := self._fill(order, load, most_gpus):
                best, most_gpus = groups, len(groups) - 1
                self._orders.sort(key=lambda other: other is not order)  # the winner goes first
        # Without a plan so far, only a few counts near the bound are worth trying.
        most_gpus = min(
            most_gpus, most_gpus if best else 4 * lower_bound(self._evaluator.demand, load)
        )
        return _BALANCED.fewest_gpus(self._evaluator, load, most_gpus) or best

    def spread(self, groups: list[Group], load: float) -> list[Group]:
        """Filling leaves the last GPU part empty. Share that room out, if one more try can."""
        demand = self._evaluator.demand
        sizes = sorted(sum(map(demand.size, group)) for group in groups)
        if not 1 < len(groups) <= _SPREAD_UP_TO_GPUS or sizes[0] > 0.7 * sizes[1]:
            return groups
        room = len(groups) / (len(groups) - 1 + sizes[0] / max(sizes[1], 1e-12))
        spread = self._fill(self._orders[0], load * room**0.6, len(groups))
        if spread and all(
            self._evaluator.slots_that_fit(group, load) is not None for group in spread
        ):
            return spread
        return groups

    def most_load(self, gpus: int, guess: float) -> tuple[list[Group], float] | None:
        """The groups with which `gpus` GPUs carry the most traffic, and that load."""
        found: dict[float, list[Group]] = {}

        def fits(load: float) -> bool:
            groups = self._fill(self._orders[0], load, gpus) or self.fewest_gpus(load, gpus)
            if groups:
                found[load] = groups
            return bool(groups)

        load = highest_load(fits, guess)
        return (found[load], load) if load else None

    def _fill(self, order: list[AdapterShare], load: float, most_gpus: int) -> list[Group] | None:
        return fill_gpus(self._evaluator, order, load, most_gpus, lambda: self._report("Placing"))


def highest_load(fits: Callable[[float], bool], guess: float) -> float:
    """By galloping and then bisecting on a log scale; 0 if even the least load does not fit."""
    low, high, ratio, load = 0.0, math.inf, 1.25, min(max(guess, LEAST_LOAD), MOST_LOAD)
    while high > _LOAD_WITHIN * low and low < MOST_LOAD and high > LEAST_LOAD:
        low, high = (load, high) if fits(load) else (low, load)
        if low and high < math.inf:
            load = math.sqrt(low * high)
        else:
            load = min(low * ratio, MOST_LOAD) if low else max(high / ratio, LEAST_LOAD)
            ratio **= 2
    return low
