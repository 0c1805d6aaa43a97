"""vLLM's rules for what goes into one step."""

from loratwin.core.compiled import inlined
from loratwin.core.twin import batch, hooks, kv_cache, waiting_queue
from loratwin.core.twin.grouped import steps
from loratwin.core.twin.state import NONE, Replica


@inlined
def schedule_step(replica: Replica) -> None:
    step, scheduler = replica.step, replica.scheduler
    step.number += 1
    step.prefill_tokens = step.prefills_done = step.preempted = step.misses = 0
    step.load_s = step.skipped = step.prefill_pairs = 0.0
    if steps.is_grouped(replica):
        steps.schedule_running(replica)
    else:
        chunk = _make_room(replica)
        step.decode_tokens = scheduler.decoding
        scheduler.context_tokens += scheduler.decoding
        if chunk:
            batch.prefill(replica, scheduler.prefilling, chunk)
    if scheduler.waiting == 0:
        return
    budget = replica.limits.batched_tokens - step.decode_tokens - step.prefill_tokens
    may_admit = budget > 0 and scheduler.running < replica.limits.sequences and not step.preempted
    stopped_at = _admit_waiting(replica, budget) if may_admit else NONE
    if scheduler.waiting:
        waiting_queue.file_newcomer(replica)
        step.skipped = waiting_queue.count_skipped(replica, stopped_at) if may_admit else 0.0


@inlined
def _make_room(replica: Replica) -> int:
    """Running requests go first. While their blocks do not fit, the newest is preempted.

    Returns how many tokens of a prefill in progress the step takes.
    """
    scheduler, step, cache = replica.scheduler, replica.step, replica.kv_cache
    due = kv_cache.decode_blocks_due(replica, step.number)
    if due <= cache.free_blocks and scheduler.prefilling == NONE and not hooks.reorders(replica):
        kv_cache.allocate(replica, due)  # the usual step, for which the loop below is slow
        return 0
    allocated, may_displace = 0, True
    while True:
        # Unlike a preemption for lack of blocks, a mechanism's does not hold up admission.
        victim = hooks.request_to_displace(replica) if may_displace else NONE
        if victim == NONE:
            may_displace, victim = False, scheduler.newest_running
            # Older requests get their blocks before the newest is freed, so those evict first.
            due = kv_cache.decode_blocks_due(replica, step.number) - allocated
            granted = min(due, cache.free_blocks)
            kv_cache.allocate(replica, granted)
            allocated += granted
            chunk = chunk_blocks = 0
            if scheduler.prefilling != NONE:
                budget = replica.limits.batched_tokens - scheduler.decoding
                chunk = min(batch.tokens_to_prefill(replica, victim), budget)
                computed = replica.requests[victim].computed
                chunk_blocks = kv_cache.blocks_to_extend(replica, computed, chunk)
            if granted == due and chunk_blocks <= cache.free_blocks:
                return chunk
            step.preempted += 1
        replica.totals.preemptions += 1
        batch.preempt(replica, victim)


@inlined
def _admit_waiting(replica: Replica, budget: int) -> int:
    """Admit in order, skipping requests that can get no slot. Returns the last one looked at."""
    scheduler = replica.scheduler
    while True:
        index = hooks.next_to_admit(replica, waiting_queue.next_in_line(replica))
        if index == NONE:
            return index
        is_grouped = steps.is_grouped(replica)
        chunk = (
            steps.admit(replica, index, budget) if is_grouped else _admit(replica, index, budget)
        )
        budget -= chunk
        is_full = budget == 0 or scheduler.running == replica.limits.sequences
        if chunk == 0 or scheduler.waiting == 0 or is_full:
            return index


@inlined
def _admit(replica: Replica, index: int, budget: int) -> int:
    """Returns the tokens of its first chunk, or 0 if the request must wait."""
    hit = kv_cache.look_up(replica, index)
    tokens = batch.tokens_to_prefill(replica, index) - hit.tokens
    chunk = min(tokens, budget)
    must_fit = tokens if replica.limits.reserve_whole_sequence else chunk
    blocks = kv_cache.blocks_for(replica, must_fit) + hit.free_blocks
    if blocks + hooks.adapter_blocks(replica, index) > replica.kv_cache.free_blocks:
        return 0
    waiting_queue.remove(replica, index)
    batch.join(replica, index, hit)
    batch.prefill(replica, index, chunk)
    return chunk
