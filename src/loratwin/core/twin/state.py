"""The twin's state, as named records that the compiled functions change in place.

Requests, segments and adapters are numbered from 1. Request or segment 0 ends a list, and adapter 0
is the base model.
"""

from typing import Any, NamedTuple

import numpy as np

from loratwin.core.compiled import pasted
from loratwin.core.profile import EngineSettings, StepCosts
from loratwin.core.profile.costs import NO_PHYSICS
from loratwin.core.profile.step_time import server_costs

NONE = 0
BASE = 0
NOT_YET = -1.0  # as `first_token_s`


def _record(**fields_by_type: str) -> np.dtype:
    fields = [(name, kind) for kind, names in fields_by_type.items() for name in names.split()]
    return np.dtype(fields, align=True)


LIMITS = _record(
    i8="""slots cpu_slots blocks block_shift cache_tokens batched_tokens sequences open_requests
    groups hit_unit_tokens draft_tokens lookahead_tokens""",
    f8="end_s serves_from_s serves_until_s",
    b1="""async_scheduling reserve_whole_sequence finishing_holds_slot
    prefix_caching unkeyed_blocks_first reports_waiting_adapters is_routed
    aligns_chunks keeps_more_checkpoints defers_copies by_priority goes_on_after_own_preemption""",
)

# What `step_time` takes, and the costs outside it.
_ANY_ENGINE = EngineSettings.model_construct()
_STEP_COSTS = server_costs(vars(StepCosts(base_ms=1)), NO_PHYSICS, _ANY_ENGINE, 0, 0)
COSTS = np.dtype(
    [(name, "b1" if isinstance(value, bool) else "f8") for name, value in _STEP_COSTS.items()]
    + [("free_context_tokens", "i8"), ("frontend_s", "f8"), ("reload_s", "f8")]
    + [("curve_start", "i8"), ("curve_end", "i8")],
    align=True,
)

# Mechanisms that are switched on. All zero is stock vLLM. A policy is the address of a function.
OPTIONS = _record(
    i8="eviction idle_blocks admission_policy eviction_policy",
    f8="max_wait_s quantum_s loader_free_s",
    b1="pins_batch prefetches reorders resident_first",
)

# What a policy is told of a request and its adapter: see docs/extending.md.
CANDIDATE = _record(
    f8="now_s",
    i8="""adapter rank arrived waiting running idle_steps resident_steps
    prompt_tokens output_tokens generated""",
    b1="is_on_gpu",
)

# The step in flight, which runs from start_s to end_s. `misses` are adapters that it must load,
# and `departures` those of the last completed step that it no longer holds. Before `quiet_until_s`
# the batch only decodes on, so a router has no need to advance the replica. The host is busy for
# `host_s` of it, and the GPU waits `gpu_idle_s` if that is longer than its own work.
STEP = _record(
    i8="""number last_completed decode_tokens prefill_tokens prefills_done preempted
    misses departures last_decodes calm_steps""",
    f8="""start_s end_s quiet_until_s load_s stall_s host_s gpu_idle_s skipped prefill_pairs
    gained_tokens checked_tokens""",
    b1="in_flight",
)

# `blocked` requests wait for an adapter that is not in the batch. The inbox holds requests that
# were submitted, and that the scheduler has not seen yet. It can see the first of them at
# `next_arrival_s`.
SCHEDULER = _record(
    i8="""waiting blocked blocked_adapters running decoding context_tokens
    active_adapters adapters_on_gpu adapters_on_cpu front_order""",
    f8="frontend_free_s next_arrival_s",
    u4="newest_running prefilling finishing newcomer first_in_inbox last_in_inbox",
)

# `queued_blocks` is the length of the free queue when it was last settled: see prefix_cache.py.
KV_CACHE = _record(i8="free_blocks queued_blocks", u4="segments_in_use spare_segment")

TOTALS = _record(
    i8="""submitted arrived turned_away finished preemptions recomputed_tokens disk_loads
    arrived_prompt_tokens arrived_output_tokens finished_prompt_tokens finished_output_tokens
    looked_up_tokens hit_tokens fewest_free_blocks""",
    f8="reloads running_s waiting_s adapter_s block_s",
)

REPLICA = np.dtype(
    [
        ("limits", LIMITS),
        ("costs", COSTS),
        ("options", OPTIONS),
        ("candidate", CANDIDATE),
        ("step", STEP),
        ("scheduler", SCHEDULER),
        ("kv_cache", KV_CACHE),
        ("totals", TOTALS),
    ],
    align=True,
)

# `older` and `newer` link the running list; `next` links a queue, a finishing step or the spares.
# While a request waits or prefills, `generated` and `computed` hold; then `last_step` implies them.
# In the inbox, `first_token_s` is when it reaches the scheduler.
REQUEST = _record(
    f8="arrival_s first_token_s",
    i8="last_step",
    i4="number order prompt_tokens output_tokens generated computed",
    u4="adapter older newer next",
)


def request_pool(rows: int) -> np.ndarray:
    """Room for open requests, each in one line of the CPU's cache."""
    size = REQUEST.itemsize
    memory = np.empty((rows + 1) * size, np.uint8)
    start = -memory.ctypes.data % size
    memory[start : start + size] = 0  # request 0 ends every list
    return np.ndarray(rows, REQUEST, memory, start)


# Beside each request, with prefix caching: what it shares, the last segment that it holds, and its
# computed tokens when it was last admitted, when its prefill ended and when it was preempted.
REQUEST_PREFIX = _record(
    i4="strand shared_tokens hit_tokens prefilled_tokens lost_tokens", u4="segment"
)

