"""Simulate one server, or a fleet of them behind a router, under some traffic."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loratwin.core.errors import InputError, require_between
from loratwin.core.profile import Profile, load_profile, shipped_names
from loratwin.core.twin import metrics, routers
from loratwin.core.twin.mechanisms.eviction import Eviction
from loratwin.core.twin.outcome import Outcome
from loratwin.core.twin.routers import RoundRobin, Router
from loratwin.core.twin.run import Run
from loratwin.core.twin.server import ALWAYS, ServerConfig
from loratwin.core.twin.setup import NO_ROUTING, Deployed, new_fleet, new_routing
from loratwin.core.workload import Lengths, Scenario, Traffic, Workload
from loratwin.core.workload.prefixes import prefixes_from_hashes

MAX_SERIES_ROWS = 1_000_000
MAX_REPLICAS = 1024
MAX_ADAPTERS_TIMES_REPLICAS = 5_000_000
_ALONE = RoundRobin()


def simulate(
    profile: Profile,
    traffic: Traffic,
    server: ServerConfig,
    series_interval_s: float | None = None,
) -> Outcome:
    """Run `traffic` through the twin. The same arguments give the same outcome."""
    deployed, weights = _deploy([profile], traffic, [server], _ALONE)
    if not deployed[0].starts:
        return metrics.refused_outcome(traffic, deployed[0].kv_tokens)
    if series_interval_s is None:
        run, series = _finished_run(deployed, traffic, _ALONE, weights), None
    else:
        run = _start(deployed, traffic, _ALONE, weights)
        series = _run_with_series(run, traffic, series_interval_s)
        run.advance()
    return metrics.finished_outcome(run.fleet, traffic, deployed[0].kv_tokens, series)


def simulate_fleet(
    profile: Profile | Sequence[Profile],
    traffic: Traffic,
    servers: Sequence[ServerConfig],
    router: Router | str = "round-robin",
) -> Outcome:
    """Run `traffic` through a replica for each of `servers`, with one profile or one for each."""
    if isinstance(profile, str) or not isinstance(servers, Sequence):
        raise InputError(
            "Give a profile from load_profile, and a ServerConfig for each replica in a list."
        )
    profiles = [profile] * len(servers) if isinstance(profile, Profile) else list(profile)
    rule = routers.router(router) if isinstance(router, str) else router
    deployed, weights = _deploy(profiles, traffic, servers, rule)
    kv_tokens = [each.kv_tokens for each in deployed]
    if not all(each.starts for each in deployed):
        return metrics.refused_outcome(traffic, sum(kv_tokens))
    run = _finished_run(deployed, traffic, rule, weights)
    return metrics.fleet_outcome(run.fleet, traffic, kv_tokens)


def simulate_scenario(
    profile: Profile,
    scenario: Scenario,
    adapters: int,
    slots: int,
    duration_s: float = 3600.0,
    seed: int = 0,
) -> Outcome:
    """One cell of the paper's grid, with the profile's own request lengths."""
    return simulate(
        profile, *scenario_setting(profile, scenario, adapters, slots, duration_s, seed)
    )


def scenario_setting(
    profile: Profile, scenario: Scenario, adapters: int, slots: int, duration_s: float, seed: int
) -> tuple[Workload, ServerConfig]:
    workload = scenario.workload(adapters, profile.lengths, duration_s, seed)
    if not 1 <= slots <= adapters:
        raise InputError(f"slots is {slots}: give from 1 to {adapters}, the number of adapters.")
    return workload, ServerConfig(slots, max_rank=max(scenario.ranks))


def start_run(
    profile: Profile, traffic: Traffic, *servers: ServerConfig, router: Router = _ALONE
) -> Run:
    """A run at time zero, on servers that are known to start."""
    deployed, weights = _deploy([profile] * len(servers), traffic, servers, router)
    return _start(deployed, traffic, router, weights)


def compile_now(with_mechanisms: bool = False) -> None:
    """Compile the core's kernels into numba's cache, by using each of them once."""
    profile = load_profile(shipped_names()[0])
    prefixes_from_hashes(np.zeros(1), np.ones(1, int), 1)
    workload = Workload([1], [8], Lengths.fixed(1, 1), duration_s=9)
    for mechanisms in ([], [Eviction()])[: 1 + with_mechanisms]:
        simulate(profile, workload, ServerConfig(1, mechanisms=mechanisms)).summary()


def _deploy(
    profiles: Sequence[Profile], traffic: Traffic, servers: Sequence[ServerConfig], router: Router
) -> tuple[list[Deployed], np.ndarray]:
    count, adapters = len(servers), len(traffic.ranks)
    if not 1 <= count <= MAX_REPLICAS or len(profiles) != count:
        raise InputError(
            f"There are {count:,} servers and {len(profiles):,} profiles. Give from 1 to "
            f"{MAX_REPLICAS:,} servers, with one profile or one for each."
        )
    if count * adapters > MAX_ADAPTERS_TIMES_REPLICAS:
        raise InputError(
            f"{count:,} replicas times {adapters:,} adapters is over the limit of "
            f"{MAX_ADAPTERS_TIMES_REPLICAS:,}. Simulate parts of the fleet apart."
        )
    for mechanism in (each for server in servers for each in server.mechanisms):
        if count > 1 and mechanism.needs_all_arrivals:
            raise InputError(f"This {mechanism.name} works on one server only. Leave it out.")
    weights = router.weights_by_adapter(adapters, count)
    is_registered = np.empty((count, adapters), bool)
    is_registered[:] = weights[1:].T > 0 if len(weights) > 1 else True
    return [
        Deployed.of(profile, server, traffic, its_adapters)
        for profile, server, its_adapters in zip(profiles, servers, is_registered, strict=True)
    ], weights


def _start(deployed: list[Deployed], traffic: Traffic, router: Router, weights: np.ndarray) -> Run:
    if len(weights) > 1:
        by_adapter = traffic.longest_request_tokens_by_adapter()
        longest = (by_adapter * (weights.T > 0)).max(axis=1).tolist()
    else:
        longest = [traffic.longest_request_tokens * (weight > 0) for weight in weights[0].tolist()]
    for each, tokens in zip(deployed, longest, strict=True):
        each.require_room_for(tokens)
    always = [each.server.serves_s == ALWAYS for each in deployed]
    if not all(always) and (len(weights) > 1 or np.ptp(weights) or not any(always)):
        raise InputError("With serves_s, one replica must always serve, and weights must be equal.")
    routing = new_routing(router, weights, traffic, not all(always)) if always[1:] else NO_ROUTING
    mechanisms = [mechanism for each in deployed for mechanism in each.server.mechanisms]
    return Run(new_fleet(deployed, traffic), routing, traffic, mechanisms)


def _finished_run(
    deployed: list[Deployed], traffic: Traffic, router: Router, weights: np.ndarray
) -> Run:
    """With priorities, the fast scheduler is tried first. It is right unless it preempts."""
    hopeful = [replace(d, may_preempt=False) if d.server.by_priority else d for d in deployed]
    if any(
        one.is_grouped != other.is_grouped for one, other in zip(hopeful, deployed, strict=True)
    ):
        run = _start(hopeful, traffic, router, weights)
        run.advance()
        if not run.fleet.replicas["totals"]["preemptions"].any():
            return run
    run = _start(deployed, traffic, router, weights)
    run.advance()
    return run


def _run_with_series(run: Run, traffic: Traffic, interval_s: float) -> np.ndarray:
    require_between("series_interval_s", interval_s, 1e-3, 1e9)
    if (traffic.duration_s or 0) / interval_s > MAX_SERIES_ROWS:
        raise InputError(f"The series has over {MAX_SERIES_ROWS:,} rows. Use a longer interval.")
    rows: list[tuple] = []
    is_running, replica = True, run.replica()
    while len(rows) < MAX_SERIES_ROWS:
        time_s = (len(rows) + 1) * interval_s
        if time_s > (traffic.duration_s or np.inf):
            break
        if is_running and replica.step["end_s"] < time_s:
            is_running = run.advance(pause_s=time_s)
        if not (is_running or traffic.duration_s):
            break
        rows.append(metrics.sample(replica, time_s))
    return np.array(rows, metrics.SERIES)
