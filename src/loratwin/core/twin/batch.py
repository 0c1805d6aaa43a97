"""The running requests: joining the batch, prefilling, decoding, and leaving it.

No step visits every request. All decoding requests advance together, so each is filed under its
last step. At most one request is part way through its prefill, and it is always the newest.
"""

from loratwin.core.compiled import inlined, trailing_zeros
from loratwin.core.profile.step_time import prefill_pairs
from loratwin.core.twin import adapter_cache, hooks, kv_cache, waiting_queue
from loratwin.core.twin.clients import retire_record
from loratwin.core.twin.state import NONE, Replica

RELEASED = -1  # as `computed`, of a finished request that has given back its blocks


@inlined
def tokens_to_prefill(replica: Replica, index: int) -> int:
    """After a preemption, the output so far is computed again with the prompt."""
    request = replica.requests[index]
    return request.prompt_tokens + request.generated - request.computed


@inlined
def join(replica: Replica, index: int, hit: kv_cache.Hit) -> None:
    request, scheduler = replica.requests[index], replica.scheduler
    request.older, request.newer = scheduler.newest_running, NONE
    replica.requests[scheduler.newest_running].newer = index
    scheduler.newest_running = index
    scheduler.running += 1
    kv_cache.take_hit(replica, index, hit)
    request.computed = hit.tokens
    scheduler.context_tokens += hit.tokens
    adapter_cache.acquire(replica, request.adapter, request.arrival_s)


@inlined
def prefill(replica: Replica, index: int, tokens: int) -> None:
    request, scheduler, step = replica.requests[index], replica.scheduler, replica.step
    kv_cache.allocate(replica, kv_cache.blocks_to_extend(replica, request.computed, tokens))
    scheduler.context_tokens += tokens
    step.prefill_tokens += tokens
    if request.computed + tokens > replica.costs.free_context_tokens:
        step.prefill_pairs += prefill_pairs(
            request.computed, tokens, replica.costs.free_context_tokens
        )
    request.computed += tokens
    if tokens_to_prefill(replica, index) > 0:
        scheduler.prefilling = index
    else:
        scheduler.prefilling = NONE
        # No other request is admitted before this one's last chunk, so none could hit sooner.
        kv_cache.publish(replica, index)
        _start_decoding(replica, index)


@inlined
def preempt(replica: Replica, index: int) -> None:
    scheduler, previous_step = replica.scheduler, replica.step.number - 1
    request = replica.requests[index]
    is_prefilling = index == scheduler.prefilling
    is_done = not is_prefilling and request.last_step == previous_step  # its last token is coming
    if is_prefilling:
        scheduler.prefilling = NONE
        scheduler.context_tokens -= request.computed
    elif not is_done:
        _cancel_finish(replica, index)
        _stop_decoding(replica, index, previous_step)
    known_tokens = kv_cache.known_tokens(replica, index, is_prefilling)
    if not is_done:
        kv_cache.keep_for_resuming(replica, index, known_tokens)
    kv_cache.free(replica, index, known_tokens)
    _leave(replica, index)
    if not is_done or replica.limits.finishing_holds_slot:
        adapter_cache.release(replica, request.adapter, previous_step)
    if is_done:
        request.computed = RELEASED
        return
    replica.totals.recomputed_tokens += request.computed
    request.computed = 0
    waiting_queue.push_front(replica, index, hooks.priority(replica, index))


@inlined
def finish(replica: Replica, index: int) -> None:
    """The request has its last token. It keeps its blocks until `release_finished`."""
    _stop_decoding(replica, index, replica.step.number)
    if not replica.limits.finishing_holds_slot:
        adapter_cache.release(replica, replica.requests[index].adapter, replica.step.number)


@inlined
def release_finished(replica: Replica) -> None:
    """The finished requests leave the batch, and become spare records."""
    requests, scheduler, oldest = replica.requests, replica.scheduler, NONE
    while scheduler.finishing != NONE:  # from the newest
        index, request = scheduler.finishing, requests[scheduler.finishing]
        if request.computed != RELEASED:
            _leave(replica, index)
            if replica.limits.finishing_holds_slot:
                adapter_cache.release(replica, request.adapter, request.last_step)
        scheduler.finishing, request.next, oldest = request.next, oldest, index
    while oldest != NONE:  # vLLM frees from the oldest, which sets the order of eviction
        index, request = oldest, requests[oldest]
        if request.computed != RELEASED:
            kv_cache.free(replica, index, request.computed)
        oldest = request.next
        retire_record(replica, index)


@inlined
def take_finishing(replica: Replica) -> int:
    """The first of the requests that end at this step, which become `scheduler.finishing`."""
    bucket = _bucket_of(replica, replica.step.number)
    index = replica.scheduler.finishing = replica.finishing_at[bucket]
    replica.finishing_at[bucket] = NONE
    replica.finishing_bits[bucket >> 6] &= ~(1 << (bucket & 63))
    return index


@inlined
def steps_to_next_finish(replica: Replica, most: int) -> int:
    """From this step. It may stop short, at a step whose requests have been preempted."""
    words, steps = replica.finishing_bits, 0
    while True:
        bucket = _bucket_of(replica, replica.step.number + steps)
        word, place = bucket >> 6, bucket & 63
        following = words[(word + 1) & (len(words) - 1)]
        ahead = words[word] >> place | following << 1 << (63 - place)
        steps += trailing_zeros(ahead)  # all 64, if none is set
        if ahead or steps >= min(most, len(replica.finishing_at)):
            return min(most, steps)


@inlined
def _bucket_of(replica: Replica, step_number: int) -> int:
    return step_number & (len(replica.finishing_at) - 1)


@inlined
def _leave(replica: Replica, index: int) -> None:
    request, scheduler = replica.requests[index], replica.scheduler
    replica.requests[request.older].newer = request.newer
    replica.requests[request.newer].older = request.older
    if index == scheduler.newest_running:
        scheduler.newest_running = request.older
    scheduler.running -= 1


@inlined
def _start_decoding(replica: Replica, index: int) -> None:
    request = replica.requests[index]
    request.last_step = replica.step.number + request.output_tokens - request.generated - 1
    bucket = _bucket_of(replica, request.last_step)
    request.next, replica.finishing_at[bucket] = replica.finishing_at[bucket], index
    replica.finishing_bits[bucket >> 6] |= 1 << (bucket & 63)
    kv_cache.count_decoding(replica, index, 1)
    replica.scheduler.decoding += 1
    replica.step.prefills_done += 1


@inlined
def _stop_decoding(replica: Replica, index: int, after_step: int) -> None:
    request = replica.requests[index]
    request.generated = request.output_tokens - (request.last_step - after_step)
    request.computed = request.prompt_tokens + request.generated - 1
    kv_cache.count_decoding(replica, index, -1)
    replica.scheduler.decoding -= 1
    replica.scheduler.context_tokens -= request.computed


@inlined
def _cancel_finish(replica: Replica, index: int) -> None:
    request = replica.requests[index]
    bucket = _bucket_of(replica, request.last_step)
    before = replica.finishing_at[bucket]
    if before == index:
        replica.finishing_at[bucket] = request.next
        return
    while replica.requests[before].next != index:
        before = replica.requests[before].next
    replica.requests[before].next = request.next
