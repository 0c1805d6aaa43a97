"""Adapters that vLLM evicts while they are in the batch, and loads again at once.

At each step the worker walks the batch's adapters in hash order, and a miss evicts the least
recently touched. If every slot was in use a step ago, that is the next adapter of the walk, whose
own miss evicts the one after it, and so on until the walk passes one that has left the batch. One
swap then reloads a sixth of the slots on average. Hash order changes with each process, so the twin
charges the mean over all orders.
"""

from math import comb

import numpy as np

from loratwin.compiled import inlined
from loratwin.twin.state import Engine

_TABLE_SIZE = 12


def _reloaded_shares() -> np.ndarray:
    """By misses, departures and spare slots: the share of the walk that is short of a slot."""
    shares = np.zeros((_TABLE_SIZE,) * 3)
    for misses, departures in np.ndindex(_TABLE_SIZE, _TABLE_SIZE):
        events = misses + departures
        for missed in range(1, misses + 1):
            for departed in range(min(missed, departures + 1)):
                orders = comb(misses, missed) * comb(departures, departed)
                chance = orders / comb(events, missed + departed)
                shares[misses, departures, : missed - departed] += chance / (events + 1)
    return shares


RELOADED_SHARES = _reloaded_shares()


@inlined
def expected_reloads(engine: Engine) -> float:
    misses, departures = engine.step.misses, engine.step.departures
    staying = engine.scheduler.active_adapters - misses
    spare = max(0, engine.limits.slots - staying - departures)
    if misses <= spare:
        return 0.0
    while max(misses, departures) >= _TABLE_SIZE:  # the share depends mostly on the ratios
        misses, departures, spare = (misses + 1) // 2, (departures + 1) // 2, spare // 2
    return staying * RELOADED_SHARES[misses, departures, spare]
