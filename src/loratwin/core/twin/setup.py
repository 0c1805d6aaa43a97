"""The fleet's state at time zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loratwin.core.compiled import FEW, kernel
from loratwin.core.errors import InputError
from loratwin.core.profile import EngineSettings, Profile, slot_rank
from loratwin.core.profile.costs import TokenCurve
from loratwin.core.profile.versions import (
    frees_unkeyed_blocks_first,
    has_priorities,
    reports_waiting_adapters,
)
from loratwin.core.twin import idle_adapters, routing, state
from loratwin.core.twin.executor import KNOWN_BATCHES
from loratwin.core.twin.grouped.setup import (
    configure_groups,
    group_arrays,
    longest_request,
    needs_groups,
)
from loratwin.core.twin.routers import RoundRobin, Router
from loratwin.core.twin.routing import Routing
from loratwin.core.twin.server import ServerConfig
from loratwin.core.twin.state import Fleet, view_of
from loratwin.core.twin.waiting_queue import NO_HEAD
from loratwin.core.workload import Traffic
from loratwin.core.workload.requests import BATCH_REQUESTS, MAX_DURATION_S

MAX_CACHED_BLOCKS = 2**27  # in all replicas together
# A run without a duration ends here at the latest, so that an absurd one cannot hang.
_LONGEST_RUN_S = 2.0 * MAX_DURATION_S
_FIRST_LOG_ROWS = 2**21  # pages that are never written take no memory


@dataclass
class Deployed:
    """A server with its defaults filled in, and its mechanisms' changes to the profile."""

    server: ServerConfig
    stock: Profile
    profile: Profile
    is_registered: NDArray[np.bool_]  # for each adapter
    ranks: NDArray[np.int32]  # of those that are
    max_rank: int
    kv_tokens: int
    prefix_caching: bool
    # Priorities need the slower scheduler only to choose whom to preempt.
    may_preempt: bool = True

    @classmethod
    def of(
        cls, profile: Profile, server: ServerConfig, traffic: Traffic, is_registered: NDArray
    ) -> "Deployed":
        ranks = traffic.ranks[is_registered]
        largest = int(ranks[ranks.argmax()]) if len(ranks) else 0
        if server.slots == 0 and largest:
            raise InputError("slots is 0, so no adapter can run. Give at least 1 slot.")
        if server.max_rank is not None and server.max_rank < largest:
            raise InputError(
                f"max_rank is {server.max_rank}, but an adapter has rank {largest}. Raise max_rank."
            )
        if server.slots:
            profile.require_lora()
        if server.by_priority and not has_priorities(profile.engine.vllm_version):
            raise InputError(
                f"The twin has priorities from vLLM 0.32, and this is {profile.engine.vllm_version}"
                ". Leave out the scheduling policy."
            )
        max_rank, adjusted = slot_rank(server.max_rank or largest), profile
        for mechanism in server.mechanisms:
            adjusted = mechanism.adjust(adjusted, server.slots, max_rank)
        caching = server.prefix_caching
        caching = profile.engine.prefix_caching if caching is None else caching
        kv_tokens = adjusted.kv_tokens(server.slots, max_rank)
        if adjusted.memory.has_state:  # its blocks then depend on the caching
            adjusted = adjusted.with_changes(engine={"prefix_caching": caching})
        return cls(server, profile, adjusted, is_registered, ranks, max_rank, kv_tokens, caching)

    @property
    def starts(self) -> bool:
        return self.profile.starts(self.server.slots, self.max_rank, self.server.max_model_len)

    @property
    def cpu_slots(self) -> int:
        given = self.server.cpu_slots
        return max(len(self.ranks), self.server.slots) if given is None else given

    @property
    def blocks(self) -> int:
        """vLLM sets one block aside."""
        if self.is_grouped:
            return self.profile.kv_blocks(self.server.slots, self.max_rank) - 1
        return self.kv_tokens // self.profile.engine.block_tokens - 1

    @cached_property
    def is_grouped(self) -> bool:
        return needs_groups(self.profile) or (self.server.by_priority and self.may_preempt)

    def require_room_for(self, request_tokens: int) -> None:
        room_tokens = longest_request(self.profile, self.blocks, self.prefix_caching)
        max_model_len = self.server.max_model_len or self.profile.engine.max_model_len
        if request_tokens > min(max_model_len, room_tokens):
            raise InputError(
                f"A request of {request_tokens:,} tokens can never fit: max_model_len "
                f"is {max_model_len:,} and the KV cache holds {room_tokens:,}. Shorten the "
                "request, raise max_model_len or use fewer slots."
            )


def _curves_s(servers: Sequence[Deployed]) -> tuple[NDArray, list[range]]:
    """The table of each distinct token curve, end to end, and each server's rows of that."""
    tables, rows_by_profile, end = [], {}, 0
    for profile in (each.profile for each in servers):
        if id(profile) not in rows_by_profile:
            tables.append(_curve_s(profile.physics.curve, profile.engine))
            start, end = end, end + len(tables[-1])
            rows_by_profile[id(profile)] = range(start, end)
    joined = tables[0] if len(tables) == 1 else np.concatenate(tables)
    return joined, [rows_by_profile[id(each.profile)] for each in servers]


