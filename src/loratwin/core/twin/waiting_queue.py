"""The waiting queue.

vLLM keeps one list and skips requests whose adapter can get no slot. Here each adapter has its own
FIFO, and a tournament tree finds the head that vLLM would reach first, so skipping is free. One
tree holds the adapters that have a slot, and the other those that would need one. Most requests
are admitted at once, so the newest is filed only if it still waits after a step is made up.
"""

import numpy as np

from loratwin.core.compiled import inlined, prefetch_record
from loratwin.core.twin.state import BASE, NONE, Replica

HAS_SLOT, NEEDS_SLOT = 0, 1
# An entry of a tree packs a request's place in the queue above its adapter's number.
NO_HEAD = np.iinfo(np.int64).max
_ADAPTER_BITS = 24
_ADAPTER_MASK = 2**_ADAPTER_BITS - 1


@inlined
def push_back(replica: Replica, index: int, priority: float) -> None:
    request, scheduler = replica.requests[index], replica.scheduler
    request.order = _order_of(priority) if has_priorities(replica) else request.number
    scheduler.waiting += 1
    # Mechanisms, and the router in a closed loop, may read the queue before the step is made up.
    if not (replica.has_hooks or replica.clients.concurrency):
        index, scheduler.newcomer = scheduler.newcomer, index
    if index != NONE:
        _insert(replica, index)


@inlined
def push_front(replica: Replica, index: int, priority: float) -> None:
    request, scheduler = replica.requests[index], replica.scheduler
    scheduler.front_order -= 1
    scheduler.waiting += 1
    request.order = _order_of(priority) if has_priorities(replica) else scheduler.front_order
    _insert(replica, index)


@inlined
def has_priorities(replica: Replica) -> bool:
    """If so, the lowest goes first, and equals in order of arrival."""
    options = replica.options
    return replica.has_hooks and (
        replica.limits.by_priority or options.quantum_s > 0 or options.admission_policy != 0
    )


@inlined
def file_newcomer(replica: Replica) -> None:
    if replica.scheduler.newcomer != NONE:
        _insert(replica, replica.scheduler.newcomer)
        replica.scheduler.newcomer = NONE


@inlined
def first_of(replica: Replica, side: int) -> int:
    return _request_of(replica, _first_entry(replica, side))


@inlined
def earlier(replica: Replica, one: int, other: int) -> int:
    """Of two waiting requests, either of which may be NONE."""
    if one == NONE or other == NONE:
        return max(one, other)
    return other if _is_before(replica, other, one) else one


@inlined
def next_in_line(replica: Replica) -> int:
    """The first waiting request whose adapter has a slot or can get one."""
    scheduler, newcomer = replica.scheduler, replica.scheduler.newcomer
    has_free_slot = scheduler.active_adapters < replica.limits.slots
    if scheduler.waiting > (newcomer != NONE):
        entry = _first_entry(replica, HAS_SLOT)
        if has_free_slot:
            entry = _first(replica, entry, _first_entry(replica, NEEDS_SLOT))
        if entry != NO_HEAD:
            return _request_of(replica, entry)
    may_run = has_free_slot or _side(replica, replica.requests[newcomer].adapter) == HAS_SLOT
    return newcomer if may_run else NONE


@inlined
def remove(replica: Replica, index: int) -> None:
    """Take out a request that is the first of its adapter."""
    replica.scheduler.waiting -= 1
    if index == replica.scheduler.newcomer:
        replica.scheduler.newcomer = NONE
        return
    number, head = replica.requests[index].adapter, replica.requests[index].next
    side = _side(replica, number)
    replica.adapters[number].first_waiting = head
    _count(replica, number, side, -1)
    if head == NONE:
        _set_leaf(replica, side, number, NO_HEAD)
        return
    # A long queue is far larger than the CPU's cache, and the next removal reads this one.
    prefetch_record(replica.requests[replica.requests[head].next])
    _set_leaf(replica, side, number, _entry(replica.requests[head].order, number))


