"""The blocks of a KV cache with one group of layers. `grouped/` has those of any other.

A cached block that no request holds counts as free. Decoding requests advance together, so each is
only counted under the phase of the steps at which it needs a new block.
"""

from typing import NamedTuple

from loratwin.core.compiled import FEW, inlined, int64, sum_of_few
from loratwin.core.twin import prefix_cache
from loratwin.core.twin.state import NONE, Replica


class Hit(NamedTuple):
    tokens: int
    free_blocks: int  # of its blocks, those that no other request holds
    segment: int


@inlined
def blocks_for(replica: Replica, tokens: int) -> int:
    return ((tokens - 1) >> replica.limits.block_shift) + 1


@inlined
def blocks_to_extend(replica: Replica, computed: int, tokens: int) -> int:
    return blocks_for(replica, computed + tokens) - blocks_for(replica, computed)


@inlined
def allocate(replica: Replica, blocks: int) -> None:
    replica.kv_cache.free_blocks -= blocks


@inlined
def look_up(replica: Replica, index: int) -> Hit:
    """The cached beginning of a waiting request. Its last token is always computed."""
    if not replica.limits.prefix_caching:
        return Hit(0, 0, NONE)
    request, prefix = replica.requests[index], replica.request_prefixes[index]
    shift = replica.limits.block_shift
    prefix_cache.settle(replica)
    most_tokens = min(prefix.shared_tokens, request.prompt_tokens + request.generated - 1)
    segment = prefix_cache.longest_hit(
        replica, prefix.strand, request.adapter, most_tokens >> shift
    )
    if prefix.lost_tokens:
        own = prefix_cache.highest_segment(replica, _own_key(replica, index))
        if own != NONE:
            prefix_cache.set_parent_of_strand(replica, own, segment)
            segment = own
    tokens = int64(replica.segments[segment].end) << shift
    return Hit(tokens, prefix_cache.free_blocks_up_to(replica, segment), int64(segment))


@inlined
def take_hit(replica: Replica, index: int, hit: Hit) -> None:
    if not replica.limits.prefix_caching:
        return
    replica.request_prefixes[index].segment = hit.segment
    prefix_cache.acquire(replica, hit.segment)
    count_hit(replica, index, hit.tokens)


@inlined
def count_hit(replica: Replica, index: int, tokens: int) -> None:
    if not replica.limits.prefix_caching:
        return
    prefix, totals = replica.request_prefixes[index], replica.totals
    prefix.hit_tokens = tokens
    if prefix.lost_tokens:
        totals.recomputed_tokens -= min(tokens, prefix.lost_tokens)
    else:
        totals.looked_up_tokens += replica.requests[index].prompt_tokens
        totals.hit_tokens += tokens


@inlined
def publish(replica: Replica, index: int) -> None:
    """Let later requests hit the shared blocks that this one has allocated, even in this step."""
    if not replica.limits.prefix_caching:
        return
    request, prefix = replica.requests[index], replica.request_prefixes[index]
    prefix.prefilled_tokens = request.computed
    end = min(prefix.shared_tokens, request.computed) >> replica.limits.block_shift
    if end > replica.segments[prefix.segment].end:
        prefix_cache.settle(replica)
        held = prefix.segment
        prefix.segment = prefix_cache.publish(replica, held, prefix.strand, request.adapter, end)


@inlined
def known_tokens(replica: Replica, index: int, is_prefilling: bool) -> int:
    """Of a running request. With async scheduling, its latest decode has not come back yet."""
    computed = replica.requests[index].computed
    if is_prefilling or not (replica.limits.prefix_caching and replica.limits.async_scheduling):
        return computed
    return max(computed - 1, replica.request_prefixes[index].prefilled_tokens)


@inlined
def keep_for_resuming(replica: Replica, index: int, known_tokens: int) -> None:
    """Cache the blocks of a request that is being preempted, so that it can hit its own."""
    if not replica.limits.prefix_caching:
        return
    publish(replica, index)
    prefix = replica.request_prefixes[index]
    prefix.lost_tokens = replica.requests[index].computed
    start, end = replica.segments[prefix.segment].end, known_tokens >> replica.limits.block_shift
    if start < end:
        key = _own_key(replica, index)
        prefix.segment = prefix_cache.add_segment(replica, key, start, end, prefix.segment)


@inlined
def free(replica: Replica, index: int, known_tokens: int) -> None:
    """Give back a request's blocks. Only full blocks of `known_tokens` have a key."""
    blocks = blocks_for(replica, replica.requests[index].computed)
    if not replica.limits.prefix_caching:
        replica.kv_cache.free_blocks += blocks
        return
    held = replica.request_prefixes[index].segment
    unkeyed = blocks - (known_tokens >> replica.limits.block_shift)
    to_front = unkeyed * replica.limits.unkeyed_blocks_first
    prefix_cache.settle(replica)
    prefix_cache.free_unshared(replica, to_front, blocks - to_front - replica.segments[held].end)
    prefix_cache.release(replica, held)


@inlined
def decode_blocks_due(replica: Replica, step_number: int) -> int:
    return replica.blocks_due[_phase(replica, step_number)]


@inlined
def blocks_to_decode(replica: Replica, steps: int) -> int:
    """The new blocks that the decoding requests need in the next `steps`."""
    blocks = (steps >> replica.limits.block_shift) * replica.scheduler.decoding
    phase, left = _phase(replica, replica.step.number + 1), _phase(replica, steps)
    while True:
        blocks += sum_of_few(replica.blocks_due, phase, left)
        phase, left = phase + FEW, left - FEW
        if left <= 0:
            return blocks


@inlined
def surely_decodes(replica: Replica, steps: int) -> bool:
    """A quick test that the next `steps` preempt nobody."""
    return blocks_for(replica, steps) * replica.scheduler.decoding <= replica.kv_cache.free_blocks


@inlined
def fewer_steps(replica: Replica, steps: int) -> int:
    """The next number to try, when the blocks for `steps` do not fit."""
    whole_rounds = replica.kv_cache.free_blocks // replica.scheduler.decoding + 1
    return min(steps, whole_rounds << replica.limits.block_shift) - 1


@inlined
def count_decoding(replica: Replica, index: int, change: int) -> None:
    request = replica.requests[index]
    step_of_token_0 = request.last_step - (request.prompt_tokens + request.output_tokens - 2)
    phase = _phase(replica, step_of_token_0)
    replica.blocks_due[phase] += change
    replica.blocks_due[phase + (1 << replica.limits.block_shift)] += change


@inlined
def _phase(replica: Replica, step_number: int) -> int:
    return step_number & ((1 << replica.limits.block_shift) - 1)


@inlined
def _own_key(replica: Replica, index: int) -> int:
    """A request's unshared blocks are a strand of their own, numbered below zero."""
    return prefix_cache.key_of(-1 - replica.requests[index].number, 0)
