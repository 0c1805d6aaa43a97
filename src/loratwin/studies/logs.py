"""Made-up request logs."""

from typing import NamedTuple

import numpy as np

from loratwin.profile import Profile
from loratwin.traces import TrafficLog
from loratwin.workload import Workload


class Mix(NamedTuple):
    adapters: int
    rate_per_s: float
    zipf: float = 0.0
    ranks: tuple[int, ...] = (16,)
    gap_cv: float = 1.0

    def log(self, profile: Profile, duration_s: float, seed: int = 0) -> TrafficLog:
        """Names and ranks are unrelated to popularity."""
        generator = np.random.default_rng(seed)
        weights = generator.permutation(np.arange(1, self.adapters + 1) ** -float(self.zipf))
        ranks = generator.permutation(np.resize(self.ranks, self.adapters))
        rates_per_s = self.rate_per_s * weights / weights.sum()
        workload = Workload(rates_per_s, ranks, profile.lengths, duration_s, seed, self.gap_cv)
        names = tuple(f"adapter-{number:04}" for number in range(self.adapters))
        return TrafficLog(workload.to_replay().requests, names, workload.ranks, duration_s)
