"""Made-up traffic."""

from typing import NamedTuple

import numpy as np

from loratwin.profile import Profile
from loratwin.traces import TrafficLog
from loratwin.workload import Lengths, Workload


class Mix(NamedTuple):
    adapters: int
    rate_per_s: float
    zipf: float = 0.0
    ranks: tuple[int, ...] = (16,)
    gap_cv: float = 1.0

    def workload(self, lengths: Lengths, duration_s: float, seed: int = 0) -> Workload:
        """Numbers and ranks are unrelated to popularity."""
        generator = np.random.default_rng(seed)
        weights = generator.permutation(np.arange(1, self.adapters + 1) ** -float(self.zipf))
        ranks = generator.permutation(np.resize(self.ranks, self.adapters))
        rates_per_s = self.rate_per_s * weights / weights.sum()
        return Workload(rates_per_s, ranks, lengths, duration_s, seed, self.gap_cv)

    def log(self, profile: Profile, duration_s: float, seed: int = 0) -> TrafficLog:
        workload = self.workload(profile.lengths, duration_s, seed)
        names = tuple(f"adapter-{number:04}" for number in range(self.adapters))
        return TrafficLog(workload.to_replay().requests, names, workload.ranks, duration_s)
