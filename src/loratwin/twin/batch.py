"""The running requests and their KV blocks.

No step visits every request. All decoding requests advance together, so each is filed under its
last step, and counted under the phase at which it needs a new block. At most one request is part
way through its prefill, and it is always the newest.
"""

from loratwin.compiled import inlined
from loratwin.twin import queue, slots
from loratwin.twin.state import NONE, Engine

_RELEASED = -1


@inlined
def blocks_for(engine: Engine, tokens: int) -> int:
    return ((tokens - 1) >> engine.limits.block_shift) + 1


@inlined
def tokens_to_prefill(engine: Engine, index: int) -> int:
    """After a preemption, the output so far is computed again with the prompt."""
    request = engine.requests[index]
    return request.prompt_tokens + request.generated - request.computed


@inlined
def blocks_to_prefill(engine: Engine, index: int, tokens: int) -> int:
    computed = engine.requests[index].computed
    return blocks_for(engine, computed + tokens) - blocks_for(engine, computed)


@inlined
def join(engine: Engine, index: int) -> None:
    request, scheduler = engine.requests[index], engine.scheduler
    request.older, request.newer = scheduler.newest_running, NONE
    engine.requests[scheduler.newest_running].newer = index
    scheduler.newest_running = index
    scheduler.running += 1
    slots.hold(engine, request.adapter, request.arrival_s)


@inlined
def prefill(engine: Engine, index: int, tokens: int) -> None:
    scheduler = engine.scheduler
    scheduler.free_blocks -= blocks_to_prefill(engine, index, tokens)
    scheduler.context_tokens += tokens
    engine.step.prefill_tokens += tokens
    engine.requests[index].computed += tokens
    if tokens_to_prefill(engine, index) > 0:
        scheduler.prefilling = index
    else:
        scheduler.prefilling = NONE
        _start_decoding(engine, index)


@inlined
def preempt(engine: Engine, index: int) -> None:
    scheduler, previous_step = engine.scheduler, engine.step.number - 1
    request = engine.requests[index]
    if index == scheduler.prefilling:
        scheduler.prefilling = NONE
        scheduler.context_tokens -= request.computed
    elif request.last_step == previous_step:  # its last token is on its way, so it is done
        release(engine, index)
        return
    else:
        _unfile(engine, index)
        _stop_decoding(engine, index, previous_step)
    _leave(engine, index)
    slots.let_go(engine, request.adapter, previous_step)
    engine.totals.recomputed_tokens += request.computed
    request.computed = 0
    queue.push_front(engine, index)


@inlined
def finish(engine: Engine, index: int) -> None:
    """The request has its last token. It keeps its blocks until `release`."""
    _stop_decoding(engine, index, engine.step.number)
    if not engine.limits.finishing_holds_slot:
        slots.let_go(engine, engine.requests[index].adapter, engine.step.number)


@inlined
def release(engine: Engine, index: int) -> None:
    request = engine.requests[index]
    if request.computed == _RELEASED:
        return
    _leave(engine, index)
    request.computed = _RELEASED
    if engine.limits.finishing_holds_slot:
        slots.let_go(engine, request.adapter, request.last_step)


@inlined
def _leave(engine: Engine, index: int) -> None:
    request, scheduler = engine.requests[index], engine.scheduler
    engine.requests[request.older].newer = request.newer
    engine.requests[request.newer].older = request.older
    if index == scheduler.newest_running:
        scheduler.newest_running = request.older
    scheduler.running -= 1
    scheduler.free_blocks += blocks_for(engine, request.computed)


@inlined
def _block_phase(engine: Engine, index: int) -> int:
    request = engine.requests[index]
    step_of_token_0 = request.last_step - (request.prompt_tokens + request.output_tokens - 2)
    return step_of_token_0 & (len(engine.blocks_due) - 1)


@inlined
def _start_decoding(engine: Engine, index: int) -> None:
    request = engine.requests[index]
    request.last_step = engine.step.number + request.output_tokens - request.generated - 1
    bucket = request.last_step & (len(engine.finishing_at) - 1)
    request.next = engine.finishing_at[bucket]
    engine.finishing_at[bucket] = index
    engine.blocks_due[_block_phase(engine, index)] += 1
    engine.scheduler.decoding += 1
    engine.step.prefills_done += 1


@inlined
def _stop_decoding(engine: Engine, index: int, after_step: int) -> None:
    request = engine.requests[index]
    request.generated = request.output_tokens - (request.last_step - after_step)
    request.computed = request.prompt_tokens + request.generated - 1
    engine.blocks_due[_block_phase(engine, index)] -= 1
    engine.scheduler.decoding -= 1
    engine.scheduler.context_tokens -= request.computed


@inlined
def _unfile(engine: Engine, index: int) -> None:
    request = engine.requests[index]
    bucket = request.last_step & (len(engine.finishing_at) - 1)
    before = engine.finishing_at[bucket]
    if before == index:
        engine.finishing_at[bucket] = request.next
        return
    while engine.requests[before].next != index:
        before = engine.requests[before].next
    engine.requests[before].next = request.next
