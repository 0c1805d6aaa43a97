"""vLLM's rules for what goes into one step."""

from loratwin.compiled import inlined
from loratwin.twin import batch, queue
from loratwin.twin.mechanisms import ageing, feedback, pool, resident_first
from loratwin.twin.state import NONE, Engine


@inlined
def schedule_step(engine: Engine) -> None:
    step = engine.step
    step.number += 1
    step.prefill_tokens = step.prefills_done = step.preempted = step.misses = 0
    step.load_s = step.skipped = 0.0
    if engine.options.quantum_s and engine.scheduler.waiting:
        feedback.make_room(engine)
    _continue_running(engine)
    if engine.scheduler.waiting and not step.preempted:
        _admit_waiting(engine)


@inlined
def _continue_running(engine: Engine) -> None:
    """Running requests go first. While their blocks do not fit, the newest is preempted."""
    scheduler, step = engine.scheduler, engine.step
    while True:
        decode_blocks = engine.blocks_due[step.number & (len(engine.blocks_due) - 1)]
        chunk = chunk_blocks = 0
        if scheduler.prefilling != NONE:
            budget = engine.limits.batched_tokens - scheduler.decoding
            chunk = min(batch.tokens_to_prefill(engine, scheduler.prefilling), budget)
            chunk_blocks = batch.blocks_to_prefill(engine, scheduler.prefilling, chunk)
        if decode_blocks + chunk_blocks <= scheduler.free_blocks:
            break
        step.preempted += 1
        batch.preempt(engine, scheduler.newest_running)
    step.decode_tokens = scheduler.decoding
    scheduler.context_tokens += scheduler.decoding
    scheduler.free_blocks -= decode_blocks
    if chunk:
        batch.prefill(engine, scheduler.prefilling, chunk)


@inlined
def _admit_waiting(engine: Engine) -> None:
    """Admit in order, skipping requests that can get no slot, until something runs out."""
    scheduler, step, limits = engine.scheduler, engine.step, engine.limits
    budget = limits.batched_tokens - step.decode_tokens - step.prefill_tokens
    if budget == 0 or scheduler.running == limits.sequences:
        return
    while True:
        index = queue.next_in_line(engine)
        if engine.options.reorders:
            index = _reordered(engine, index)
        if index == NONE:
            break
        tokens = batch.tokens_to_prefill(engine, index)
        chunk = min(tokens, budget)
        must_fit = tokens if limits.reserve_whole_sequence else chunk
        adapter_blocks = pool.blocks_to_pin(engine, engine.requests[index].adapter)
        if batch.blocks_for(engine, must_fit) + adapter_blocks > scheduler.free_blocks:
            break
        queue.remove(engine, index)
        batch.join(engine, index)
        batch.prefill(engine, index, chunk)
        budget -= chunk
        if budget == 0 or scheduler.running == limits.sequences:
            break
    step.skipped = queue.count_skipped(engine, index)


@inlined
def _reordered(engine: Engine, index: int) -> int:
    if engine.options.resident_first:
        return resident_first.first_resident(engine, index)
    return index if ageing.may_overtake(engine, index) else NONE
