"""Every point at which a what-if mechanism can change the stock engine.

Each returns vLLM's own answer unless `has_hooks`, so a stock run is compiled without them.
"""

from loratwin.core.compiled import inlined
from loratwin.core.twin import idle_adapters, waiting_queue
from loratwin.core.twin.mechanisms import (
    ageing,
    eviction,
    feedback,
    policy,
    pool,
    prefetch,
    resident_first,
)
from loratwin.core.twin.state import NONE, Replica

# The order of admission


@inlined
def accepts(replica: Replica, adapter: int) -> bool:
    return not (replica.has_hooks and replica.adapter_options[adapter].is_refused)


@inlined
def priority(replica: Replica, index: int) -> float:
    """Of a request that joins the waiting queue; the lowest goes first."""
    if not waiting_queue.has_priorities(replica):
        return 0.0
    if replica.limits.by_priority:
        return replica.adapter_options[replica.requests[index].adapter].priority
    if replica.options.admission_policy:
        return policy.of_request(replica, index)
    return float(feedback.level_of(replica, index, replica.requests[index].generated))


@inlined
def next_to_admit(replica: Replica, next_in_line: int) -> int:
    if not reorders(replica):
        return next_in_line
    if replica.options.resident_first:
        return resident_first.first_resident(replica, next_in_line)
    return next_in_line if ageing.may_overtake(replica, next_in_line) else NONE


@inlined
def reorders(replica: Replica) -> bool:
    """If so, time alone can change what is admitted."""
    return replica.has_hooks and replica.options.reorders


# The choice of victim


@inlined
def request_to_displace(replica: Replica) -> int:
    """A running request to preempt before a step is made up, or NONE."""
    if replica.has_hooks and replica.options.quantum_s and replica.scheduler.waiting:
        return feedback.victim(replica)
    return NONE


@inlined
def adapter_to_evict(replica: Replica, tier: int) -> int:
    if replica.has_hooks:
        return eviction.victim(replica, tier)
    return idle_adapters.longest_idle(replica, tier)


# The cost of an adapter, in time and in blocks


@inlined
def load_stall_s(replica: Replica, adapter: int, load_s: float, wanted_since_s: float) -> float:
    if not replica.has_hooks:
        return load_s
    replica.adapter_options[adapter].loaded_at_step = replica.step.number
    if replica.options.prefetches:
        return prefetch.stall_s(replica, load_s, wanted_since_s)
    return load_s


@inlined
def may_reload(replica: Replica) -> bool:
    return not (replica.has_hooks and replica.options.pins_batch)


@inlined
def adapter_blocks(replica: Replica, index: int) -> int:
    """The KV blocks that a waiting request's adapter would take."""
    return pool.blocks_to_pin(replica, index) if replica.has_hooks else 0


@inlined
def count_adapter_blocks(replica: Replica, adapter: int, pinned: int, idle: int) -> None:
    """Called as an adapter's share of the GPU changes, each by +1, 0 or -1."""
    if replica.has_hooks:
        pool.count_blocks(replica, adapter, pinned, idle)


@inlined
def after_step(replica: Replica) -> None:
    if replica.has_hooks:
        pool.reclaim(replica)
