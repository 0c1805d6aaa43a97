"""The fewest GPUs for some traffic, and the most traffic for some GPUs."""

import math
from collections.abc import Callable
from functools import partial

from loratwin.core.parallel import in_parallel
from loratwin.plan.baselines import BALANCED, lower_bound
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.packing import MAX_GPUS, fill_gpus, orders
from loratwin.plan.shares import AdapterShare, Placement, routed

LEAST_LOAD, MOST_LOAD = 1e-3, 1e3
_LOAD_WITHIN = 1.04
# On more GPUs, only the order that needed the fewest is searched for room.
_ALL_ORDERS_UP_TO_GPUS = 8


class Search:
    def __init__(self, evaluator: GpuEvaluator, report: Callable[[str], None]) -> None:
        self._evaluator, self._report = evaluator, report
        self._fills = [partial(self._fill, order) for order in orders(evaluator.demand)]

    def fewest_gpus(self, load: float, most_gpus: int = MAX_GPUS) -> Placement | None:
        """The first order's count bounds the other searches, which then stop early."""
        least = lower_bound(self._evaluator.demand, load)
        if most_gpus < least:
            return None
        first, *others = self._fills
        best = first(load, most_gpus)
        most_gpus = len(best) - 1 if best else most_gpus
        if most_gpus < least:
            return best
        # Without a plan so far, only counts near the bound are worth balancing over.
        most_balanced = most_gpus if best else min(most_gpus, 8 * least + 8)
        searches = [partial(fill, load, most_gpus) for fill in others]
        searches.append(partial(BALANCED.fewest_gpus, self._evaluator, load, most_balanced))
        found = [best, *in_parallel(lambda search: search(), searches)]
        counts = [len(placement) if placement else math.inf for placement in found]
        winner = counts.index(min(counts))
        if winner < len(self._fills):
            self._fills.insert(0, self._fills.pop(winner))
        return found[winner]

    def roomiest(
        self, gpus: int, guess: float, known: tuple[Placement, float] | None = None
    ) -> tuple[Placement, float] | None:
        """The placement with which `gpus` carry the most traffic, and that load."""
        found = {known[1]: known[0]} if known else {}
        fills = self._fills if gpus <= _ALL_ORDERS_UP_TO_GPUS else self._fills[:1]
        ways: list[Callable[[float, int], Placement | None]] = [*fills]
        ways = ways[:1] if gpus == 1 else [*ways, partial(BALANCED.on_gpus, self._evaluator)]

        def fits(load: float) -> bool:
            self._report("Finding the roomiest plan")
            for way in ways:
                if placement := way(load, gpus):
                    found[load] = placement
                    ways.sort(key=lambda other: other is not way)  # the winner goes first
                    return True
            return False

        ratio = min(1.25, max(_LOAD_WITHIN, 1 + 1 / gpus))
        load = highest_load(fits, guess, max(found, default=0.0), ratio)
        return (found[load], load) if load else None

    def _fill(self, order: list[AdapterShare], load: float, most_gpus: int) -> Placement | None:
        groups = fill_gpus(self._evaluator, order, load, most_gpus, lambda: self._report("Placing"))
        return routed(groups) if groups else None


def highest_load(
    fits: Callable[[float], bool],
    guess: float,
    low: float = 0.0,
    ratio: float = 1.25,
    high: float = math.inf,
) -> float:
    """By galloping and then bisecting on a log scale; 0 if even the least load does not fit.

    `low` is a load that is known to fit, `high` one that does not, and `ratio` the first stride.
    """
    load = min(max(guess, LEAST_LOAD, _LOAD_WITHIN * low), MOST_LOAD, high / _LOAD_WITHIN)
    while high > 1.001 * _LOAD_WITHIN * low and low < MOST_LOAD and high > LEAST_LOAD:
        low, high = (load, high) if fits(load) else (low, load)
        if low and high < math.inf:
            load = math.sqrt(low * high)
        else:
            load = min(low * ratio, MOST_LOAD) if low else max(high / ratio, LEAST_LOAD)
            ratio **= 2
    return low
