"""The engine's state, as named records that the compiled functions change in place.

Requests and adapters are numbered from 1. Request 0 ends a list; adapter 0 is the base model.
"""

from typing import Any, NamedTuple

import numpy as np

NONE = 0
BASE = 0


def _record(**fields_by_type: str) -> np.dtype:
    fields = [(name, kind) for kind, names in fields_by_type.items() for name in names.split()]
    return np.dtype(fields, align=True)


LIMITS = _record(
    i8="slots cpu_slots blocks block_shift batched_tokens sequences open_requests graph_tokens",
    f8="end_s",
    b1="async_scheduling reserve_whole_sequence finishing_holds_slot",
)

# The profile's terms, with the slots and the rank multiplied in.
COSTS = _record(
    f8="""fixed_s decode_token_s prefill_token_s context_token_s adapter_s adapter_token_s
    small_adapter_s small_token_s small_adapter_token_s
    eager_s waiting_s skipped_s reload_s frontend_s"""
)

# Mechanisms that are switched on. As the engine starts, they are stock vLLM's.
OPTIONS = _record(
    i8="eviction", f8="max_wait_s quantum_s", b1="pins_batch prefetches reorders resident_first"
)

# The step in flight, which runs from start_s to end_s. `misses` are adapters that it must load,
# and `departures` those of the last completed step that it no longer holds.
STEP = _record(
    i8="""number last_completed decode_tokens prefill_tokens prefills_done preempted
    misses departures""",
    f8="start_s end_s load_s stall_s skipped",
    b1="in_flight",
)

SCHEDULER = _record(
    i8="""waiting blocked running decoding context_tokens free_blocks
    active_adapters adapters_on_gpu adapters_on_cpu front_order batch_cursor requests_in_use
    idle_blocks""",
    f8="loader_free_s",
    u4="newest_running prefilling finishing spare_request",
)

TOTALS = _record(
    i8="""arrived turned_away finished preemptions recomputed_tokens disk_loads fewest_free_blocks
    arrived_prompt_tokens arrived_output_tokens finished_prompt_tokens finished_output_tokens""",
    f8="reloads running_s waiting_s adapter_s block_s",
)

# `older` and `newer` link the running list; `next` links a queue, a finishing step or the spares.
# While a request waits or prefills, `generated` and `computed` hold; then `last_step` implies them.
REQUEST = _record(
    f8="arrival_s first_token_s",
    i8="last_step",
    i4="number order prompt_tokens output_tokens generated computed",
    u4="adapter older newer next",
)

# `older` and `newer` link the list of idle adapters in its tier.
ADAPTER = _record(
    u4="first_waiting last_waiting older newer",
    i4="waiting running tier cpu_loads pool_blocks is_refused",
    i8="""idle_after_step loaded_at_step spared_at_step first_arrival
    arrived arrived_before finished finished_tokens""",
    f8="cpu_load_s disk_load_s ttft_sum_s max_ttft_s e2e_sum_s",
)

FINISHED = _record(f8="arrival_s", i4="adapter", f4="ttft_ms tpot_ms e2e_ms")


class Engine(NamedTuple):
    limits: Any
    costs: Any
    options: Any
    step: Any
    scheduler: Any
    totals: Any
    requests: Any
    adapters: Any
    # Two tournament trees over the heads of the adapters' queues: see queue.py.
    queue_heads: Any
    # The first decoding request that ends at each step, by step number modulo the length.
    finishing_at: Any
    # How many decoding requests need a new block, by step number modulo the block size.
    blocks_due: Any
    finished: Any
    # Every arrival to come, by adapter, for clairvoyant eviction.
    all_arrival_s: Any
