"""Making up a step, repeating it, and handing out its tokens, request by request."""

import math
from typing import Any

from loratwin.core.compiled import inlined, int64
from loratwin.core.profile.step_time import prefill_pairs
from loratwin.core.twin import adapter_cache, hooks, kv_cache, waiting_queue
from loratwin.core.twin.clients import record_finished, retire_record
from loratwin.core.twin.grouped import hits, tables
from loratwin.core.twin.state import NOT_YET, Replica


@inlined
def is_grouped(replica: Replica) -> bool:
    """Like the mechanisms, this scheduler is compiled out of a stock run."""
    return replica.has_hooks and replica.limits.groups > 0


@inlined
def schedule_running(replica: Replica) -> None:
    """The oldest goes first. While its blocks do not fit, a victim is preempted."""
    scheduler, step, limits = replica.scheduler, replica.step, replica.limits
    scheduler.decoding = scheduler.context_tokens = 0
    step.gained_tokens = step.checked_tokens = 0.0
    place, calm_steps, has_stopped = 0, math.inf, False
    while place < scheduler.running:
        running = replica.running[place]
        budget = limits.batched_tokens - step.prefill_tokens - round(step.checked_tokens)
        if running.is_decoding:
            chunk = min(budget, math.ceil(running.checked_tokens)) * (running.left > 0)
        else:
            chunk = _chunk(replica, running.request, running.computed, running.junction, budget)
        chunk *= not has_stopped
        if chunk > 0 and (running.computed >= running.busy_at or not running.is_decoding):
            place, has_blocks = _get_blocks(replica, place, chunk)
            if not has_blocks:
                has_stopped = not limits.goes_on_after_own_preemption
                continue
            running = replica.running[place]
        running.prefilled, running.decoded, place = 0, 0, place + 1
        if chunk <= 0:
            running.in_flight, calm_steps = 0, 0
        elif running.is_decoding:
            _decode(replica, running, chunk)
            room = min(running.busy_at - running.computed, running.left) - running.credit
            calm_steps = min(calm_steps, room / running.gain * (chunk >= running.checked_tokens))
        else:
            _prefill(replica, running, chunk)
    step.decode_tokens = round(step.checked_tokens)
    step.calm_steps = math.ceil(calm_steps) if scheduler.decoding else 0


@inlined
def admit(replica: Replica, index: int, budget: int) -> int:
    """Returns the tokens of its first chunk, or 0 if the request must wait."""
    request, scheduler, hit = (
        replica.requests[index],
        replica.scheduler,
        hits.look_up(replica, index),
    )
    chunk = _chunk(replica, index, hit.tokens, hit.junction, budget)
    blocks = tables.blocks_to_admit(replica, hit, request.prompt_tokens + request.generated, chunk)
    has_room = blocks + hooks.adapter_blocks(replica, index) <= replica.kv_cache.free_blocks
    if not (chunk and has_room and hit.is_ready):
        return 0
    waiting_queue.remove(replica, index)
    running, own = replica.running[scheduler.running], replica.adapter_options[request.adapter]
    scheduler.running += 1
    running.request, running.computed, running.junction = index, hit.tokens, hit.junction
    running.gain, running.checked_tokens, running.credit = own.gain, own.checked_tokens, 0.5
    running.left, running.in_flight = request.output_tokens - request.generated, 0
    running.is_decoding = False
    kv_cache.count_hit(replica, index, hit.tokens)
    tables.open_tables(replica, running, hit.tokens)
    adapter_cache.acquire(replica, request.adapter, request.arrival_s)
    tables.grow(replica, running, hit.tokens + chunk)
    _prefill(replica, running, chunk)
    return chunk


@inlined
def repeat(replica: Replica, steps: int) -> None:
    """Decode on for so many steps, none of which needs a block or follows a request's last."""
    replica.scheduler.context_tokens = 0
    for place in range(replica.scheduler.running):
        running = replica.running[place]
        gained = _gain(running, steps * running.gain)
        running.coming += gained
        running.in_flight = replica.limits.async_scheduling * min(gained, int(running.gain))
        replica.scheduler.context_tokens += running.computed


@inlined
def complete(replica: Replica) -> bool:
    """Hand out the tokens, and say if a request finished. Under async it leaves a step late."""
    scheduler, limits = replica.scheduler, replica.limits
    if limits.async_scheduling and scheduler.finishing:
        _release_finished(replica)
    for place in range(scheduler.running - 1, -1, -1):
        running = replica.running[place]
        if running.coming == 0:
            continue
        request = replica.requests[running.request]
        request.generated, running.coming = request.generated + running.coming, 0
        if request.first_token_s == NOT_YET:
            request.first_token_s = replica.step.end_s
        if running.left == 0:
            scheduler.finishing += 1
            record_finished(replica, running.request)
            if not limits.finishing_holds_slot:
                adapter_cache.release(replica, request.adapter, replica.step.number)
    has_finished = scheduler.finishing > 0
    if has_finished and not limits.async_scheduling:
        _release_finished(replica)
    return has_finished


@inlined
def _get_blocks(replica: Replica, place: int, chunk: int) -> tuple[int, bool]:
    """The request's place afterwards, and False if it was preempted itself."""
    while not tables.grow(replica, replica.running[place], replica.running[place].computed + chunk):
        victim = _victim(replica)
        if victim < place:
            _take_back(replica, replica.running[victim])
        _preempt(replica, victim)
        if victim == place:
            return place, False
        place -= victim < place
    return place, True


