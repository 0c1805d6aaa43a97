"""A fleet that may become the plan."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from loratwin.core.parallel import in_parallel
from loratwin.core.search.slo import Slo
from loratwin.plan.demand import Demand
from loratwin.plan.search import highest_load
from loratwin.plan.trial import Route, Trial

# If a fleet fails its last check, the next is made for this much more traffic.
RETRY_MARGINS = (1.0, 1.04, 1.1, 1.2, 1.5, 2.0)


class Fleet(NamedTuple):
    routes: list[Route]
    load: float  # for which its slots were tuned
    # What the remaining servers get when some are lost, where that differs from `routes`.
    after_losses: tuple[Route, ...] = ()
    # For each standby's number, the servers that it stands in for.
    covers: dict[int, tuple[int, ...]] | None = None
    # A last resort: only all requests together need meet the target, not those of each server.
    is_judged_together: bool = False

    def slowed(self, slower: float) -> "Fleet":
        return self._replace(
            routes=[route.slowed(slower) for route in self.routes],
            after_losses=tuple(route.slowed(slower) for route in self.after_losses),
        )

    @property
    def servers(self) -> int:
        return sum(route.servers.replicas for route in self.routes)


def route_passes(demand: Demand, slo: Slo, route: Route, load: float) -> bool:
    trial = Trial(demand, slo, route.group, load)
    return (
        trial.peak.work * load < route.servers.replicas
        and trial.slo_ratio(route.servers, trial.first_probe) <= 1
        and trial.worst(route.servers).slo_ratio <= 1
    )


def survives_losses(demand: Demand, slo: Slo, fleet: Fleet, scale: float = 1.0) -> bool:
    cases = list(product(fleet.after_losses, {scale, scale * (1 + slo.headroom)}))
    return all(in_parallel(lambda case: route_passes(demand, slo, *case), cases))


def highest_fleet_load(
    demand: Demand, slo: Slo, fleet: Fleet, known: float, report: Callable[[str], None]
) -> float:
    """The most traffic that every route carries with its flags. `known` is a load that passes."""
    passes = partial(route_passes, demand, slo)
    routes, most = [*fleet.after_losses, *fleet.routes], math.inf
    while routes and most > known:
        report("Finding the room to grow")
        most = highest_load(
            partial(passes, routes.pop(0)), min(fleet.load, most), known, 1.04, most
        )
        verdicts = in_parallel(partial(passes, load=most), routes) if most > known else []
        routes = [
            route for route, does_pass in zip(routes, verdicts, strict=False) if not does_pass
        ]
    return most
