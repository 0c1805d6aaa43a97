"""vLLM's prefix cache, kept as runs of blocks instead of single blocks.

A strand is a stretch of prompt that requests share (see workload/prefixes.py). A segment is a run
of one strand's cached blocks under one adapter, with a parent that holds the blocks before it. A
request holds its last segment, and a held segment holds its parent. Each strand's highest segment
is in a hash table.

A segment that nobody holds is in the free queue, whose anchor is segment 0. vLLM frees a request's
blocks from last to first and reuses the longest freed, so children always go before their parent.
Free blocks that nobody could hit are only counted, as the `gap` before a segment. Allocation just
lowers `free_blocks`, and `settle` evicts what it took when next that matters.
"""

from loratwin.core.compiled import inlined, int64, uint64
from loratwin.core.twin.state import NONE, Replica

_ADAPTER_BITS = 20


@inlined
def key_of(strand: int, adapter: int) -> int:
    """Two adapters never share a block."""
    return (int64(strand) << _ADAPTER_BITS) + adapter


@inlined
def hashed(key: int, size: int) -> int:
    """A place among `size`, a power of two."""
    mixed = (uint64(key) * uint64(0x9E3779B97F4A7C15)) >> uint64(32)
    return mixed & uint64(size - 1)


@inlined
def settle(replica: Replica) -> None:
    """Take the blocks allocated since the last call from the front of the free queue."""
    cache, segments = replica.kv_cache, replica.segments
    owed, cache.queued_blocks = cache.queued_blocks - cache.free_blocks, cache.free_blocks
    segments[NONE].gap += max(0, -owed)  # blocks that a mechanism gave back
    while owed > 0:
        number = segments[NONE].newer
        segment = segments[number]
        taken = min(owed, segment.gap)
        segment.gap -= taken
        owed -= taken
        if owed:
            taken = min(owed, segment.end - segment.start)
            segment.end -= taken
            owed -= taken
            if segment.end == segment.start:
                _drop(replica, number)


@inlined
def longest_hit(replica: Replica, strand: int, adapter: int, most_blocks: int) -> int:
    """The segment that ends where the hit does, or NONE."""
    while strand != NONE:
        first_block = replica.strands[strand].start_tokens >> replica.limits.block_shift
        if first_block < most_blocks:
            highest = highest_segment(replica, key_of(strand, adapter))
            if highest != NONE:
                return _ending_by(replica, highest, most_blocks)
            most_blocks = first_block
        strand = replica.strands[strand].parent
    return NONE


@inlined
def highest_segment(replica: Replica, key: int) -> int:
    number = replica.segment_buckets[hashed(key, len(replica.segment_buckets))]
    while number != NONE and replica.segments[number].key != key:
        number = replica.segments[number].next_in_bucket
    return number


@inlined
def set_parent_of_strand(replica: Replica, highest: int, parent: int) -> None:
    while not replica.segments[highest].is_lowest:
        highest = replica.segments[highest].parent
    replica.segments[highest].parent = parent


@inlined
def free_blocks_up_to(replica: Replica, number: int) -> int:
    """The blocks of a hit that would leave the free queue."""
    blocks = 0
    while number != NONE and replica.segments[number].references == 0:
        segment = replica.segments[number]
        blocks += segment.end - segment.start
        number = segment.parent
    return blocks


@inlined
def acquire(replica: Replica, number: int) -> None:
    while number != NONE:
        segment = replica.segments[number]
        segment.references += 1
        if segment.references > 1:
            return
        _unqueue(replica, number)
        _count_free(replica, segment.start - segment.end)
        number = segment.parent


@inlined
def release(replica: Replica, number: int) -> None:
    segments = replica.segments
    while number != NONE:
        segment = segments[number]
        segment.references -= 1
        if segment.references > 0:
            return
        segment.gap, segments[NONE].gap = segments[NONE].gap, 0
        _queue_after(replica, number, segments[NONE].older)
        _count_free(replica, segment.end - segment.start)
        number = segment.parent


@inlined
def free_unshared(replica: Replica, front_blocks: int, back_blocks: int) -> None:
    segments = replica.segments
    segments[segments[NONE].newer].gap += front_blocks
    segments[NONE].gap += back_blocks
    _count_free(replica, front_blocks + back_blocks)