@inlined
def _victim(replica: Replica) -> int:
    """The newest in the batch. With priorities, the last to arrive of the least urgent."""
    victim, worst = replica.scheduler.running - 1, (-math.inf, 0)
    for place in range(replica.scheduler.running * replica.limits.by_priority):
        request = replica.requests[replica.running[place].request]
        order = replica.adapter_options[request.adapter].priority, int64(request.number)
        if order > worst:
            victim, worst = place, order
    return victim


@inlined
def _take_back(replica: Replica, running: Any) -> None:
    """Take a request out of the step that it is already in. Its new blocks keep their keys."""
    step, scheduler, chunk = replica.step, replica.scheduler, running.prefilled
    free_tokens = replica.costs.free_context_tokens
    step.prefill_tokens -= chunk
    step.prefill_pairs -= prefill_pairs(running.computed - chunk, chunk, free_tokens)
    step.checked_tokens -= min(running.decoded, running.checked_tokens)
    step.gained_tokens -= min(running.decoded, running.gain)
    scheduler.decoding -= running.decoded > 0
    scheduler.context_tokens -= running.computed * (chunk + running.decoded > 0)
    running.left, running.coming = running.left + running.coming, 0


@inlined
def _chunk(replica: Replica, index: int, start: int, junction: int, budget: int) -> int:
    """Of a prefill. A state is saved only where a chunk ends, so chunks end where that pays."""
    request, size = replica.requests[index], replica.limits.hit_unit_tokens
    tokens = int64(request.prompt_tokens + request.generated)
    end, prefill_end = min(tokens, start + budget), max(request.prompt_tokens, tokens - 1)
    if not replica.limits.aligns_chunks or start >= prefill_end:
        return end - start
    if end < prefill_end and (end - end % size > start or size <= replica.limits.batched_tokens):
        end -= end % size
    for stop in (start + -start % size, (tokens - 1) // size * size, int64(junction)):
        if start < stop < end:
            end = stop
    return max(0, end - start)


@inlined
def _prefill(replica: Replica, running: Any, chunk: int) -> None:
    request, step = replica.requests[running.request], replica.step
    running.prefilled, running.decoded = chunk, 0
    step.prefill_tokens += chunk
    step.prefill_pairs += prefill_pairs(running.computed, chunk, replica.costs.free_context_tokens)
    running.computed += chunk
    running.in_flight, running.busy_at = replica.limits.async_scheduling * chunk, 0
    replica.scheduler.context_tokens += running.computed
    hits.publish(replica, running, running.computed)
    running.is_decoding = running.computed == request.prompt_tokens + request.generated
    running.coming = running.is_decoding
    running.left -= running.coming


@inlined
def _decode(replica: Replica, running: Any, chunk: int) -> None:
    gain = min(chunk, running.gain)
    running.coming, running.decoded = _gain(running, gain), chunk
    running.in_flight = replica.limits.async_scheduling * running.coming
    replica.scheduler.decoding += 1
    replica.scheduler.context_tokens += running.computed
    replica.step.gained_tokens += gain
    replica.step.checked_tokens += min(chunk, running.checked_tokens)


@inlined
def _gain(running: Any, tokens: float) -> int:
    whole = int(running.credit + tokens)
    gained = min(whole, running.left)
    running.credit += tokens - whole
    running.computed += gained
    running.left -= gained
    return gained


@inlined
def _preempt(replica: Replica, place: int) -> None:
    """A request that has its last token, and would have left after this step, just leaves now."""
    running = replica.running[place]
    index, is_done = running.request, running.left == 0
    replica.step.preempted += 1
    replica.totals.preemptions += 1
    tables.close_tables(replica, running, False)
    if not is_done or replica.limits.finishing_holds_slot:
        adapter_cache.release(replica, replica.requests[index].adapter, replica.step.number - 1)
    if is_done:
        replica.scheduler.finishing -= 1
        retire_record(replica, index)
    else:
        replica.totals.recomputed_tokens += running.computed
        if replica.limits.prefix_caching:
            replica.request_prefixes[index].lost_tokens = running.computed
        waiting_queue.push_front(replica, index, hooks.priority(replica, index))
    _leave(replica, place)


@inlined
def _release_finished(replica: Replica) -> None:
    """Slots are given back from the newest request, and blocks from the oldest."""
    scheduler, limits = replica.scheduler, replica.limits
    for place in range(scheduler.running - 1, -1, -1):
        running = replica.running[place]
        if limits.finishing_holds_slot and running.left + running.coming == 0:
            last_step = replica.step.number - limits.async_scheduling
            adapter_cache.release(replica, replica.requests[running.request].adapter, last_step)
    place = 0
    while scheduler.finishing:
        running = replica.running[place]
        if running.left + running.coming:
            place += 1
            continue
        running.in_flight = 0
        tables.close_tables(replica, running, True)
        retire_record(replica, running.request)
        _leave(replica, place)
        scheduler.finishing -= 1


@inlined
def _leave(replica: Replica, place: int) -> None:
    """Its row of the tables goes to the first place that is free."""
    row, last = replica.running[place].row, replica.scheduler.running - 1
    for later in range(place, last):
        replica.running[later] = replica.running[later + 1]
    replica.running[last].row, replica.scheduler.running = row, last
