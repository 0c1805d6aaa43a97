"""The one pool of blocks that all groups draw from.

Only a block with a key has a record. The others are counted, since vLLM reuses them first. Keyed
blocks that nobody holds wait in a queue, whose anchor is record 0, and the longest freed goes next.
"""

from loratwin.core.compiled import inlined, int64
from loratwin.core.twin.prefix_cache import hashed
from loratwin.core.twin.state import NONE, Replica

UNKEYED = 2**32 - 1  # in a table, where NONE is no block


@inlined
def allocate(replica: Replica, count: int) -> None:
    cache = replica.kv_cache
    cache.free_blocks -= count
    while cache.queued_blocks > cache.free_blocks:
        _evict(replica, replica.blocks[NONE].newer)


@inlined
def find(replica: Replica, key: int, place: int) -> int:
    """Of several copies, the oldest."""
    number = replica.segment_buckets[_bucket(replica, key, place)]
    while number != NONE:
        block = replica.blocks[number]
        if block.key == key and block.place == place:
            break
        number = block.next_in_bucket
    return number


@inlined
def add(replica: Replica, key: int, place: int) -> int:
    """Give a key to a block that one request holds."""
    cache, blocks = replica.kv_cache, replica.blocks
    number = cache.spare_segment
    if number == NONE:
        cache.segments_in_use += 1
        number = cache.segments_in_use
    else:
        cache.spare_segment = blocks[number].newer
    block, bucket = blocks[number], _bucket(replica, key, place)
    block.key, block.place, block.published_at_step = key, place, replica.step.number
    block.references, block.turn, block.next_in_bucket = 1, 0, NONE
    last = replica.segment_buckets[bucket]
    if last == NONE:
        replica.segment_buckets[bucket] = number
        return number
    while blocks[last].next_in_bucket != NONE:
        last = blocks[last].next_in_bucket
    blocks[last].next_in_bucket = number
    return number


@inlined
def acquire(replica: Replica, number: int) -> None:
    block = replica.blocks[number]
    block.references += 1
    if block.references == 1:
        _unqueue(replica, number)
        replica.kv_cache.free_blocks -= 1


@inlined
def release(replica: Replica, number: int) -> None:
    if number == UNKEYED:
        replica.kv_cache.free_blocks += 1
    elif number != NONE:
        replica.blocks[number].references -= 1
        if replica.blocks[number].references == 0:
            _queue_after(replica, number, replica.blocks[NONE].older)
            replica.kv_cache.free_blocks += 1


@inlined
def evict_next(replica: Replica, number: int) -> None:
    if replica.blocks[number].references == 0:
        _unqueue(replica, number)
        _queue_after(replica, number, NONE)


@inlined
def _evict(replica: Replica, number: int) -> None:
    blocks, block = replica.blocks, replica.blocks[number]
    _unqueue(replica, number)
    bucket = _bucket(replica, block.key, block.place)
    before = replica.segment_buckets[bucket]
    if before == number:
        replica.segment_buckets[bucket] = block.next_in_bucket
    else:
        while blocks[before].next_in_bucket != number:
            before = blocks[before].next_in_bucket
        blocks[before].next_in_bucket = block.next_in_bucket
    block.newer, replica.kv_cache.spare_segment = replica.kv_cache.spare_segment, number


@inlined
def _bucket(replica: Replica, key: int, place: int) -> int:
    """Neighbouring places get neighbouring buckets, which share a line of the CPU's cache."""
    buckets = len(replica.segment_buckets)
    return (int64(hashed(key, buckets)) + place) & (buckets - 1)


@inlined
def _queue_after(replica: Replica, number: int, older: int) -> None:
    blocks, block = replica.blocks, replica.blocks[number]
    block.older, block.newer = older, blocks[older].newer
    blocks[block.newer].older = blocks[older].newer = number
    replica.kv_cache.queued_blocks += 1


@inlined
def _unqueue(replica: Replica, number: int) -> None:
    blocks, block = replica.blocks, replica.blocks[number]
    blocks[block.newer].older, blocks[block.older].newer = block.older, block.newer
    replica.kv_cache.queued_blocks -= 1