@inlined
def publish(replica: Replica, held: int, strand: int, adapter: int, end: int) -> int:
    """Cache a request's blocks from its segment `held` to `end`. Returns the one it now holds."""
    held_end, last, child = replica.segments[held].end, held, NONE
    while end > held_end:
        start = max(held_end, replica.strands[strand].start_tokens >> replica.limits.block_shift)
        if start < end:
            number = add_segment(replica, key_of(strand, adapter), start, end, held)
            if child == NONE:
                last = number
            else:
                replica.segments[child].parent = number
            child, end = number, start
        strand = replica.strands[strand].parent
    return last


@inlined
def add_segment(replica: Replica, key: int, start: int, end: int, parent: int) -> int:
    """A new held segment. Its holder's reference to `parent` becomes its own."""
    segments, highest = replica.segments, highest_segment(replica, key)
    number = _new_segment(replica, key, start, end, parent, 1)
    segments[number].is_lowest = highest == NONE
    if highest == NONE or segments[highest].end <= start:
        _replace_highest(replica, key, highest, number)
        return number
    # A wholly cached prompt computes its last block again, and vLLM keeps both copies. Hits go to
    # the oldest copy. It was split off at `start` when this request looked it up.
    original = _ending_by(replica, highest, end)
    segment = segments[number]
    segment.is_lowest = segments[original].is_lowest
    segment.next_copy, segment.previous_copy = original, segments[original].previous_copy
    segments[segment.previous_copy].next_copy = segments[original].previous_copy = number
    return number


@inlined
def _ending_by(replica: Replica, number: int, end: int) -> int:
    """The highest segment of a strand that ends by `end`. One that spans `end` is split there."""
    segments = replica.segments
    while segments[number].start >= end:
        number = segments[number].parent
    upper = segments[number]
    if upper.end <= end:
        return number
    # The upper part keeps its number, since requests and children refer to its end.
    lower = _new_segment(replica, upper.key, upper.start, end, upper.parent, upper.references > 0)
    segments[lower].is_lowest, upper.is_lowest = upper.is_lowest, False
    upper.start, upper.parent = end, lower
    if upper.references == 0:
        _queue_after(replica, lower, number)
    return lower


@inlined
def _new_segment(replica: Replica, key: int, start: int, end: int, parent: int, held: int) -> int:
    cache = replica.kv_cache
    number = cache.spare_segment
    if number == NONE:
        cache.segments_in_use += 1
        number = cache.segments_in_use
    else:
        cache.spare_segment = replica.segments[number].parent
    segment = replica.segments[number]
    segment.key, segment.start, segment.end, segment.parent = key, start, end, parent
    segment.references, segment.gap = held, 0
    segment.next_copy = segment.previous_copy = number
    return number


@inlined
def _drop(replica: Replica, number: int) -> None:
    segments, segment = replica.segments, replica.segments[number]
    _unqueue(replica, number)
    has_copy = segment.next_copy != number
    if not has_copy or highest_segment(replica, segment.key) == number:
        below = NONE if segment.is_lowest else segment.parent
        _replace_highest(replica, segment.key, number, segment.next_copy if has_copy else below)
    segments[segment.next_copy].previous_copy = segment.previous_copy
    segments[segment.previous_copy].next_copy = segment.next_copy
    segment.parent, replica.kv_cache.spare_segment = replica.kv_cache.spare_segment, number


@inlined
def _replace_highest(replica: Replica, key: int, old: int, new: int) -> None:
    """In the hash table. Either may be NONE."""
    segments, buckets = replica.segments, replica.segment_buckets
    bucket = hashed(key, len(buckets))
    before = buckets[bucket]
    if old != NONE and before == old:
        buckets[bucket] = segments[old].next_in_bucket
    elif old != NONE:
        while segments[before].next_in_bucket != old:
            before = segments[before].next_in_bucket
        segments[before].next_in_bucket = segments[old].next_in_bucket
    if new != NONE:
        segments[new].next_in_bucket, buckets[bucket] = buckets[bucket], new


@inlined
def _queue_after(replica: Replica, number: int, older: int) -> None:
    segments, segment = replica.segments, replica.segments[number]
    segment.older, segment.newer = older, segments[older].newer
    segments[segment.newer].older = segments[older].newer = number


@inlined
def _unqueue(replica: Replica, number: int) -> None:
    segments, segment = replica.segments, replica.segments[number]
    segments[segment.newer].gap += segment.gap
    segments[segment.newer].older, segments[segment.older].newer = segment.older, segment.newer


@inlined
def _count_free(replica: Replica, blocks: int) -> None:
    replica.kv_cache.free_blocks += blocks
    replica.kv_cache.queued_blocks += blocks
