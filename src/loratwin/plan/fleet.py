"""Servers, the traffic that each gets, and the conditions under which they are tried."""

from dataclasses import replace
from typing import Any, NamedTuple

from loratwin.core.profile import Profile
from loratwin.core.twin import Outcome, ServerConfig, simulate, simulate_fleet
from loratwin.core.twin.routers import Router
from loratwin.core.workload import Replay
from loratwin.plan.shares import Group
from loratwin.plan.timetable import Timetable

MAX_SERVERS = 1024
# A plan lists every adapter for each replica of a pool.
MAX_ADAPTERS_TIMES_REPLICAS = 500_000


class Stress(NamedTuple):
    load: float = 1.0  # times the logged traffic
    slower: float = 0.0  # than the profile

    def times(self, factor: float) -> "Stress":
        return Stress(self.load * factor, self.slower)


class Servers(NamedTuple):
    """One server, or several alike behind a router."""

    profile: Profile
    config: ServerConfig
    replicas: int = 1
    router: Router | None = None
    timetable: Timetable | None = None

    def run(self, replay: Replay, slower: float = 0, draw: int = 0, origin_s: float = 0) -> Outcome:
        """`origin_s` is the time in the log at which the replay begins."""
        profile = self.profile.slowed(slower)
        if self.router is None:
            return simulate(profile, replay, self.config)
        router = self.router.model_copy(update={"seed": draw})
        configs = [self.config] * self.replicas
        if self.timetable:
            until_s = origin_s + replay.requests.arrival_s.max(initial=0)
            shifts_s = self.timetable.shifts_s(self.replicas, origin_s, until_s)
            configs = [replace(self.config, serves_s=shift_s) for shift_s in shifts_s]
        return simulate_fleet(profile, replay, configs, router)

    def with_config(self, **changes: Any) -> "Servers":
        return self._replace(config=replace(self.config, **changes))

    @property
    def start(self) -> bool:
        config = self.config
        return self.profile.starts(config.slots, config.max_rank or 1, config.max_model_len)


class Route(NamedTuple):
    """Some of the traffic, and the servers that get it. A pool is one route, a placement many."""

    group: Group
    servers: Servers
    # What the same servers must carry, or what is left of them, when others are lost.
    after_losses: tuple["Route", ...] = ()
    covers: tuple[int, ...] = ()  # the servers that a standby stands in for

    def surviving(self, lost: int) -> "Route":
        """A pool that must also do without `lost` of its replicas."""
        left = Route(self.group, self.servers._replace(replicas=self.servers.replicas - lost))
        return self._replace(after_losses=(left,) * (lost > 0))

    def following(self, timetable: Timetable | None) -> "Route":
        losses = tuple(each.following(timetable) for each in self.after_losses)
        return Route(self.group, self.servers._replace(timetable=timetable), losses)


Fleet = list[Route]


def servers_in(fleet: Fleet) -> int:
    return sum(route.servers.replicas for route in fleet)


def most_replicas(adapters: int) -> int:
    return min(MAX_SERVERS, MAX_ADAPTERS_TIMES_REPLICAS // max(1, adapters))
