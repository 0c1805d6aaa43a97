"""The outer loop: clients send requests, a router picks a replica for each, and replicas advance.

One server is a fleet of one. Replicas advance only when the router or the clients must see them.
"""

import math

import numpy as np

from loratwin.core.compiled import as_spans, inlined, kernel
from loratwin.core.twin import routing
from loratwin.core.twin.replica import IDLE, REACHED_COUNT, advance, next_event_s, submit
from loratwin.core.twin.routing import Routing
from loratwin.core.twin.state import Fleet, replica_of
from loratwin.core.workload.requests import Arrivals

ENDED, PAUSED, NEEDS_REQUESTS = 0, 1, 2
NEVER = 2**62
# Submitted at once for each replica, if the router need not see them. Few stay in the CPU's cache.
_SENT_AHEAD = 64


@kernel
def run_stock(
    fleet: Fleet, router: Routing, arrivals: Arrivals, pause_s: float, pause_step: int
) -> int:
    return _run(as_spans(fleet), as_spans(router), as_spans(arrivals), pause_s, pause_step, False)


@kernel
def run_with_hooks(
    fleet: Fleet, router: Routing, arrivals: Arrivals, pause_s: float, pause_step: int
) -> int:
    return _run(as_spans(fleet), as_spans(router), as_spans(arrivals), pause_s, pause_step, True)


@inlined
def _run(
    fleet: Fleet, router: Routing, arrivals: Arrivals, pause_s: float, pause_step: int, hooks: bool
) -> int:
    """Run to the end, or to either pause. A later call carries on from there."""
    clients = fleet.clients[0]
    while True:
        first, last, until_done, until_s = 0, len(fleet.replicas), NEVER, math.inf
        if not clients.has_stopped:
            if clients.cursor == len(arrivals.arrival_s):
                return NEEDS_REQUESTS
            if clients.concurrency and clients.sent - clients.done >= clients.concurrency:
                # Until one is done, replicas take turns in the order of time.
                first, until_s = _earliest_replica(fleet)
                last, until_done = first + 1, clients.done + 1
            else:
                until_s = routing.view_needed_at_s(router, _next_sent_s(fleet, arrivals))
            if clients.concurrency and _is_past_the_end(fleet, arrivals, first, until_done):
                clients.has_stopped = True
                continue

        is_idle, reached_done = True, False
        for number in range(first, last):
            is_for_router = until_done == NEVER and until_s < pause_s
            if is_for_router and fleet.replicas[number].step.quiet_until_s > until_s:
                continue
            replica = replica_of(fleet, number, hooks)
            reason = advance(replica, min(until_s, pause_s), pause_step, until_done)
            reached_done = clients.done >= until_done
            if reason == REACHED_COUNT and replica.step.number >= pause_step:
                return PAUSED
            is_idle &= reason == IDLE
        if clients.has_stopped and is_idle:
            return ENDED
        if pause_s < math.inf and pause_s <= until_s and not reached_done:
            return PAUSED
        if until_done == NEVER:
            _send(fleet, router, arrivals, until_s)


@inlined
def _send(fleet: Fleet, router: Routing, arrivals: Arrivals, viewed_s: float) -> None:
    """Submit the next request, and those after it for which the router's view will do."""
    clients, count, kind = fleet.clients[0], len(fleet.replicas), router.rule[0].kind
    routing.refresh(router, fleet, viewed_s)
    is_alone = kind == routing.LEAST_LOADED or (
        router.rule[0].has_shifts and kind != routing.SCORERS
    )
    most = 1 if clients.concurrency or is_alone else _SENT_AHEAD * count
    for _ in range(min(most, len(arrivals.arrival_s) - clients.cursor)):
        sent_s = _next_sent_s(fleet, arrivals)
        if kind == routing.SCORERS and routing.view_needed_at_s(router, sent_s) > viewed_s:
            return
        row = clients.cursor
        number = routing.choose(router, fleet, arrivals, row) if count > 1 else 0
        submit(replica_of(fleet, number, False), arrivals, row, sent_s)
        clients.cursor += 1
        clients.sent += 1
        clients.last_sent_s = sent_s


@inlined
def _next_sent_s(fleet: Fleet, arrivals: Arrivals) -> float:
    """In a closed loop, a request also waits until the one `concurrency` places before is done."""
    clients = fleet.clients[0]
    arrival_s = arrivals.arrival_s[clients.cursor]
    if clients.concurrency == 0 or clients.sent < clients.concurrency:
        return arrival_s
    done_s = fleet.done_s[(clients.sent - clients.concurrency) & (len(fleet.done_s) - 1)]
    return max(arrival_s, clients.last_sent_s, done_s)


@inlined
def _earliest_replica(fleet: Fleet) -> tuple[int, float]:
    """The replica with the earliest event, and how far it can run before any other has one."""
    earliest, earliest_s, second_s = 0, math.inf, math.inf
    for number in range(len(fleet.replicas)):
        event_s = next_event_s(replica_of(fleet, number, False))
        second_s = min(second_s, max(event_s, earliest_s))
        if event_s < earliest_s:
            earliest, earliest_s = number, event_s
    return earliest, max(second_s, np.nextafter(earliest_s, math.inf))


@inlined
def _is_past_the_end(fleet: Fleet, arrivals: Arrivals, earliest: int, until_done: int) -> bool:
    replica = replica_of(fleet, earliest, False)
    if until_done == NEVER:
        return _next_sent_s(fleet, arrivals) >= replica.limits.end_s
    return next_event_s(replica) > replica.limits.end_s
