"""Which idle adapter a full cache gives up, on the GPU and in CPU memory alike."""

import math
from typing import Literal, get_args

import numpy as np

from loratwin.compiled import inlined
from loratwin.profile import Profile
from loratwin.twin import rings
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import NONE, Engine
from loratwin.workload import BASE_MODEL, Traffic

Policy = Literal["vllm", "lru", "fifo", "lfu", "lookahead", "clairvoyant"]
VLLM, LRU, FIFO, LFU, LOOKAHEAD, CLAIRVOYANT = range(6)


class Eviction(Mechanism):
    """`vllm` is the stock LRU. The others never evict an adapter of the batch, so none reloads.

    `lookahead` spares adapters with waiting requests. `clairvoyant` is Belady's offline rule: it
    also knows every later arrival.
    """

    name = "eviction"
    decides = "eviction"
    policy: Policy = "lru"

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        engine.options["eviction"] = get_args(Policy).index(self.policy)
        engine.options["pins_batch"] |= self.policy != "vllm"
        if self.policy != "clairvoyant":
            return engine
        arrival_s = np.concatenate([[], *(batch.arrival_s for batch in traffic.batches())])
        numbers = np.concatenate([[], *(batch.adapter - BASE_MODEL for batch in traffic.batches())])
        # Each adapter's arrivals in turn, closed by one that never comes.
        numbers = np.append(numbers, np.arange(len(engine.adapters)))
        arrival_s = np.append(arrival_s, np.full(len(engine.adapters), math.inf))
        order = np.argsort(numbers, kind="stable")
        engine.adapters["first_arrival"] = numbers[order].searchsorted(range(len(engine.adapters)))
        return engine._replace(all_arrival_s=arrival_s[order])


@inlined
def victim(engine: Engine, tier: int) -> int:
    chosen = number = rings.longest_idle(engine, tier)
    if engine.options.eviction <= LRU:
        return chosen
    least = math.inf
    while number != rings.anchor_of(engine, tier):
        worth = _worth(engine, number)
        if worth < least:
            chosen, least = number, worth
        number = engine.adapters[number].newer
    return chosen


@inlined
def _worth(engine: Engine, number: int) -> float:
    adapter, policy = engine.adapters[number], engine.options.eviction
    if policy == FIFO:
        return float(adapter.loaded_at_step)
    if policy == LFU:
        return float(adapter.arrived)
    if adapter.first_waiting != NONE:
        return 2.0**40 - engine.requests[adapter.first_waiting].order
    if policy == CLAIRVOYANT:
        return -engine.all_arrival_s[adapter.first_arrival + adapter.arrived]
    return 0.0
