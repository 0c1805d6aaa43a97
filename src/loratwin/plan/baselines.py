"""Simple rules for placing adapters, each given the fewest GPUs at which it meets the target."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from loratwin.plan.demand import AdapterShare, Demand, Group, group_of
from loratwin.plan.evaluator import GpuEvaluator

_FEW_SLOTS = 8


def round_robin(demand: Demand, gpus: int) -> list[Group]:
    return [demand.everything[first::gpus] for first in range(gpus)]


def by_memory(demand: Demand, gpus: int) -> list[Group]:
    """In order of rank, an equal share of slot memory for each GPU, whatever the traffic."""
    shares = sorted(demand.everything, key=demand.rank, reverse=True)
    total = sum(map(demand.rank, shares)) + 1
    groups: list[list[AdapterShare]] = [[] for _ in range(gpus)]
    placed = 0
    for share in shares:
        groups[placed * gpus // total].append(share)
        placed += demand.rank(share)
    return list(map(group_of, groups))


def by_demand(demand: Demand, gpus: int) -> list[Group]:
    """As dLoRA starts: the busiest first, each to the least loaded GPU, replicated if too busy."""
    fair_size = sum(map(demand.size, demand.everything)) / gpus
    shares = []
    for whole in demand.everything:
        replicas = max(1, math.ceil(demand.size(whole) / fair_size - 1e-9))
        shares += [AdapterShare(whole.adapter, 1 / replicas)] * replicas
    groups: list[list[AdapterShare]] = [[] for _ in range(gpus)]
    loads = [(0.0, 0, gpu) for gpu in range(gpus)]
    for share in sorted(shares, key=demand.size, reverse=True):
        size, count, gpu = loads[0]
        groups[gpu].append(share)
        heapq.heapreplace(loads, (size + demand.size(share), count + 1, gpu))
    return list(map(group_of, groups))


class Baseline(NamedTuple):
    name: str
    place: Callable[[Demand, int], list[Group]]
    # The most slots that a GPU gets, or None to let the twin tune them.
    slots: float | None

    def fewest_gpus(
        self, evaluator: GpuEvaluator, load: float, most_gpus: int
    ) -> list[Group] | None:
        demand = evaluator.demand
        for gpus in range(lower_bound(demand, load), most_gpus + 1):
            groups = [group for group in self.place(demand, gpus) if group]
            # The likeliest to fail goes first.
            groups.sort(key=lambda group: sum(map(demand.size, group)), reverse=True)
            if all(self._serves(evaluator, group, load) for group in groups):
                return groups
        return None

    def _serves(self, evaluator: GpuEvaluator, group: Group, load: float) -> bool:
        if self.slots is None:
            return evaluator.slots_that_fit(group, load) is not None
        slots = int(min(self.slots, len(evaluator.demand.ranks(group))))
        return slots <= evaluator.most_slots(group) and evaluator.passes(group, slots, load)


BASELINES = (
    Baseline("Round-robin, G = N", round_robin, math.inf),
    Baseline(f"Round-robin, G = {_FEW_SLOTS}", round_robin, _FEW_SLOTS),
    Baseline("By memory, G = N", by_memory, math.inf),
    Baseline("By demand, G = N", by_demand, math.inf),
    Baseline("Round-robin, best G", round_robin, None),
)


def lower_bound(demand: Demand, load: float) -> int:
    """The GPUs that the tokens alone would keep busy, were slots and latency free."""
    return max(1, math.ceil(demand.peak.work * load))
