"""Which replica gets a request. `routers.py` describes each rule, and makes a `Routing` of it."""

import math
from typing import Any, NamedTuple

import numpy as np

from loratwin.compiled import inlined
from loratwin.twin.prefix_cache import hashed, key_of
from loratwin.twin.replica import open_requests
from loratwin.twin.state import BASE, NONE, Fleet, Replica
from loratwin.twin.state import compiled_replica_of as replica_of
from loratwin.workload import BASE_MODEL
from loratwin.workload.draws import splitmix
from loratwin.workload.requests import Arrivals

ROUND_ROBIN, WEIGHTS, LEAST_LOADED, SCORERS = range(4)
RULE = np.dtype(
    [("kind", "i8"), ("seed", "u8")]
    + [(name, "f8") for name in ("queue", "kv_cache", "prefix", "lora", "refresh_s")]
)
# That a replica was sent a strand up to `tokens`, after `sent_tokens` of other prompts.
SENT_STRAND = np.dtype([("key", "i8"), ("sent_tokens", "i8"), ("tokens", "i8")])
# What the scorers know of a replica. `score` is for its queue and KV cache.
VIEW = np.dtype([("score", "f8"), ("total", "f8"), ("sent_tokens", "i8"), ("hit_tokens", "i8")])
# LoRA affinity where the adapter runs, where there is room for it, and where it waits.
_RUNS, _HAS_ROOM, _WAITS = 1.0, 0.8, 0.6


class Routing(NamedTuple):
    rule: Any
    # By adapter and replica, summed along each row. One row stands for all adapters.
    summed_weights: Any
    views: Any
    # By a hash of strand and adapter, and by replica. A collision forgets the older entry.
    sent_strands: Any


@inlined
def view_needed_at_s(routing: Routing, arrival_s: float) -> float:
    """The time to which the replicas must have advanced, to route a request sent at `arrival_s`."""
    rule = routing.rule[0]
    if rule.kind == SCORERS and rule.refresh_s:
        return min(arrival_s, math.floor(arrival_s / rule.refresh_s) * rule.refresh_s)
    return arrival_s


@inlined
def refresh(routing: Routing, fleet: Fleet) -> None:
    """Score each replica's queue and KV cache, as a gateway does after polling their metrics."""
    rule = routing.rule[0]
    if rule.kind != SCORERS:
        return
    shortest, longest = 2**62, 0
    for number in range(len(fleet.replicas)):
        waiting = replica_of(fleet, number, False).scheduler.waiting
        shortest, longest = min(shortest, waiting), max(longest, waiting)
    per_waiting = rule.queue / max(1, longest - shortest)
    for number in range(len(fleet.replicas)):
        replica = replica_of(fleet, number, False)
        free_share = replica.kv_cache.free_blocks / replica.limits.blocks
        queue_score = (longest - replica.scheduler.waiting) * per_waiting
        routing.views[number].score = queue_score + rule.kv_cache * free_share


@inlined
def choose(routing: Routing, fleet: Fleet, arrivals: Arrivals, row: int) -> int:
    rule, count, sent = routing.rule[0], len(fleet.replicas), fleet.clients[0].sent
    if rule.kind == ROUND_ROBIN:
        return sent % count
    chance = (splitmix(rule.seed, sent) >> np.uint64(11)) * 2.0**-53
    adapter = arrivals.adapter[row] - BASE_MODEL
    if rule.kind == WEIGHTS:
        summed = routing.summed_weights[adapter if len(routing.summed_weights) > 1 else 0]
        return _first_above(summed, chance * summed[-1])
    if rule.kind == LEAST_LOADED:
        for number in range(count):
            routing.views[number].total = -open_requests(replica_of(fleet, number, False))
        return _best(routing.views, chance)
    has_prefix = rule.prefix and len(arrivals.strand) and arrivals.strand[row] != NONE
    per_hit_token = rule.prefix / arrivals.prompt_tokens[row]
    for number in range(count):
        replica, view = replica_of(fleet, number, False), routing.views[number]
        view.hit_tokens = _believed_cached(routing, replica, arrivals, row) if has_prefix else 0
        affinity = _lora_affinity(replica, adapter)
        view.total = view.score + rule.lora * affinity + per_hit_token * view.hit_tokens
    chosen = _best(routing.views, chance)
    if rule.prefix and len(arrivals.strand):
        _remember(routing, replica_of(fleet, chosen, False), arrivals, row)
    return chosen


@inlined
def _first_above(ascending: Any, value: float) -> int:
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ascending[middle] > value else (middle + 1, high)
    return low


@inlined
def _best(views: Any, chance: float) -> int:
    """The replica with the highest total. `chance` picks evenly among equals."""
    highest, best, equals = -math.inf, 0, 0
    for number in range(len(views)):
        total = views[number].total
        equals = 1 if total > highest else equals + (total == highest)
        best = number if total > highest else best
        highest = max(highest, total)
    to_pass = int(chance * equals)
    while to_pass:
        best += 1
        to_pass -= views[best].total == highest
    return best


@inlined
def _lora_affinity(replica: Replica, number: int) -> float:
    adapter, scheduler = replica.adapters[np.uint64(number)], replica.scheduler
    has_room = scheduler.active_adapters + scheduler.blocked_adapters < replica.limits.slots
    runs = (adapter.running > 0) | (number == BASE)
    return max(_RUNS * runs, _HAS_ROOM * has_room, _WAITS * (adapter.waiting > 0))


@inlined
def _believed_cached(routing: Routing, replica: Replica, arrivals: Arrivals, row: int) -> int:
    """The tokens of a prefix that the replica was sent within its last cacheful of prompts."""
    strand, tokens = arrivals.strand[row], arrivals.shared_tokens[row]
    cache_tokens = replica.limits.blocks << replica.limits.block_shift
    forgotten_before = routing.views[replica.number].sent_tokens - cache_tokens
    while strand != NONE:
        key = key_of(strand, arrivals.adapter[row] - BASE_MODEL)
        sent = routing.sent_strands[hashed(key, len(routing.sent_strands)), replica.number]
        if sent.key == key and sent.sent_tokens > forgotten_before:
            return min(tokens, sent.tokens)
        tokens = min(tokens, replica.strands[strand].start_tokens)
        strand = replica.strands[strand].parent
    return 0


@inlined
def _remember(routing: Routing, replica: Replica, arrivals: Arrivals, row: int) -> None:
    view = routing.views[replica.number]
    view.sent_tokens += arrivals.prompt_tokens[row] - view.hit_tokens
    strand, tokens = arrivals.strand[row], arrivals.shared_tokens[row]
    while strand != NONE:
        key = key_of(strand, arrivals.adapter[row] - BASE_MODEL)
        sent = routing.sent_strands[hashed(key, len(routing.sent_strands)), replica.number]
        sent.tokens = max(tokens, sent.tokens) if sent.key == key else tokens
        sent.key, sent.sent_tokens = key, view.sent_tokens
        tokens = min(tokens, replica.strands[strand].start_tokens)
        strand = replica.strands[strand].parent
