"""A server, a kind of traffic and a criterion: everything but the adapters and the slots."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile, slot_rank
from loratwin.core.search import ServedShare, Slo
from loratwin.core.workload import Lengths, Scenario


@dataclass(frozen=True)
class Case:
    profile: Profile
    scenario: Scenario
    lengths: Lengths  # each prompt includes the scenario's shared prefix
    criterion: Slo | ServedShare
    duration_s: float
    gap_cv: float = 1.0

    @property
    def rank(self) -> int:
        return slot_rank(max(self.scenario.ranks))

    @cached_property
    def most_slots(self) -> int:
        """The most with which the server starts, and holds the longest request."""
        profile = self.profile
        needed = profile.tokens_to_start() + 2 * profile.engine.block_tokens
        slots = int(profile.memory.kv_tokens_without_slots / profile.memory.slot_tokens(self.rank))
        # The allocator's rounding is not monotonic, so neighbours must start too.
        while slots > 0 and self.kv_tokens(slots) < needed * 1.1:
            slots -= 1 + slots // 50
        return slots

    def kv_tokens(self, slots: int) -> int:
        return self.profile.kv_tokens(slots, self.rank)

    def counts_by_rate(self, adapters: NDArray) -> NDArray:
        """How many of `adapters` get each of the scenario's rates, along a new last axis."""
        kinds = len(self.scenario.rates_per_s)
        return (adapters[..., None] + np.arange(kinds)[::-1]) // kinds

    def with_rates(self, times: float) -> "Case":
        rates_per_s = tuple(times * rate for rate in self.scenario.rates_per_s)
        return replace(self, scenario=replace(self.scenario, rates_per_s=rates_per_s))
