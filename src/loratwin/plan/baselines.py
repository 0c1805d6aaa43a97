"""Simple rules for placing adapters, each given the fewest GPUs at which it meets the target."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from loratwin.plan.demand import Demand
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.shares import AdapterShare, Group, Placement, group_of, routed

_FEW_SLOTS = 8


def round_robin(demand: Demand, gpus: int) -> Placement:
    return [demand.everything[first::gpus] for first in range(gpus)]


def by_memory(demand: Demand, gpus: int) -> Placement:
    """In order of rank, an equal share of slot memory for each GPU, whatever the traffic."""
    shares = sorted(demand.everything, key=demand.rank, reverse=True)
    total = sum(map(demand.rank, shares)) + 1
    groups: list[list[AdapterShare]] = [[] for _ in range(gpus)]
    placed = 0
    for share in shares:
        groups[placed * gpus // total].append(share)
        placed += demand.rank(share)
    return list(map(group_of, groups))


def by_demand(demand: Demand, gpus: int) -> Placement:
    """As dLoRA starts: the busiest first, each to the least loaded GPU, replicated if too busy."""
    fair_size = sum(map(demand.size, demand.everything)) / gpus
    shares = []
    for whole in demand.everything:
        replicas = max(1, math.ceil(demand.size(whole) / fair_size - 1e-9))
        shares += whole.pieces(replicas)
    groups: list[list[AdapterShare]] = [[] for _ in range(gpus)]
    loads = [(0.0, 0, gpu) for gpu in range(gpus)]
    for share in sorted(shares, key=demand.size, reverse=True):
        size, count, gpu = loads[0]
        groups[gpu].append(share)
        heapq.heapreplace(loads, (size + demand.size(share), count + 1, gpu))
    return routed(groups)


class Baseline(NamedTuple):
    name: str  # as plans store it
    in_words: str
    place: Callable[[Demand, int], Placement]
    # The most slots that a GPU gets, or None to let the twin tune them.
    slots: float | None

    def fewest_gpus(self, evaluator: GpuEvaluator, load: float, most_gpus: int) -> Placement | None:
        counts = range(lower_bound(evaluator.demand, load), most_gpus + 1)
        return next(filter(None, (self.on_gpus(evaluator, load, gpus) for gpus in counts)), None)

    def on_gpus(self, evaluator: GpuEvaluator, load: float, gpus: int) -> Placement | None:
        demand = evaluator.demand
        groups = [group for group in self.place(demand, gpus) if group]
        likeliest_to_fail = sorted(groups, key=lambda group: -sum(map(demand.size, group)))
        return groups if all(self._serves(evaluator, g, load) for g in likeliest_to_fail) else None

    def _serves(self, evaluator: GpuEvaluator, group: Group, load: float) -> bool:
        if self.slots is None:
            return evaluator.slots_that_fit(group, load) is not None
        slots = int(min(self.slots, len(evaluator.demand.ranks(group))))
        return slots <= evaluator.most_slots(group) and evaluator.passes(group, slots, load)


BASELINES = (
    Baseline("Round-robin, G = N", "Dealt in turn, a slot for each adapter", round_robin, math.inf),
    Baseline(
        f"Round-robin, G = {_FEW_SLOTS}",
        f"Dealt in turn, {_FEW_SLOTS} slots",
        round_robin,
        _FEW_SLOTS,
    ),
    Baseline("By memory, G = N", "Equal memory, a slot for each adapter", by_memory, math.inf),
    Baseline("By demand, G = N", "Equal traffic, a slot for each adapter", by_demand, math.inf),
    Baseline("Round-robin, best G", "Dealt in turn, slots tuned", round_robin, None),
)
BALANCED = Baseline("By demand, best G", "Equal traffic, slots tuned", by_demand, None)


def lower_bound(demand: Demand, load: float) -> int:
    """The GPUs that the tokens alone would keep busy, were slots and latency free."""
    return max(1, math.ceil(demand.peak.work * load))
