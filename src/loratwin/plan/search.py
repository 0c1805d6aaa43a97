"""The fewest servers that carry the traffic, and the most traffic that some servers carry."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from loratwin.core.search.bisection import highest_count, lowest_count
from loratwin.core.twin.routers import Router
from loratwin.plan import earlier as earlier_plans
from loratwin.plan.demand import LEAST_STEADY_S
from loratwin.plan.fleet import MAX_SERVERS, Fleet, Route, Stress, most_replicas, servers_in
from loratwin.plan.placement import fill, orders
from loratwin.plan.shares import Placement, dealt_by_size, routed
from loratwin.plan.sizing import Problem, Sizer
from loratwin.plan.standby import with_standbys
from loratwin.plan.stored import Plan
from loratwin.plan.trial import LAPS_S
from loratwin.plan.verdict import most_load

Report = Callable[[str], None]
# From this size on, the last server's empty part is a small share of all, and a fill takes long.
# So only one order is tried, and the traffic is not spread anew.
_LARGE_REQUESTS, _LARGE_SERVERS = 200_000, 8
# Spreading the traffic anew is not worth it for less room than this.
_ROOM_WITHIN = 0.04


class PlacementSearch:
    """Fleets in which each server has adapters of its own. Counts include the standbys."""

    def __init__(self, problem: Problem, spare: int, earlier: Plan | None, report: Report) -> None:
        self.problem, self._spare, self._earlier, self._report = problem, spare, earlier, report
        self._sizer, self._orders = Sizer(problem), orders(problem)

    @property
    def shortening_helps(self) -> bool:
        return self._sizer.shortening_helps

    def fewest(self, stress: Stress, most: int = MAX_SERVERS) -> Fleet | None:
        if self._earlier:
            fleet = earlier_plans.mended(self._sizer, self._earlier, stress, self._report)
            return fleet and self._with_standbys(fleet, most)
        demand, best, room = self.problem.demand, None, most - self._spare
        for tried, order in enumerate(list(self._orders), 1):
            if room < demand.lower_bound(stress.load):
                break
            if found := fill(self._sizer, order, stress, room, lambda: self._report("Placing")):
                best, room = found, len(found) - 1
                self._orders.sort(key=lambda other: other is not order)  # the winner goes first
            is_enough = tried > bool(self.problem.tiers) and room < MAX_SERVERS - self._spare
            if is_enough and _is_large(self.problem, room):
                break
        return self._with_standbys(self._tuned(best, stress), most) if best else None

    def roomiest(self, servers: int, known: Fleet | None) -> Fleet | None:
        """With the most traffic that so many carry. `known` is the fewest for the target."""
        demand, standbys, gain = self.problem.demand, self._spare, 1.0
        if self._earlier or (known and len(known) == servers and _is_large(self.problem, servers)):
            return None
        if known:
            sizes = [demand.size(*route.group) for route in known if not route.covers]
            standbys = len(known) - len(sizes)
            # The last server is partly empty, and the one before it shows how much it could hold.
            last = min(1, sizes[-1] / sizes[-2]) if sizes[1:] and sizes[-2] else 0.5
            gain = (servers - standbys) / (len(sizes) - 1 + last)

        @cache
        def placed(stress: Stress) -> Placement | None:
            self._report("Spreading the traffic")
            return fill(self._sizer, self._orders[0], stress, servers - standbys, lambda: None)

        stress = _highest(self.problem, lambda each: bool(placed(each)), gain, known, servers)
        return stress and self._with_standbys(self._tuned(placed(stress) or [], stress), servers)

    def least_bad(self, servers: int) -> Fleet:
        """With no standby."""
        demand, sizer = self.problem.demand, self._sizer
        groups = filter(None, dealt_by_size(demand.everything, demand.size, servers))
        return [sizer.route(group, sizer.best_slots(group, Stress())) for group in groups]

    def _tuned(self, groups: Placement, stress: Stress) -> Fleet:
        slots = [self._sizer.slots_that_fit(group, stress) or 0 for group in groups]
        return list(map(self._sizer.route, routed(groups), slots))

    def _with_standbys(self, fleet: Fleet, most: int) -> Fleet | None:
        earlier = self._earlier
        covers = earlier_plans.covers_of(earlier, len(fleet)) if earlier else []
        whole = with_standbys(self._sizer, fleet, covers, self._report) if self._spare else fleet
        if not whole or len(whole) > most:
            return None
        return earlier_plans.numbered_as(earlier, whole) if earlier else whole


class PoolSearch:
    """Identical replicas that each serve every adapter. Counts include the spare ones."""

    def __init__(
        self, problem: Problem, spare: int, router: Router, earlier: Plan | None, report: Report
    ) -> None:
        self.problem, self._spare, self._router, self._report = problem, spare, router, report
        self._earlier = earlier
        self._group, self._sizers = problem.demand.everything, dict[int, Sizer]()

    @property
    def shortening_helps(self) -> bool:
        return any(sizer.shortening_helps for sizer in self._sizers.values())

    def fewest(self, stress: Stress, most: int = MAX_SERVERS) -> Fleet | None:
        group, demand = self._group, self.problem.demand
        least = demand.lower_bound(stress.load) + self._spare
        most = min(most, most_replicas(len(demand.log.names)))
        if least > most or not self.problem.fits_when_idle(group):
            return None
        likely = lowest_count(
            lambda count: self._left(count).fits_probes(group, stress), least, 2 * least, most
        )
        replicas = likely and lowest_count(
            lambda count: bool(self._fitting(count, stress)), likely, likely, most
        )
        return (
            self._as_before(replicas, stress) or self._fitting(replicas, stress)
            if replicas
            else None
        )

    def roomiest(self, servers: int, known: Fleet | None) -> Fleet | None:
        is_settled = known and servers_in(known) == servers and _is_large(self.problem, servers)
        if is_settled or self._earlier:
            return None
        sizer, gain = self._left(servers), servers / (servers_in(known) - 0.5) if known else 1.0
        fits = lambda stress: sizer.fits_probes(self._group, stress)  # noqa: E731
        stress = _highest(self.problem, fits, gain, known, servers)
        return stress and self._fleet(servers, sizer.best_slots(self._group, stress))

    def least_bad(self, servers: int) -> Fleet:
        return self._fleet(servers, self._left(servers).best_slots(self._group, Stress()))

    def _left(self, replicas: int) -> Sizer:
        self._report("Sizing the pool")
        if replicas not in self._sizers:
            self._sizers[replicas] = sizer = Sizer(
                self.problem, replicas - self._spare, self._router
            )
            sizer.trial = next(iter(self._sizers.values())).trial  # the traffic is the same
        return self._sizers[replicas]

    def _fitting(self, replicas: int, stress: Stress) -> Fleet | None:
        slots = self._left(replicas).slots_that_fit(self._group, stress)
        return None if slots is None else self._fleet(replicas, slots)

    def _as_before(self, fewest: int, stress: Stress) -> Fleet | None:
        """With the earlier flags, unless they take more replicas than it had."""
        if self._earlier is None:
            return None
        for replicas in range(fewest, max(fewest, len(self._earlier.gpus)) + 1):
            sizer, gpu = self._left(replicas), self._earlier.gpus[0]
            if route := earlier_plans.as_before(sizer, gpu, self._group, stress):
                return self._with_spares(route, replicas)
        return None

    def _fleet(self, replicas: int, slots: int) -> Fleet:
        return self._with_spares(self._left(replicas).route(self._group, slots), replicas)

    def _with_spares(self, route: Route, replicas: int) -> Fleet:
        route = route._replace(servers=route.servers._replace(replicas=replicas))
        return [route.surviving(self._spare)]


Search = PlacementSearch | PoolSearch


def fewest_at_longest_length(
    search_of: Callable[[Problem], Search], problem: Problem, most: int, enough: int = 0
) -> tuple[Search, Fleet | None, Fleet | None]:
    """Also the fleet at the model's own length, which is lowered only if that saves a server."""
    search = search_of(problem)
    fleet = search.fewest(problem.stress, most)
    count = servers_in(fleet) if fleet else most + 1
    if count > enough and search.shortening_helps and problem.model_lengths()[1:]:
        shortening = search_of(replace(problem, may_shorten=True))
        fewer = shortening.fewest(problem.stress, count - 1)
        if fewer or not fleet:
            return shortening, fewer, fleet
    return search, fleet, fleet


def _is_large(problem: Problem, servers: int) -> bool:
    log = problem.demand.log
    laps = max(1, LAPS_S / max(log.span_s, LEAST_STEADY_S))
    replayed = len(log.requests.adapter) * problem.scale * laps
    return replayed >= _LARGE_REQUESTS and servers >= _LARGE_SERVERS


def _highest(
    problem: Problem, fits: Callable[[Stress], bool], gain: float, known: Fleet | None, servers: int
) -> Stress | None:
    """`gain` is a guess at its multiple of the target's. None if it is no better than `known`."""
    is_known = known is not None and servers_in(known) <= servers
    least = round(100 * (1 + _ROOM_WITHIN)) if is_known else 1
    stress, most = (
        problem.stress,
        int(100 * most_load(problem.demand, servers) / problem.stress.load),
    )
    pct = highest_count(
        lambda pct: fits(stress.times(pct / 100)), least, int(100 * gain), most, _ROOM_WITHIN
    )
    return stress.times(pct / 100) if pct else None
