"""Simulate one server under some traffic."""

import numpy as np

from loratwin.errors import InputError, require_between
from loratwin.profile import Profile, load_profile, shipped_names, slot_rank
from loratwin.twin.figures import SERIES, finished_outcome, refused_outcome, sample
from loratwin.twin.frontend import Frontend
from loratwin.twin.outcome import Outcome
from loratwin.twin.run import Run
from loratwin.twin.server import ServerConfig
from loratwin.twin.setup import new_engine, usable_blocks
from loratwin.workload import Scenario, Traffic, Workload

MAX_SERIES_ROWS = 1_000_000


def simulate(
    profile: Profile,
    traffic: Traffic,
    server: ServerConfig,
    series_interval_s: float | None = None,
) -> Outcome:
    """Run `traffic` through the twin. The same arguments give the same outcome."""
    max_rank = _max_rank(traffic, server)
    adjusted = _adjusted(profile, server, max_rank)
    kv_tokens = adjusted.kv_tokens(server.slots, max_rank)
    if not adjusted.starts(server.slots, max_rank, server.max_model_len):
        return refused_outcome(traffic, kv_tokens)
    run = start_run(profile, traffic, server)
    if series_interval_s is None:
        run.advance()
        return finished_outcome(run.engine, traffic, kv_tokens, None)
    series = _run_with_series(run, traffic, series_interval_s)
    return finished_outcome(run.engine, traffic, kv_tokens, series)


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


def start_run(profile: Profile, traffic: Traffic, server: ServerConfig) -> Run:
    """A run at time zero, on a server that is known to start."""
    max_rank = _max_rank(traffic, server)
    stock, profile = profile, _adjusted(profile, server, max_rank)
    blocks = usable_blocks(profile, profile.kv_tokens(server.slots, max_rank))
    # The last token of a request is never computed, so it needs no room.
    room_tokens = blocks * profile.engine.block_tokens + 1
    max_model_len = server.max_model_len or profile.engine.max_model_len
    if traffic.longest_request_tokens > min(max_model_len, room_tokens):
        raise InputError(
            f"A request of {traffic.longest_request_tokens:,} tokens can never fit: max_model_len "
            f"is {max_model_len:,} and the KV cache holds {room_tokens:,}. Shorten the request, "
            "raise max_model_len or use fewer slots."
        )
    frontend = Frontend(len(traffic.ranks), server.cold_start * profile.load.first_use_ms / 1e3)
    engine = new_engine(profile, traffic, server, max_rank)
    for mechanism in server.mechanisms:
        engine = mechanism.configure(engine, stock, traffic)
    return Run(engine, traffic, frontend, server.mechanisms)


def compile_now() -> None:
    """Fill numba's cache, so that jobs started together do not each compile."""
    simulate_scenario(load_profile(shipped_names()[0]), Scenario((1.0,), (8,)), 1, 1, duration_s=9)


def _adjusted(profile: Profile, server: ServerConfig, max_rank: int) -> Profile:
    for mechanism in server.mechanisms:
        profile = mechanism.adjust(profile, server.slots, max_rank)
    return profile


def _max_rank(traffic: Traffic, server: ServerConfig) -> int:
    largest = int(traffic.ranks.max(initial=1))
    if server.slots == 0 and len(traffic.ranks):
        raise InputError("slots is 0, so no adapter can run. Give at least 1 slot.")
    if server.max_rank is not None and server.max_rank < largest:
        raise InputError(
            f"max_rank is {server.max_rank}, but an adapter has rank {largest}. Raise max_rank."
        )
    return slot_rank(server.max_rank or largest)


def _run_with_series(run: Run, traffic: Traffic, interval_s: float) -> np.ndarray:
    require_between("series_interval_s", interval_s, 1e-3, 1e9)
    if (traffic.duration_s or 0) / interval_s > MAX_SERIES_ROWS:
        raise InputError(f"The series has over {MAX_SERIES_ROWS:,} rows. Use a longer interval.")
    rows: list[tuple] = []
    is_running = True
    while len(rows) < MAX_SERIES_ROWS:
        time_s = (len(rows) + 1) * interval_s
        if is_running and run.engine.step["end_s"] < time_s:
            is_running = run.advance(pause_s=time_s)
        if time_s > (traffic.duration_s or run.engine.step["end_s"]):
            break
        rows.append(sample(run.engine, time_s))
    run.advance()
    return np.array(rows, SERIES)
