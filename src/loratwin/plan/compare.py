"""Simple rules for placing adapters, each given the fewest servers at which it meets the target."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from loratwin.core.parallel import in_parallel
from loratwin.core.search.bisection import highest_count
from loratwin.plan.demand import Demand
from loratwin.plan.shares import AdapterShare, Group, Placement, dealt_by_size, group_of
from loratwin.plan.sizing import Problem, Sizer


def round_robin(demand: Demand, servers: int) -> Placement:
    """In the order of their names."""
    shares = sorted(demand.everything, key=demand.name)
    return [group_of(shares[first::servers]) for first in range(servers)]


def by_memory(demand: Demand, servers: int) -> Placement:
    """In order of rank, an equal share of slot memory for each server, whatever the traffic."""
    shares = sorted(demand.everything, key=lambda share: (-demand.rank(share), demand.name(share)))
    total, placed = sum(map(demand.rank, shares)) + 1, 0
    groups: list[list[AdapterShare]] = [[] for _ in range(servers)]
    for share in shares:
        groups[placed * servers // total].append(share)
        placed += demand.rank(share)
    return list(map(group_of, groups))


def by_demand(demand: Demand, servers: int) -> Placement:
    return dealt_by_size(demand.everything, demand.size, servers)


def _filled_by_rank(demand: Demand, serves: Callable[[Group], bool], most: int) -> int | None:
    """Each server takes the next adapters that it can, whatever their traffic."""
    left, count = sorted(demand.everything, key=lambda s: (-demand.rank(s), demand.name(s))), 16

    def next_fit(taken: int) -> bool:
        return serves(group_of(left[:taken]))

    for servers in range(1, most + 1):
        if not (count := highest_count(next_fit, 1, count, len(left), 0.02) or 0):
            return None
        if not (left := left[count:]):
            return servers
    return None


class Rule(NamedTuple):
    in_words: str
    place: Callable[[Demand, int], Placement] | None  # None fills servers in order of rank
    slots: float | None  # the most that a server gets, or None to let the twin tune them

    def fewest_servers(self, problem: Problem, most: int) -> int | None:
        sizer, demand, stress = Sizer(problem), problem.demand, problem.stress

        def serves(group: Group) -> bool:
            if self.slots is None:
                return sizer.slots_that_fit(group, stress) is not None
            slots = int(min(self.slots, len(demand.adapters(group))))
            return slots <= sizer.most_slots(group) and sizer.passes(group, slots, stress)

        if self.place is None:
            return _filled_by_rank(demand, serves, most)
        for servers in range(demand.lower_bound(stress.load), most + 1):
            groups = list(filter(None, self.place(demand, servers)))
            if all(map(serves, sorted(groups, key=lambda group: -demand.size(*group)))):
                return len(groups)
        return None


# By the names that plans store.
RULES = {
    "Round-robin, G = N": Rule("Dealt in turn, a slot for each adapter", round_robin, math.inf),
    "Round-robin, G = 8": Rule("Dealt in turn, 8 slots", round_robin, 8),
    "By memory, G = N": Rule("Equal memory, a slot for each adapter", by_memory, math.inf),
    "By demand, G = N": Rule("Equal traffic, a slot for each adapter", by_demand, math.inf),
    "Round-robin, best G": Rule("Dealt in turn, slots tuned", round_robin, None),
    "Filled by rank, best G": Rule("Filled in order of rank, slots tuned", None, None),
}


def simple_rules(problem: Problem, most: int) -> dict[str, int | None]:
    """They may lower `max_model_len`, since a slot for each adapter often needs that."""
    problem = replace(problem, may_shorten=True)
    counts = in_parallel(lambda rule: rule.fewest_servers(problem, most), list(RULES.values()))
    return dict(zip(RULES, counts, strict=True))