# `older` and `newer` link the list of idle adapters in its tier.
ADAPTER = _record(
    u4="first_waiting last_waiting older newer",
    i4="waiting running tier cpu_loads arrived finished",
    f8="first_use_s ttft_sum_s max_ttft_s e2e_sum_s cpu_load_s disk_load_s",
    i8="finished_tokens idle_after_step",
)
# Beside each adapter, for mechanisms, speculation and priorities.
ADAPTER_OPTIONS = _record(
    i8="loaded_at_step spared_at_step first_arrival arrived_before pool_blocks rank",
    f8="gain checked_tokens priority",
    b1="is_refused",
)

# A run of cached blocks, from `start` to `end` of a sequence: see prefix_cache.py.
SEGMENT = _record(
    i8="key gap",
    i4="start end references",
    u4="parent older newer next_in_bucket next_copy previous_copy",
    b1="is_lowest",
)

# The next four are for `grouped/`. A group's `hit_blocks` are those that a hit needs at its end.
FULL, WINDOW, STATE = 0, 1, 2
GROUP = _record(i8="kind block_tokens window_tokens hit_blocks most_blocks")

# A running request. Its step in flight computes `in_flight` tokens and gives it `coming` ones. It
# next gains or loses a block once it has computed `busy_at`. A speculating request carries over its
# `credit`, the fraction of a token. `junction` is where its prompt leaves an earlier one. Its
# chunk in the latest step is `prefilled` or `decoded`.
RUNNING = _record(
    f8="credit gain checked_tokens",
    i4="computed left in_flight coming busy_at junction row prefilled decoded",
    u4="request",
    b1="is_decoding",
)

# The places of one request's table in one group: blocks before `first` are gone but for `resume`,
# and those before `published` have a key if they should.
TABLE = _record(i4="first end published resume last_keyed")

# A block with a key. `place` tells its group and its place in the sequence. A finished request's
# last state has a `turn`, and perhaps the key and place of the earlier state that it began from.
BLOCK = _record(
    i8="key place published_at_step earlier_key earlier_place",
    i4="references turn",
    u4="older newer next_in_bucket",
)

# `step_time.batch_times` of a batch that only decodes, under a key made of its size and adapters.
KNOWN_BATCH = _record(i8="key", f8="gpu_s host_s")

FINISHED = _record(f8="arrival_s", i4="adapter", f4="ttft_ms tpot_ms e2e_ms")

# What all replicas share. `concurrency` is 0 in an open loop.
CLIENTS = _record(
    i8="cursor sent done finished concurrency requests_in_use",
    f8="last_sent_s",
    u4="spare_request",
    b1="has_stopped",
)


class Fleet(NamedTuple):
    """Everything that a run changes. The first arrays have a row for each replica."""

    replicas: Any
    adapters: Any
    adapter_options: Any
    # Two tournament trees over the heads of the adapters' queues: see waiting_queue.py.
    queue_heads: Any
    # The first decoding request that ends at each step, by step number modulo the length.
    finishing_at: Any
    finishing_bits: Any  # one for each of those steps, set if it may have a request
    # How many decoding requests need a new block, by step number modulo the block size. The counts
    # are there twice in a row, so that a stretch of them need not wrap around.
    blocks_due: Any
    known_batches: Any
    segments: Any
    segment_buckets: Any
    groups: Any
    running: Any  # the oldest first
    tables: Any  # by a running request's row, and group
    table_blocks: Any  # the same, by place and group
    blocks: Any

    # The profiles' token curves, one after another: seconds by the tokens in a step.
    curves_s: Any
    clients: Any
    requests: Any
    request_prefixes: Any
    strands: Any
    finished: Any
    finished_replica: Any
    # When the latest requests were done, by their count modulo the length, in a closed loop.
    done_s: Any
    # Every arrival to come, by adapter, for clairvoyant eviction.
    all_arrival_s: Any


class Replica(NamedTuple):
    """One server's view of the fleet."""

    number: int
    has_hooks: bool
    limits: Any
    costs: Any
    options: Any
    candidate: Any
    step: Any
    scheduler: Any
    kv_cache: Any
    totals: Any
    adapters: Any
    adapter_options: Any
    queue_heads: Any
    finishing_at: Any
    finishing_bits: Any
    blocks_due: Any
    known_batches: Any
    segments: Any
    segment_buckets: Any
    groups: Any
    running: Any
    tables: Any
    table_blocks: Any
    blocks: Any
    curves_s: Any
    clients: Any
    requests: Any
    request_prefixes: Any
    strands: Any
    finished: Any
    finished_replica: Any
    done_s: Any
    all_arrival_s: Any


def view_of(fleet: Fleet, number: int, has_hooks: bool = True) -> Replica:
    state = fleet.replicas[number]
    return Replica(
        number,
        has_hooks,
        state["limits"],
        state["costs"],
        state["options"],
        state["candidate"],
        state["step"],
        state["scheduler"],
        state["kv_cache"],
        state["totals"],
        fleet.adapters[number],
        fleet.adapter_options[number],
        fleet.queue_heads[number],
        fleet.finishing_at[number],
        fleet.finishing_bits[number],
        fleet.blocks_due[number],
        fleet.known_batches[number],
        fleet.segments[number],
        fleet.segment_buckets[number],
        fleet.groups[number],
        fleet.running[number],
        fleet.tables[number],
        fleet.table_blocks[number],
        fleet.blocks[number],
        fleet.curves_s,
        fleet.clients[0],
        fleet.requests,
        fleet.request_prefixes,
        fleet.strands,
        fleet.finished,
        fleet.finished_replica,
        fleet.done_s,
        fleet.all_arrival_s,
    )


replica_of = pasted(view_of)  # the same, within a kernel
