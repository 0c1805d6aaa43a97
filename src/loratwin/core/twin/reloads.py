"""Adapters that vLLM evicts while they are in the batch, and loads again at once.

At each step the worker walks the batch's adapters in hash order, and a miss evicts the least
recently touched. If every slot was in use a step ago, that is the next adapter of the walk, whose
own miss evicts the one after it, and so on until the walk passes one that has left the batch. One
swap then reloads about a sixth of the slots. Hash order changes with each process, so the twin
charges the mean over all orders.
"""

import math

from loratwin.core.compiled import inlined
from loratwin.core.twin.state import Replica

_SMALLEST_SET_BUCKETS = 8


@inlined
def expected_reloads(replica: Replica) -> float:
    misses, departures = replica.step.misses, replica.step.departures
    staying = replica.scheduler.active_adapters - misses
    spare = max(0, replica.limits.slots - staying - departures)
    if misses <= spare:
        return 0.0
    exposed = max(0.0, staying - _spared_by_collisions(staying + misses, misses))
    return exposed * _share_short_of_a_slot(misses, departures, spare)


@inlined
def _share_short_of_a_slot(misses: int, departures: int, spare: int) -> float:
    """The mean share of the walk in which misses lead departures by more than the spare slots.

    With n = misses + departures, counting lattice paths gives the sum, over i <= departures, of
    max(0, misses - spare - i) * C(n + 1, i) / ((n + 1) * C(n, misses)).
    """
    share, weight = 0.0, 1 / (max(misses, departures) + 1)
    for i in range(min(misses, departures), -1, -1):
        share += max(0, misses - spare - i) * weight
        weight *= i / (misses + departures + 2 - i)
    return share


@inlined
def _spared_by_collisions(adapters: int, misses: int) -> float:
    """How many adapters escape because new ones enter the set last, and collisions push them back.

    Reloads go with the cube of the walk that is left, so each place of delay spares three adapters
    from one miss. Many misses share the delay, while their luck grows only as a square root.
    """
    buckets = _SMALLEST_SET_BUCKETS
    while 5 * adapters >= 3 * (buckets - 1):  # CPython's rule for growing a set
        buckets *= 4
    free_at_entry = 1 - (adapters - (misses + 1) / 2) / buckets
    free_at_end = 1 - (adapters - 1) / buckets
    # Linear probing's mean displacement of a new entry, less that of an old one.
    delay = max(0.0, 1 / free_at_entry**2 - 1 / free_at_end) / 2
    if buckets == _SMALLEST_SET_BUCKETS:
        delay /= 3  # it probes at random instead; fitted to vLLM's counts
    return 3 * delay * math.sqrt(misses)
