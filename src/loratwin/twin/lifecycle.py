"""Requests entering the server, getting their first token and leaving it."""

import numpy as np
from numpy.typing import NDArray

from loratwin.compiled import inlined
from loratwin.twin import batch, queue
from loratwin.twin.state import NONE, Engine
from loratwin.workload import BASE_MODEL, Requests

_NOT_YET = -1.0


@inlined
def receive(engine: Engine, arrivals: Requests, ready_s: NDArray, until_s: float) -> None:
    scheduler, totals = engine.scheduler, engine.totals
    row = scheduler.batch_cursor
    while row < len(ready_s) and ready_s[row] <= until_s:
        number = arrivals.adapter[row] - BASE_MODEL
        has_room = scheduler.waiting + scheduler.running < engine.limits.open_requests
        if has_room and not engine.adapters[number].is_refused:
            index = _new_request(engine)
            request = engine.requests[index]
            request.number, request.adapter = totals.arrived, number
            request.arrival_s, request.first_token_s = arrivals.arrival_s[row], _NOT_YET
            request.prompt_tokens = arrivals.prompt_tokens[row]
            request.output_tokens = arrivals.output_tokens[row]
            request.generated = request.computed = 0
            queue.push_back(engine, index)
        else:
            totals.turned_away += 1
        engine.adapters[number].arrived += 1
        totals.arrived += 1
        totals.arrived_prompt_tokens += arrivals.prompt_tokens[row]
        totals.arrived_output_tokens += arrivals.output_tokens[row]
        row += 1
    scheduler.batch_cursor = row


@inlined
def complete_step(engine: Engine) -> None:
    """Hand out the tokens. With async scheduling, finished requests leave a step late."""
    scheduler, step = engine.scheduler, engine.step
    step.in_flight, step.last_completed = False, step.number
    _note_first_tokens(engine)
    if engine.limits.async_scheduling:
        _release_finishing(engine)
    bucket = step.number & (len(engine.finishing_at) - 1)
    index = scheduler.finishing = engine.finishing_at[bucket]
    engine.finishing_at[bucket] = NONE
    while index != NONE:
        batch.finish(engine, index)
        _record_finished(engine, index)
        index = engine.requests[index].next
    if not engine.limits.async_scheduling:
        _release_finishing(engine)


@inlined
def _new_request(engine: Engine) -> int:
    scheduler = engine.scheduler
    index = scheduler.spare_request
    if index == NONE:
        scheduler.requests_in_use += 1
        return np.uint32(scheduler.requests_in_use)  # type: ignore[return-value]
    scheduler.spare_request = engine.requests[index].next
    return index


@inlined
def _note_first_tokens(engine: Engine) -> None:
    index = engine.scheduler.newest_running
    if engine.scheduler.prefilling != NONE:
        index = engine.requests[index].older
    for _ in range(engine.step.prefills_done):
        request = engine.requests[index]
        if request.first_token_s == _NOT_YET:
            request.first_token_s = engine.step.end_s
        index = request.older


@inlined
def _release_finishing(engine: Engine) -> None:
    scheduler = engine.scheduler
    while scheduler.finishing != NONE:
        index = scheduler.finishing
        batch.release(engine, index)
        scheduler.finishing = engine.requests[index].next
        engine.requests[index].next = scheduler.spare_request
        scheduler.spare_request = index


@inlined
def _record_finished(engine: Engine, index: int) -> None:
    request, totals = engine.requests[index], engine.totals
    ttft_s = request.first_token_s - request.arrival_s + engine.costs.frontend_s
    decode_s = engine.step.end_s - request.first_token_s
    row = engine.finished[totals.finished]
    row.arrival_s, row.adapter = request.arrival_s, request.adapter + BASE_MODEL
    row.ttft_ms, row.e2e_ms = 1e3 * ttft_s, 1e3 * (ttft_s + decode_s)
    row.tpot_ms = 1e3 * decode_s / (request.output_tokens - 1)  # NaN for a single token
    totals.finished += 1
    totals.finished_prompt_tokens += request.prompt_tokens
    totals.finished_output_tokens += request.output_tokens
    adapter = engine.adapters[request.adapter]
    adapter.finished += 1
    adapter.finished_tokens += request.prompt_tokens + request.output_tokens
    adapter.ttft_sum_s += ttft_s
    adapter.max_ttft_s = max(adapter.max_ttft_s, ttft_s)
    adapter.e2e_sum_s += ttft_s + decode_s
