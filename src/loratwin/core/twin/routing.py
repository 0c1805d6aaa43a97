"""Which replica gets a request. `routers.py` describes each rule, and makes a `Routing` of it."""

import math
from typing import Any, NamedTuple

import numpy as np

from loratwin.core.compiled import inlined
from loratwin.core.twin.idle_adapters import CPU, GPU
from loratwin.core.twin.prefix_cache import hashed, key_of
from loratwin.core.twin.replica import open_requests
from loratwin.core.twin.state import BASE, NONE, Fleet, Replica, replica_of
from loratwin.core.workload import BASE_MODEL
from loratwin.core.workload.draws import splitmix
from loratwin.core.workload.requests import Arrivals

ROUND_ROBIN, WEIGHTS, LEAST_LOADED, SCORERS = range(4)
_WEIGHT_KEYS = ("queue", "kv_cache", "prefix", "lora", "residency")
_SCORER_KEYS = (*_WEIGHT_KEYS, "waiting_limit", "kv_limit", "refresh_ms")
# With `has_shifts`, some replicas serve only for a time.
RULE = np.dtype(
    [("kind", "i8"), ("seed", "u8"), ("has_shifts", "i8")] + [(key, "f8") for key in _SCORER_KEYS]
)
RULE_KEYS = RULE.names or ()
# That a replica was sent a strand up to `tokens`, after `sent_tokens` of other prompts.
SENT_STRAND = np.dtype([("key", "i8"), ("sent_tokens", "i8"), ("tokens", "i8")])
# What the scorers know of a replica. `score` is for its queue and KV cache, and -inf if dropped.
_COUNTS = ("sent_tokens", "hit_tokens", "sent_last", "is_off")
VIEW = np.dtype([("score", "f8"), ("total", "f8"), *((key, "i8") for key in _COUNTS)])
# LoRA affinity where the replica reports the adapter, and where there is room for it.
_REPORTED, _HAS_ROOM = 1.0, 0.8
# Residency where it is in a slot, is in CPU memory, can take a free slot, or can evict another.
_IN_SLOT, _IN_CPU_MEMORY, _FREE_SLOT, _IDLE_SLOT = 1.0, 0.7, 0.6, 0.3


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
    if rule.kind == SCORERS and rule.refresh_ms:
        refresh_s = rule.refresh_ms / 1e3
        return min(arrival_s, math.floor(arrival_s / refresh_s) * refresh_s)
    return arrival_s


@inlined
def refresh(routing: Routing, fleet: Fleet, now_s: float) -> None:
    """Score each replica's queue and KV cache, as a gateway does after polling their metrics."""
    rule = routing.rule[0]
    for number in range(len(fleet.replicas) * rule.has_shifts):
        limits = fleet.replicas[number].limits
        routing.views[number].is_off = not limits.serves_from_s <= now_s < limits.serves_until_s
    if rule.kind != SCORERS:
        return
    count, kept = len(fleet.replicas), 0
    for number in range(count):
        is_on = not routing.views[number].is_off
        is_kept = is_on and _passes_filter(rule, replica_of(fleet, number, False))
        routing.views[number].score = 0.0 if is_kept else -math.inf
        kept += is_kept
    shortest, longest = 2**62, 0  # of the replicas that are kept
    for number in range(count):
        if kept == 0 and not routing.views[number].is_off:
            routing.views[number].score = 0.0
        if routing.views[number].score == 0:
            waiting = replica_of(fleet, number, False).scheduler.waiting
            shortest, longest = min(shortest, waiting), max(longest, waiting)
    per_waiting = rule.queue / max(1, longest - shortest)
    for number in range(count):
        replica = replica_of(fleet, number, False)
        queue_score = (longest - replica.scheduler.waiting) * per_waiting
        routing.views[number].score += queue_score + rule.kv_cache * _free_kv_share(replica)


