"""The blocks that a running request holds in each group.

Full attention keeps every block. A window gives back those that it has passed. A recurrent state
has one block, and one more for each drafted token. With prefix caching, it moves to a new block
at each block's end, so that the old one can stay cached.
"""

import math
from typing import Any

from loratwin.core.compiled import inlined, int64
from loratwin.core.twin.grouped import block_pool, hits
from loratwin.core.twin.grouped.block_pool import UNKEYED
from loratwin.core.twin.state import FULL, NONE, STATE, Replica

_NO_PLACE = -1


@inlined
def blocks_to_admit(replica: Replica, hit: hits.Hit, tokens: int, chunk: int) -> int:
    """For a request of `tokens`, whose first step computes `chunk` of them."""
    limits, for_chunk, for_all = replica.limits, 0, 0
    for number in range(limits.groups):
        group = replica.groups[number]
        if group.kind == STATE:
            for_chunk += 1 + limits.draft_tokens
            for_all += 1 + limits.draft_tokens
            continue
        held = hit.tokens // group.block_tokens
        for_chunk += _places(replica, group, hit.tokens + chunk) - held
        for_all += max(0, min(_ceil(tokens, group.block_tokens), group.most_blocks) - held)
    return hit.free_blocks + max(for_chunk, for_all * limits.reserve_whole_sequence)


@inlined
def open_tables(replica: Replica, running: Any, hit_tokens: int) -> None:
    groups, blocks = replica.limits.groups, replica.table_blocks[running.row]
    for number in range(groups):
        table = replica.tables[running.row][number]
        table.first, table.end = hits.hit_places(replica.groups[number], hit_tokens)
        table.published, table.resume, table.last_keyed = table.end, _NO_PLACE, _NO_PLACE
        for place in range(table.first, table.end):
            block = hits.cached(replica, running.request, number, place)
            block_pool.acquire(replica, block)
            blocks[place * groups + number] = block
    block_pool.allocate(replica, _draft_blocks(replica))


@inlined
def grow(replica: Replica, running: Any, tokens: int) -> bool:
    """Give back the blocks that it has passed, and get those up to `tokens` if they all fit."""
    groups, blocks, wanted = replica.limits.groups, replica.table_blocks[running.row], 0
    for number in range(groups):
        group, table = replica.groups[number], replica.tables[running.row][number]
        if group.kind != FULL:
            _retire(replica, running, number)
        new = max(0, _places(replica, group, tokens) - table.end)
        wanted += min(new, 1) if group.kind == STATE else new
    if wanted > replica.kv_cache.free_blocks:
        return False
    block_pool.allocate(replica, wanted)
    ahead = math.ceil(running.checked_tokens) - 1 + replica.limits.lookahead_tokens
    busy_at = int64(2**30)
    saves_again = replica.limits.aligns_chunks and not replica.limits.keeps_more_checkpoints
    for number in range(groups):
        group, table = replica.groups[number], replica.tables[running.row][number]
        end = max(table.end, _places(replica, group, tokens))
        for place in range(table.end, end):
            is_passed = group.kind == STATE and place < end - 1
            blocks[place * groups + number] = NONE if is_passed else UNKEYED
        table.end = end
        if group.kind == STATE and saves_again:
            hits.save_prompt_state_again(replica, running, number, tokens)
        busy_at = min(busy_at, end * group.block_tokens - ahead)
        if group.kind != FULL:
            busy_at = min(busy_at, (table.first + 1) * group.block_tokens + group.window_tokens - 1)
    running.busy_at = busy_at
    return True


@inlined
def close_tables(replica: Replica, running: Any, has_finished: bool) -> None:
    """vLLM frees each group from its last block, which sets the order of eviction."""
    groups, blocks = replica.limits.groups, replica.table_blocks[running.row]
    hits.publish(replica, running, running.computed - running.in_flight)
    for number in range(groups):
        table = replica.tables[running.row][number]
        resume = _resume_place(replica, running, number)
        if resume != _NO_PLACE:
            hits.give_key(replica, running, number, resume)
        is_state = replica.groups[number].kind == STATE
        if has_finished and is_state and replica.limits.keeps_more_checkpoints:
            hits.retire_old_turn(replica, running, number)
        for place in range(table.end - 1, table.first - 1, -1):
            block_pool.release(replica, blocks[place * groups + number])
        if 0 <= table.resume < table.first:
            block_pool.release(replica, blocks[table.resume * groups + number])
    replica.kv_cache.free_blocks += _draft_blocks(replica)


@inlined
def _retire(replica: Replica, running: Any, number: int) -> None:
    """A step in flight may still read its blocks, so only those before it go."""
    groups, blocks = replica.limits.groups, replica.table_blocks[running.row]
    group, table = replica.groups[number], replica.tables[running.row][number]
    passed = (running.computed - running.in_flight - group.window_tokens + 1) // group.block_tokens
    resume, earlier, first = _resume_place(replica, running, number), table.resume, table.first
    if resume != _NO_PLACE:
        table.resume = resume
    for place in range(min(passed, table.end) - 1, first - 1, -1):
        if place != table.resume:
            block_pool.release(replica, blocks[place * groups + number])
    if earlier != table.resume and 0 <= earlier < first:
        block_pool.release(replica, blocks[earlier * groups + number])
    table.first = max(first, min(passed, table.end))


@inlined
def _resume_place(replica: Replica, running: Any, number: int) -> int:
    """That of the last state which the request saved after its prompt, if it still has it."""
    group, table = replica.groups[number], replica.tables[running.row][number]
    if group.kind != STATE or not replica.limits.keeps_more_checkpoints:
        return _NO_PLACE
    place = (running.computed - running.in_flight) // group.block_tokens - 1
    is_held = place == table.resume or table.first <= place < table.end
    if place < replica.requests[running.request].prompt_tokens // group.block_tokens or not is_held:
        return _NO_PLACE
    has_block = replica.table_blocks[running.row][place * replica.limits.groups + number] != NONE
    return place if has_block else _NO_PLACE


@inlined
def _places(replica: Replica, group: Any, tokens: int) -> int:
    """A draft model writes ahead of the step's own tokens."""
    ahead = replica.limits.lookahead_tokens * (group.kind != STATE)
    return _ceil(tokens + ahead, group.block_tokens)


@inlined
def _draft_blocks(replica: Replica) -> int:
    states = 0
    for number in range(replica.limits.groups):
        states += replica.groups[number].kind == STATE
    return states * replica.limits.draft_tokens


@inlined
def _ceil(tokens: int, block_tokens: int) -> int:
    return (tokens - 1) // block_tokens + 1
