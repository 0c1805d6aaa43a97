"""Which idle adapter a full cache gives up, on the GPU and in CPU memory alike."""

import math
from typing import Literal, get_args

import numpy as np

from loratwin.core.compiled import inlined
from loratwin.core.profile import Profile
from loratwin.core.twin import idle_adapters
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.mechanisms.policy import of_adapter
from loratwin.core.twin.state import NONE, Replica
from loratwin.core.workload import BASE_MODEL, Traffic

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

    @property
    def needs_all_arrivals(self) -> bool:
        return self.policy == "clairvoyant"

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        replica.options["eviction"] = get_args(Policy).index(self.policy)
        replica.options["pins_batch"] |= self.policy != "vllm"
        if self.policy != "clairvoyant":
            return
        arrival_s = np.concatenate([[], *(batch.arrival_s for batch in traffic.batches())])
        numbers = np.concatenate([[], *(batch.adapter - BASE_MODEL for batch in traffic.batches())])
        # Each adapter's arrivals in turn, closed by one that never comes.
        every = np.arange(len(replica.adapter_options))
        numbers = np.append(numbers, every)
        arrival_s = np.append(arrival_s, np.full(len(every), math.inf))
        order = np.argsort(numbers, kind="stable")
        replica.adapter_options["first_arrival"] = numbers[order].searchsorted(every)
        replica.all_arrival_s[: len(order)] = arrival_s[order]


@inlined
def victim(replica: Replica, tier: int) -> int:
    chosen = number = idle_adapters.longest_idle(replica, tier)
    if replica.options.eviction <= LRU and not replica.options.eviction_policy:
        return chosen
    least = math.inf
    while number != idle_adapters.anchor_of(replica, tier):
        worth = _worth(replica, number)
        if worth < least:
            chosen, least = number, worth
        number = replica.adapters[number].newer
    return chosen


@inlined
def _worth(replica: Replica, number: int) -> float:
    adapter, policy = replica.adapters[number], replica.options.eviction
    if replica.options.eviction_policy:
        return of_adapter(replica, number)
    if policy == FIFO:
        return float(replica.adapter_options[number].loaded_at_step)
    if policy == LFU:
        return float(adapter.arrived)
    if adapter.first_waiting != NONE:
        return 2.0**40 - replica.requests[adapter.first_waiting].order
    if policy == CLAIRVOYANT:
        return -replica.all_arrival_s[
            replica.adapter_options[number].first_arrival + adapter.arrived
        ]
    return 0.0
