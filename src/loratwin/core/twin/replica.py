"""One vLLM server: submit requests to it, advance it to a time, and read its load.

`advance` is the engine's loop: receive, schedule, run, hand out tokens.
"""

import math

from loratwin.core.compiled import inlined
from loratwin.core.twin import batch, hooks, waiting_queue
from loratwin.core.twin.clients import new_record, record_finished, retire_record, tell_client
from loratwin.core.twin.executor import run_step
from loratwin.core.twin.grouped import steps
from loratwin.core.twin.scheduler import schedule_step
from loratwin.core.twin.state import NONE, NOT_YET, Replica
from loratwin.core.workload import BASE_MODEL
from loratwin.core.workload.requests import Arrivals

IDLE, REACHED_TIME, REACHED_COUNT = 0, 1, 2


@inlined
def submit(replica: Replica, arrivals: Arrivals, row: int, sent_s: float) -> None:
    """Hand over a request, which must not be sent before the time last advanced to."""
    scheduler, index = replica.scheduler, new_record(replica)
    request = replica.requests[index]
    request.arrival_s, request.adapter = sent_s, arrivals.adapter[row] - BASE_MODEL
    request.prompt_tokens = arrivals.prompt_tokens[row]
    request.output_tokens = arrivals.output_tokens[row]
    request.generated = request.computed = 0
    if replica.limits.prefix_caching:
        prefix = replica.request_prefixes[index]
        prefix.strand = prefix.shared_tokens = prefix.lost_tokens = 0
        if len(arrivals.strand):
            prefix.strand, prefix.shared_tokens = arrivals.strand[row], arrivals.shared_tokens[row]
    # vLLM 0.8 loads a tokenizer at each adapter's first request, and serves nothing else meanwhile.
    adapter, costs = replica.adapters[request.adapter], replica.costs
    if adapter.first_use_s or costs.has_host_work:
        begun_s = max(scheduler.frontend_free_s, sent_s) + adapter.first_use_s
        intake_s = costs.intake_s + costs.intake_token_s * request.prompt_tokens
        scheduler.frontend_free_s, adapter.first_use_s = begun_s + intake_s, 0
    request.first_token_s, request.next = max(scheduler.frontend_free_s, sent_s), NONE
    if scheduler.first_in_inbox == NONE:
        scheduler.first_in_inbox, scheduler.next_arrival_s = index, request.first_token_s
    else:
        replica.requests[scheduler.last_in_inbox].next = index
    scheduler.last_in_inbox = index
    replica.totals.submitted += 1
    replica.step.quiet_until_s = min(replica.step.quiet_until_s, sent_s)


@inlined
def advance(replica: Replica, until_s: float, until_step: int, until_done: int) -> int:
    """Run every step that starts before `until_s`, which leaves the last one in flight.

    Every request sent before `until_s` must have been submitted. It stops sooner once step
    `until_step` is in flight, or the clients count `until_done` requests as done.
    """
    step, scheduler, limits = replica.step, replica.scheduler, replica.limits
    while step.end_s < until_s:
        has_ended = step.end_s > limits.end_s
        if step.in_flight and not has_ended:
            has_finished = _complete_step(replica)
            if has_finished and replica.clients.done >= until_done:
                return REACHED_COUNT
        seen_s = step.start_s if limits.async_scheduling else step.end_s
        if has_ended or scheduler.next_arrival_s <= seen_s:
            _receive(replica, math.inf if has_ended else seen_s)
            if replica.clients.done >= until_done:  # a client that is turned away sends its next
                return REACHED_COUNT
            if has_ended:
                return IDLE
        if scheduler.running + scheduler.waiting == 0:
            if scheduler.next_arrival_s >= until_s:
                step.quiet_until_s = scheduler.next_arrival_s
                return IDLE if scheduler.next_arrival_s == math.inf else REACHED_TIME
            step.start_s = step.end_s = max(step.end_s, scheduler.next_arrival_s)
            continue
        schedule_step(replica)
        run_step(replica, until_s, until_step)
        hooks.after_step(replica)
        if step.number >= until_step:
            return REACHED_COUNT
    return REACHED_TIME


@inlined
def next_event_s(replica: Replica) -> float:
    """Nothing changes before this time, unless a request is submitted."""
    scheduler = replica.scheduler
    if scheduler.running + scheduler.waiting:
        return replica.step.end_s
    return max(replica.step.end_s, scheduler.next_arrival_s)


@inlined
def open_requests(replica: Replica) -> int:
    totals = replica.totals
    return totals.submitted - totals.finished - totals.turned_away


@inlined
def _receive(replica: Replica, until_s: float) -> None:
    """Move requests from the inbox to the waiting queue."""
    scheduler, totals = replica.scheduler, replica.totals
    while scheduler.first_in_inbox != NONE:
        index = scheduler.first_in_inbox
        request = replica.requests[index]
        ready_s = scheduler.next_arrival_s = request.first_token_s
        if ready_s > until_s:
            return
        scheduler.first_in_inbox = request.next
        request.number, request.first_token_s = totals.arrived, NOT_YET
        replica.adapters[request.adapter].arrived += 1
        totals.arrived += 1
        totals.arrived_prompt_tokens += request.prompt_tokens
        totals.arrived_output_tokens += request.output_tokens
        has_room = scheduler.waiting + scheduler.running < replica.limits.open_requests
        if has_room and hooks.accepts(replica, request.adapter):
            waiting_queue.push_back(replica, index, hooks.priority(replica, index))
        else:
            totals.turned_away += 1
            tell_client(replica, ready_s)
            request.output_tokens = 0  # so that it does not count as open
            retire_record(replica, index)
    scheduler.next_arrival_s = math.inf


@inlined
def _complete_step(replica: Replica) -> bool:
    """Hand out the tokens, and say if a request finished. Under async it leaves a step late."""
    step = replica.step
    step.in_flight, step.last_completed = False, step.number
    if steps.is_grouped(replica):
        return steps.complete(replica)
    if step.prefills_done:
        _note_first_tokens(replica)
    if replica.limits.async_scheduling:
        batch.release_finished(replica)
    index = batch.take_finishing(replica)
    if index == NONE:
        return False
    while index != NONE:
        batch.finish(replica, index)
        record_finished(replica, index)
        index = replica.requests[index].next
    if not replica.limits.async_scheduling:
        batch.release_finished(replica)
    return True


@inlined
def _note_first_tokens(replica: Replica) -> None:
    index = replica.scheduler.newest_running
    if replica.scheduler.prefilling != NONE:
        index = replica.requests[index].older
    for _ in range(replica.step.prefills_done):
        request = replica.requests[index]
        if request.first_token_s == NOT_YET:
            request.first_token_s = replica.step.end_s
        index = request.older