@inlined
def change_side(replica: Replica, number: int) -> None:
    """Move an adapter's queue to the other tree, after it has gained or lost its slot."""
    waiting = replica.adapters[number].waiting
    if waiting:
        side = _side(replica, number)
        change = 1 if side == NEEDS_SLOT else -1
        replica.scheduler.blocked += change * waiting
        replica.scheduler.blocked_adapters += change
        _set_leaf(replica, 1 - side, number, NO_HEAD)
        head = replica.requests[replica.adapters[number].first_waiting]
        _set_leaf(replica, side, number, _entry(head.order, number))


@inlined
def count_skipped(replica: Replica, stopped_at: int) -> float:
    """How many requests vLLM's scan passed over before it reached `stopped_at`, or the end.

    A scan that stopped is estimated, taking the blocked requests to have arrived evenly.
    """
    blocked = replica.scheduler.blocked
    if blocked == 0 or replica.scheduler.active_adapters < replica.limits.slots:
        return 0.0
    if stopped_at == NONE:
        return float(blocked)
    oldest = replica.requests[first_of(replica, NEEDS_SLOT)].number
    passed = max(0, replica.requests[stopped_at].number - oldest)
    return blocked * passed / (replica.totals.arrived - oldest)


@inlined
def _insert(replica: Replica, index: int) -> None:
    requests, request = replica.requests, replica.requests[index]
    number, order = request.adapter, request.order
    adapter, side = replica.adapters[number], _side(replica, number)
    _count(replica, number, side, 1)
    if adapter.first_waiting == NONE or _is_before(replica, index, adapter.first_waiting):
        request.next, adapter.first_waiting = adapter.first_waiting, index
        _set_leaf(replica, side, number, _entry(order, number))
    else:
        before = adapter.last_waiting
        if _is_before(replica, index, before):  # only with priorities
            before = adapter.first_waiting
            while _is_before(replica, requests[before].next, index):
                before = requests[before].next
        request.next, requests[before].next = requests[before].next, index
    if request.next == NONE:
        adapter.last_waiting = index


@inlined
def _order_of(priority: float) -> int:
    """The bits of a 32-bit float, as a whole number that sorts as it does."""
    bits = np.float32(priority + 0.0).view(np.int32)
    return int(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _is_before(replica: Replica, one: int, other: int) -> bool:
    first, second = replica.requests[one], replica.requests[other]
    if replica.has_hooks and first.order == second.order:
        return first.number < second.number
    return first.order < second.order


@inlined
def _first(replica: Replica, one: int, other: int) -> int:
    """Of two entries."""
    if replica.has_hooks and one != NO_HEAD and one >> _ADAPTER_BITS == other >> _ADAPTER_BITS:
        heads = _request_of(replica, one), _request_of(replica, other)
        return one if _is_before(replica, heads[0], heads[1]) else other
    return min(one, other)


@inlined
def _side(replica: Replica, number: int) -> int:
    return int((replica.adapters[number].running == 0) & (number != BASE))


@inlined
def _count(replica: Replica, number: int, side: int, change: int) -> None:
    adapter, scheduler = replica.adapters[number], replica.scheduler
    blocked_change = change * side
    scheduler.blocked_adapters += blocked_change * (adapter.waiting == (change < 0))
    adapter.waiting += change
    scheduler.blocked += blocked_change


@inlined
def _request_of(replica: Replica, entry: int) -> int:
    if entry == NO_HEAD:
        return NONE
    return replica.adapters[entry & _ADAPTER_MASK].first_waiting


@inlined
def _entry(order: int, number: int) -> int:
    return (order << _ADAPTER_BITS) | number


@inlined
def _first_entry(replica: Replica, side: int) -> int:
    return _first(replica, replica.queue_heads[side][0], replica.queue_heads[side][1])


@inlined
def _set_leaf(replica: Replica, side: int, number: int, entry: int) -> None:
    tree = replica.queue_heads[side]
    node = len(tree) // 2 + number
    # A tree often has one entry, which then waits in place 0, outside the tree.
    if tree[0] & _ADAPTER_MASK == number or min(tree[0], tree[node]) == NO_HEAD:
        tree[0] = entry
        return
    while node > 1:
        tree[node] = entry
        entry = _first(replica, entry, tree[node ^ 1])
        node >>= 1
    tree[1] = entry
