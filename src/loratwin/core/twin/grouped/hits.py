"""Prefix caching over several groups: a hit must end where every group can go on from.

Full attention needs all its blocks up to there, a window its last few, and a recurrent state the
one that was saved just there. Windows and states get keys only where a later request is likely to
go on: at the end of a prompt, and at the junction where it left an earlier one.
"""

from typing import Any, NamedTuple

from loratwin.core.compiled import inlined, int64
from loratwin.core.twin.grouped import block_pool
from loratwin.core.twin.grouped.block_pool import UNKEYED
from loratwin.core.twin.prefix_cache import key_of
from loratwin.core.twin.state import FULL, NONE, STATE, Replica

# What a cached state is to its conversation. A passed one is where the latest turn began.
_NO_TURN, _FIRST_TURN, _LATER_TURN, _PASSED_TURN = 0, 1, 2, 3


class Hit(NamedTuple):
    tokens: int
    junction: int  # how far full attention alone hits, if that is further
    free_blocks: int  # of its blocks, those that no other request holds
    is_ready: bool  # a state that this very step computes cannot be used yet


@inlined
def look_up(replica: Replica, index: int) -> Hit:
    """The cached beginning of a waiting request. Its last token is always computed."""
    if not replica.limits.prefix_caching:
        return Hit(0, 0, 0, True)
    request, prefix = replica.requests[index], replica.request_prefixes[index]
    unit, junction = replica.limits.hit_unit_tokens, 0
    tokens = int64(request.prompt_tokens + request.generated - 1)
    if not prefix.lost_tokens:
        tokens = min(tokens, prefix.shared_tokens)
    for group in range(replica.limits.groups):
        if replica.groups[group].kind == FULL:
            size, place = replica.groups[group].block_tokens, 0
            while (place + 1) * size <= tokens and cached(replica, index, group, place) != NONE:
                place += 1
            tokens = place * size
            junction = tokens - tokens % unit
    tokens -= tokens % unit
    while tokens and not _can_go_on(replica, index, tokens):
        tokens -= unit
    free_blocks, is_ready = 0, True
    for group in range(replica.limits.groups):
        first, end = hit_places(replica.groups[group], tokens)
        for place in range(first, end):
            block = replica.blocks[cached(replica, index, group, place)]
            free_blocks += block.references == 0
            if replica.groups[group].kind == STATE:
                is_ready &= block.published_at_step < replica.step.number
    return Hit(tokens, junction * (junction > tokens), free_blocks, is_ready)


@inlined
def hit_places(group: Any, tokens: int) -> tuple[int, int]:
    end = tokens // group.block_tokens
    return max(0, end - group.hit_blocks), end


@inlined
def cached(replica: Replica, index: int, group: int, place: int) -> int:
    key = _key(replica, index, (place + 1) * replica.groups[group].block_tokens)
    return block_pool.find(replica, key, place * replica.limits.groups + group)


@inlined
def publish(replica: Replica, running: Any, tokens: int) -> None:
    """Give keys to a request's full blocks up to `tokens`."""
    if not replica.limits.prefix_caching:
        return
    unit = replica.limits.hit_unit_tokens
    resent = replica.requests[running.request].prompt_tokens - 1
    boundaries = resent, resent + replica.limits.keeps_more_checkpoints, int64(running.junction)
    for number in range(replica.limits.groups):
        group, table = replica.groups[number], replica.tables[running.row][number]
        end = (tokens - tokens % unit) // group.block_tokens
        for place in range(max(table.first, table.published), end):
            is_wanted = group.kind == FULL
            for boundary in boundaries:
                first, last = hit_places(group, boundary - boundary % unit)
                is_wanted |= first <= place < last
            if is_wanted:
                give_key(replica, running, number, place)
        table.published = max(table.published, end)


@inlined
def give_key(replica: Replica, running: Any, group: int, place: int) -> None:
    blocks, cell = replica.table_blocks[running.row], place * replica.limits.groups + group
    if blocks[cell] == UNKEYED:
        key = _key(replica, running.request, (place + 1) * replica.groups[group].block_tokens)
        blocks[cell] = block_pool.add(replica, key, cell)
        table = replica.tables[running.row][group]
        table.last_keyed = max(table.last_keyed, place)
        if replica.limits.defers_copies and replica.groups[group].kind == STATE:
            replica.blocks[
                block_pool.find(replica, key, cell)
            ].published_at_step = replica.step.number


@inlined
def save_prompt_state_again(replica: Replica, running: Any, group: int, tokens: int) -> None:
    """vLLM 0.32 does so in each step while the request holds it, which defers the hits on it."""
    size, table = replica.groups[group].block_tokens, replica.tables[running.row][group]
    place = (replica.requests[running.request].prompt_tokens - 1) // size - 1
    known_tokens = tokens - (replica.limits.async_scheduling and running.is_decoding)
    if known_tokens // size - 1 == place and table.first <= place:
        block = replica.blocks[cached(replica, running.request, group, place)]
        block.published_at_step = replica.step.number


@inlined
def retire_old_turn(replica: Replica, running: Any, group: int) -> None:
    """When a conversation's turn ends, the state of the turn before last is the next to go.

    A state where prompts part ways belongs to no one conversation, and so stays.
    """
    index, size, blocks = running.request, replica.groups[group].block_tokens, replica.blocks
    junction, hit = (
        running.junction // size - 1,
        replica.request_prefixes[index].hit_tokens // size - 1,
    )
    last = replica.tables[running.row][group].last_keyed
    if junction >= 0:
        blocks[cached(replica, index, group, junction)].turn = _NO_TURN
    if last < 0 or last in (hit, junction):
        return
    before = blocks[cached(replica, index, group, hit) if hit >= 0 else NONE]
    turn, blocks[NONE].turn = _FIRST_TURN, _NO_TURN
    if before.turn == _PASSED_TURN:
        before.turn = _NO_TURN
    elif before.turn != _NO_TURN:
        stale = block_pool.find(replica, before.earlier_key, before.earlier_place)
        if before.turn == _LATER_TURN and stale != NONE:
            if blocks[stale].turn > _FIRST_TURN:
                block_pool.evict_next(replica, stale)
            blocks[stale].turn = _NO_TURN
        turn, before.turn = _LATER_TURN, _PASSED_TURN
    own = blocks[cached(replica, index, group, last)]
    own.turn, own.earlier_key, own.earlier_place = turn, before.key, before.place


@inlined
def _can_go_on(replica: Replica, index: int, tokens: int) -> bool:
    for group in range(replica.limits.groups):
        if replica.groups[group].kind != FULL:
            first, end = hit_places(replica.groups[group], tokens)
            for place in range(end - 1, first - 1, -1):
                if cached(replica, index, group, place) == NONE:
                    return False
    return True


@inlined
def _key(replica: Replica, index: int, end_tokens: int) -> int:
    """Of the block that ends there: that of its strand, or the request's own, which is negative."""
    request, prefix = replica.requests[index], replica.request_prefixes[index]
    if end_tokens > min(prefix.shared_tokens, request.prompt_tokens):
        return key_of(-1 - request.number, 0)
    strand = prefix.strand
    while replica.strands[strand].start_tokens >= end_tokens:
        strand = replica.strands[strand].parent
    return key_of(strand, request.adapter)
