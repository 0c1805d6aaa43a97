"""The waiting queue.

vLLM keeps one list and skips requests whose adapter can get no slot. Here each adapter has its own
FIFO, and a tournament tree finds the head that vLLM would reach first, so skipping is free. One
tree holds the adapters that have a slot, and the other those that would need one.
"""

import numpy as np

from loratwin.compiled import inlined
from loratwin.twin.mechanisms.levels import level_of
from loratwin.twin.state import BASE, NONE, Engine

HAS_SLOT, NEEDS_SLOT = 0, 1
# An entry of a tree packs a request's place in the queue above its adapter's number.
NO_HEAD = np.iinfo(np.int64).max
_ADAPTER_BITS = 24
_LEVEL_SHIFT = 27  # above every request's number


@inlined
def push_back(engine: Engine, index: int) -> None:
    _insert(engine, index, engine.requests[index].number)


@inlined
def push_front(engine: Engine, index: int) -> None:
    engine.scheduler.front_order -= 1
    _insert(engine, index, engine.scheduler.front_order)


@inlined
def first_of(engine: Engine, side: int) -> int:
    return _request_of(engine, engine.queue_heads[side, 1])


@inlined
def earlier(engine: Engine, one: int, other: int) -> int:
    """Of two waiting requests, either of which may be NONE."""
    if one == NONE or other == NONE:
        return max(one, other)
    return one if engine.requests[one].order <= engine.requests[other].order else other


@inlined
def next_in_line(engine: Engine) -> int:
    """The first waiting request whose adapter has a slot or can get one."""
    entry = engine.queue_heads[HAS_SLOT, 1]
    if engine.scheduler.active_adapters < engine.limits.slots:
        entry = min(entry, engine.queue_heads[NEEDS_SLOT, 1])
    return _request_of(engine, entry)


@inlined
def remove(engine: Engine, index: int) -> None:
    """Take out a request that is the first of its adapter."""
    request = engine.requests[index]
    engine.adapters[request.adapter].first_waiting = request.next
    _count(engine, request.adapter, -1)
    _post_head(engine, request.adapter)


@inlined
def change_side(engine: Engine, number: int) -> None:
    """Move an adapter's queue to the other tree, after it has gained or lost its slot."""
    waiting = engine.adapters[number].waiting
    if waiting:
        side = _side(engine, number)
        engine.scheduler.blocked += waiting if side == NEEDS_SLOT else -waiting
        _set_leaf(engine, 1 - side, number, NO_HEAD)
        _post_head(engine, number)


@inlined
def count_skipped(engine: Engine, stopped_at: int) -> float:
    """How many requests vLLM's scan passed over before it reached `stopped_at`, or the end.

    A scan that stopped is estimated, taking the blocked requests to have arrived evenly.
    """
    blocked = engine.scheduler.blocked
    if blocked == 0 or engine.scheduler.active_adapters < engine.limits.slots:
        return 0.0
    if stopped_at == NONE:
        return float(blocked)
    oldest = engine.requests[first_of(engine, NEEDS_SLOT)].number
    passed = max(0, engine.requests[stopped_at].number - oldest)
    return blocked * passed / (engine.totals.arrived - oldest)


@inlined
def _insert(engine: Engine, index: int, order: int) -> None:
    requests, request = engine.requests, engine.requests[index]
    adapter = engine.adapters[request.adapter]
    if engine.options.quantum_s:
        order += level_of(engine, index, request.generated) << _LEVEL_SHIFT
    request.order = order
    _count(engine, request.adapter, 1)
    if adapter.first_waiting == NONE or order < requests[adapter.first_waiting].order:
        request.next, adapter.first_waiting = adapter.first_waiting, index
        _post_head(engine, request.adapter)
    else:
        before = adapter.last_waiting
        if order < requests[before].order:  # only with levels
            before = adapter.first_waiting
            while requests[requests[before].next].order < order:
                before = requests[before].next
        request.next, requests[before].next = requests[before].next, index
    if request.next == NONE:
        adapter.last_waiting = index


@inlined
def _side(engine: Engine, number: int) -> int:
    return int((engine.adapters[number].running == 0) & (number != BASE))


@inlined
def _count(engine: Engine, number: int, change: int) -> None:
    engine.adapters[number].waiting += change
    engine.scheduler.waiting += change
    engine.scheduler.blocked += change * _side(engine, number)


@inlined
def _request_of(engine: Engine, entry: int) -> int:
    if entry == NO_HEAD:
        return np.uint32(NONE)  # type: ignore[return-value]
    return engine.adapters[entry & (2**_ADAPTER_BITS - 1)].first_waiting


@inlined
def _post_head(engine: Engine, number: int) -> None:
    head = engine.adapters[number].first_waiting
    entry = (engine.requests[head].order << _ADAPTER_BITS) | number
    _set_leaf(engine, _side(engine, number), number, NO_HEAD if head == NONE else entry)


@inlined
def _set_leaf(engine: Engine, side: int, number: int, entry: int) -> None:
    tree, one = engine.queue_heads[side], np.uint64(1)
    node = np.uint64(len(tree) // 2 + number)
    while node > one:
        tree[node] = entry
        entry = min(entry, tree[node ^ one])
        node >>= one
    tree[1] = entry