@inlined
def _passes_filter(rule: Any, replica: Replica) -> bool:
    has_short_queue = replica.scheduler.waiting < rule.waiting_limit
    return has_short_queue and 1 - _free_kv_share(replica) <= rule.kv_limit


@inlined
def _free_kv_share(replica: Replica) -> float:
    return replica.kv_cache.free_blocks / replica.limits.blocks


@inlined
def choose(routing: Routing, fleet: Fleet, arrivals: Arrivals, row: int) -> int:
    rule, count, sent = routing.rule[0], len(fleet.replicas), fleet.clients[0].sent
    if rule.kind == ROUND_ROBIN and not rule.has_shifts:
        return sent % count
    chance = (splitmix(rule.seed, sent) >> np.uint64(11)) * 2.0**-53
    adapter = arrivals.adapter[row] - BASE_MODEL
    if rule.kind == WEIGHTS and not rule.has_shifts:
        summed = routing.summed_weights[adapter if len(routing.summed_weights) > 1 else 0]
        return _first_above(summed, chance * summed[count - 1])
    if rule.kind != SCORERS:
        for number in range(count):
            view = routing.views[number]
            turn = -view.sent_last * (rule.kind == ROUND_ROBIN)
            load = open_requests(replica_of(fleet, number, False)) * (rule.kind == LEAST_LOADED)
            view.total = -math.inf if view.is_off else turn - load
        chosen = _best(routing.views, chance)
        routing.views[chosen].sent_last = sent + 1
        return chosen
    has_prefix = rule.prefix and len(arrivals.strand) and arrivals.strand[row] != NONE
    per_hit_token = rule.prefix / arrivals.prompt_tokens[row]
    for number in range(count):
        replica, view = replica_of(fleet, number, False), routing.views[number]
        view.hit_tokens = _believed_cached(routing, replica, arrivals, row) if has_prefix else 0
        affinity = _lora_affinity(replica, adapter)
        view.total = view.score + rule.lora * affinity + per_hit_token * view.hit_tokens
        if rule.residency and adapter != BASE:
            view.total += rule.residency * _residency(replica, adapter)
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
    """By the adapters in vLLM's metrics, which do not tell a waiting one from a running one."""
    adapter, scheduler = replica.adapters[number], replica.scheduler
    with_waiting = replica.limits.reports_waiting_adapters
    reported = scheduler.active_adapters + with_waiting * scheduler.blocked_adapters
    is_reported = (adapter.running + with_waiting * adapter.waiting > 0) & (number != BASE)
    return max(_REPORTED * is_reported, _HAS_ROOM * (reported < replica.limits.slots))


@inlined
def _residency(replica: Replica, number: int) -> float:
    tier, scheduler, slots = replica.adapters[number].tier, replica.scheduler, replica.limits.slots
    return max(
        _IN_SLOT * (tier == GPU),
        _IN_CPU_MEMORY * (tier == CPU),
        _FREE_SLOT * (scheduler.adapters_on_gpu < slots),
        _IDLE_SLOT * (scheduler.active_adapters < slots),
    )


@inlined
def _believed_cached(routing: Routing, replica: Replica, arrivals: Arrivals, row: int) -> int:
    """The tokens of a prefix that the replica was sent within its last cacheful of prompts."""
    strand, tokens = arrivals.strand[row], arrivals.shared_tokens[row]
    forgotten_before = routing.views[replica.number].sent_tokens - replica.limits.cache_tokens
    while strand != NONE:
        key = key_of(strand, arrivals.adapter[row] - BASE_MODEL)
        sent = routing.sent_strands[hashed(key, len(routing.sent_strands))][replica.number]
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
        sent = routing.sent_strands[hashed(key, len(routing.sent_strands))][replica.number]
        sent.tokens = max(tokens, sent.tokens) if sent.key == key else tokens
        sent.key, sent.sent_tokens = key, view.sent_tokens
        tokens = min(tokens, replica.strands[strand].start_tokens)
        strand = replica.strands[strand].parent