@lru_cache(16)
def _curve_s(curve: TokenCurve, engine: EngineSettings) -> NDArray:
    """By the tokens in a step. The last row holds for all later ones."""
    most_tokens = engine.max_batched_tokens if any(curve.ms) else 0
    return curve.ms_at(np.arange(most_tokens + 1), engine.graph_tokens) / 1e3


def new_fleet(servers: Sequence[Deployed], traffic: Traffic) -> Fleet:
    count, adapters = len(servers), len(traffic.ranks)
    mechanisms = [mechanism for each in servers for mechanism in each.server.mechanisms]
    cached_blocks = max(each.blocks * each.prefix_caching for each in servers)
    if count * cached_blocks > MAX_CACHED_BLOCKS:
        raise InputError(
            f"Prefix caching is limited to {MAX_CACHED_BLOCKS:,} KV blocks in all replicas. "
            "Turn it off, or simulate fewer."
        )
    expected_rows = int(1.1 * traffic.expected_requests) + 128
    pool_rows = min(expected_rows, 3 * BATCH_REQUESTS)
    log_rows = min(expected_rows, _FIRST_LOG_ROWS)
    grouped = [each for each in servers if each.is_grouped]
    buckets = _power_of_two_above(
        cached_blocks if grouped else min(cached_blocks // 4, expected_rows)
    )
    by_priority = any(each.server.by_priority for each in servers)
    foreseen = any(mechanism.needs_all_arrivals for mechanism in mechanisms)
    concurrency = min(traffic.concurrency or 0, traffic.expected_requests)
    steps_ahead = max(64, _power_of_two_above(traffic.longest_output_tokens))
    block_tokens = max(each.profile.engine.block_tokens * (not each.is_grouped) for each in servers)
    curves_s, curve_rows = _curves_s(servers)
    fleet = Fleet(
        replicas=np.zeros(count, state.REPLICA),
        adapters=np.zeros((count, 1 + adapters + idle_adapters.ANCHORS), state.ADAPTER),
        adapter_options=np.zeros(
            (count, (1 + adapters) * bool(mechanisms or grouped or by_priority)),
            state.ADAPTER_OPTIONS,
        ),
        queue_heads=np.empty((count, 2, 2 * _power_of_two_above(adapters)), np.int64),
        finishing_at=np.zeros((count, steps_ahead), np.uint32),
        finishing_bits=np.zeros((count, steps_ahead // 64), np.uint64),
        blocks_due=np.zeros((count, 2 * block_tokens + FEW), np.int32),
        known_batches=np.zeros((count, KNOWN_BATCHES), state.KNOWN_BATCH),
        # Every segment has a block, and untouched pages take no memory.
        segments=np.zeros((count, cached_blocks + 2), state.SEGMENT),
        segment_buckets=np.zeros((count, buckets), np.uint32),
        **group_arrays([each.profile for each in grouped], count, cached_blocks, traffic),
        curves_s=curves_s,
        clients=np.zeros(1, state.CLIENTS),
        requests=state.request_pool(pool_rows),
        request_prefixes=np.empty(pool_rows if cached_blocks else 0, state.REQUEST_PREFIX),
        strands=traffic.strands,
        finished=np.empty(log_rows, state.FINISHED),
        finished_replica=np.empty(log_rows if count > 1 else 0, np.int16),
        done_s=np.zeros(_power_of_two_above(concurrency)),
        all_arrival_s=np.empty(foreseen * (expected_rows + adapters + 1)),
    )
    fleet.queue_heads.fill(NO_HEAD)
    fleet.clients["concurrency"] = concurrency
    fleet.replicas["limits"] = [_limits(each, traffic, count > 1) for each in servers]
    fleet.replicas["costs"] = list(map(_costs, servers, curve_rows))
    ranks = traffic.ranks.astype(float)
    for number, each in enumerate(servers):
        load = each.profile.load
        _start_replica(
            fleet.replicas[number:],
            fleet.adapters[number],
            each.is_registered,
            load.from_cpu_ms(ranks),
            load.from_disk_ms(ranks),
            float(each.server.cold_start * load.first_use_ms),
        )
        if each.server.by_priority and traffic.priorities is not None:
            fleet.adapter_options["priority"][number, 1:] = traffic.priorities
        if each.is_grouped:
            configure_groups(view_of(fleet, number), each.profile, traffic)
        for mechanism in each.server.mechanisms:
            mechanism.configure(view_of(fleet, number), each.stock, traffic)
    return fleet


def new_routing(router: Router, weights: NDArray, traffic: Traffic, has_shifts: bool) -> Routing:
    count, rule, rows = weights.shape[1], router.rule(), 1
    rule["has_shifts"] = has_shifts
    if rule["prefix"]:
        keys = len(traffic.strands) * (len(traffic.ranks) + 1)
        rows = _power_of_two_above(min(16 * keys, 2**22 // count, 2**14))
    sent_strands = np.zeros((rows, count), routing.SENT_STRAND)
    return Routing(rule, weights.cumsum(axis=1), np.zeros(count, routing.VIEW), sent_strands)


# With one replica there is nothing to choose, and so nothing to poll or to remember.
NO_ROUTING = Routing(
    RoundRobin().rule(),
    np.ones((1, 1)),
    np.zeros(1, routing.VIEW),
    np.zeros((1, 1), routing.SENT_STRAND),
)


def _limits(deployed: Deployed, traffic: Traffic, is_routed: bool) -> tuple:
    engine = deployed.profile.engine
    limits = {
        "slots": deployed.server.slots,
        "cpu_slots": deployed.cpu_slots,
        "blocks": deployed.blocks,
        "block_shift": engine.block_tokens.bit_length() - 1,
        "cache_tokens": deployed.kv_tokens - engine.block_tokens,
        "batched_tokens": engine.max_batched_tokens,
        "sequences": engine.max_sequences,
        "open_requests": engine.max_open_requests or 2**62,
        "end_s": traffic.duration_s or _LONGEST_RUN_S,
        "async_scheduling": engine.async_scheduling,
        "reserve_whole_sequence": engine.reserve_whole_sequence,
        "finishing_holds_slot": engine.finishing_holds_slot,
        "prefix_caching": deployed.prefix_caching,
        "unkeyed_blocks_first": frees_unkeyed_blocks_first(engine.vllm_version),
        "reports_waiting_adapters": is_routed and reports_waiting_adapters(engine.vllm_version),
        "is_routed": is_routed,
        "by_priority": deployed.server.by_priority,
        "serves_from_s": deployed.server.serves_s[0],
        "serves_until_s": deployed.server.serves_s[1],
    }
    return tuple([limits.get(name, 0) for name in state.LIMITS.names or ()])


def _costs(deployed: Deployed, curve: range) -> tuple:
    profile, server, ranks = deployed.profile, deployed.server, deployed.ranks
    load, mean_rank = profile.load, sum(ranks.tolist()) / max(1, len(ranks))
    # With no spare CPU slot, an adapter evicted from the GPU is dropped from CPU memory too.
    from_disk_ms = (deployed.cpu_slots == server.slots) * load.from_disk_ms(mean_rank)
    reload_s = load.reload_factor * (load.from_cpu_ms(mean_rank) + from_disk_ms) / 1e3
    follow_batch = any(mechanism.kernels_follow_batch for mechanism in server.mechanisms)
    on_cpu = min(len(ranks), deployed.cpu_slots)
    step_costs = _step_costs(profile, server.slots, deployed.max_rank, follow_batch, on_cpu)
    return (*step_costs, reload_s, curve[0], curve[-1])


@lru_cache(1024)
def _step_costs(profile: Profile, *server: Any) -> tuple:
    """A search comes back to the same few servers, with other traffic."""
    free_tokens, frontend_s = profile.prefill_attention.free_tokens, profile.step.frontend_ms / 1e3
    return (*profile.server_costs(*server).values(), free_tokens, frontend_s)


@kernel
def _start_replica(
    replicas: NDArray,
    adapters: NDArray,
    is_registered: NDArray,
    cpu_load_ms: NDArray,
    disk_load_ms: NDArray,
    first_use_ms: float,
) -> None:
    """The first of `replicas`. vLLM activates every adapter as it starts, so both of its caches
    begin with the last ones.
    """
    replica, count = replicas[0], len(is_registered)
    limits, scheduler = replica.limits, replica.scheduler
    replica.kv_cache.free_blocks = replica.totals.fewest_free_blocks = limits.blocks
    replica.options.max_wait_s = scheduler.next_arrival_s = np.inf
    for tier in (idle_adapters.GPU, idle_adapters.CPU):
        anchor = adapters[count + 1 + tier]
        anchor.older = anchor.newer = count + 1 + tier
    for number in range(count, 0, -1):
        adapter = adapters[number]
        adapter.cpu_load_s = cpu_load_ms[number - 1] / 1e3
        adapter.disk_load_s = disk_load_ms[number - 1] / 1e3
        adapter.first_use_s, adapter.idle_after_step = first_use_ms / 1e3, -1
        adapter.tier = idle_adapters.DISK
        if is_registered[number - 1] and scheduler.adapters_on_cpu < limits.cpu_slots:
            has_slot = scheduler.adapters_on_gpu < limits.slots
            adapter.tier = idle_adapters.GPU if has_slot else idle_adapters.CPU
            adapter.older = count + 1 + adapter.tier
            adapter.newer = adapters[adapter.older].newer
            adapters[adapter.older].newer = adapters[adapter.newer].older = number
            scheduler.adapters_on_gpu += has_slot
            scheduler.adapters_on_cpu += 1


def _power_of_two_above(count: int) -> int:
    return 1 << count.bit_length()
