"""Identical replicas that each serve every adapter, behind a router."""

import math
from collections.abc import Callable, Iterator
from functools import cache

from loratwin.core.search.bisection import lowest_count
from loratwin.core.twin.routers import Router
from loratwin.plan.baselines import lower_bound
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.fleet import Fleet
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.search import highest_load
from loratwin.plan.trial import Route

DEFAULT_ROUTER = "scorers"
# A plan lists every adapter for each replica.
MAX_ADAPTERS_TIMES_REPLICAS = 500_000
# If a pool fails its last check, the next has this many times the replicas, and at least one more.
_RETRY_SIZES = (1.0, 1.01, 1.1, 1.25, 1.5, 2.0)


def most_replicas(adapters: int) -> int:
    return min(MAX_GPUS, MAX_ADAPTERS_TIMES_REPLICAS // max(1, adapters))


class PoolSearch:
    """Counts include the `spare` replicas, without which the pool must still meet the target."""

    def __init__(
        self, alone: GpuEvaluator, router: Router, spare: int, report: Callable[[str], None]
    ) -> None:
        self._alone, self._spare, self._report = alone, spare, report
        self._group, self._load = alone.demand.everything, 1 + alone.slo.headroom
        self._left = cache(lambda replicas: alone.as_pool(replicas - spare, router))
        self._most = most_replicas(len(alone.demand.log.names))

    def fewest(self, most: int = MAX_GPUS, guess: int = 0) -> int | None:
        least = lower_bound(self._alone.demand, self._load) + self._spare
        most = min(most, self._most)
        if least > most or not self._alone.fits_when_idle(self._group):
            return None

        def fits_probe(replicas: int) -> bool:
            self._report("Sizing a pool")
            return self._left(replicas).fits_probe(self._group, self._load)

        def fits(replicas: int) -> bool:
            self._report("Sizing a pool")
            return self._left(replicas).slots_that_fit(self._group, self._load) is not None

        likely = lowest_count(fits_probe, least, guess or 2 * least, most)
        return lowest_count(fits, likely, likely, most) if likely else None

    def fleets(self, size: int | None, is_roomy: bool, most: int = MAX_GPUS) -> Iterator[Fleet]:
        """Ever safer ones, of the fewest replicas or of exactly `size`."""
        if not (fewest := size or self.fewest(most)):
            return
        counts = {math.ceil(fewest * times) for times in _RETRY_SIZES}
        for replicas in [size] if size else sorted(n for n in counts if n <= min(most, self._most)):
            if is_roomy:
                yield self._roomiest(replicas)
            pool = self._left(replicas)
            if (slots := pool.slots_that_fit(self._group, self._load)) is not None:
                yield self._fleet(replicas, slots, self._load)

    def _roomiest(self, replicas: int) -> Fleet:
        pool = self._left(replicas)

        def fits(load: float) -> bool:
            self._report("Finding the roomiest plan")
            return pool.fits_probe(self._group, load)

        load = max(1.0, highest_load(fits, self._load, ratio=1 + 1 / (replicas + 3)))
        return self._fleet(replicas, pool.best_slots(self._group, load), load)

    def _fleet(self, replicas: int, slots: int, load: float) -> Fleet:
        left = self._left(replicas).route(self._group, slots)
        whole = Route(self._group, left.servers._replace(replicas=replicas))
        return Fleet([whole], load, (left,) if self._spare else ())
