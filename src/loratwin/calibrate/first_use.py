"""The stall at each adapter's first request, which no micro-benchmark shows.

In a run that never queues, it is what lifts mean TTFT above the median. Its effect grows with its
square, so a descent that starts at zero would find no slope.
"""

import numpy as np
import pandas as pd

from loratwin.calibrate.validation import simulate_run
from loratwin.profile import Profile

_CANDIDATES_MS = (0, *np.geomspace(25, 1600, 25).round().tolist())


def with_first_use(profile: Profile, runs: pd.DataFrame) -> Profile:
    unqueued = runs[(runs.slots == runs.adapters) & (runs.max_waiting == 0)]
    if "warm" in runs:
        unqueued = unqueued[~unqueued.warm]
    if unqueued.empty:
        return profile

    def misfit(trial: Profile) -> float:
        ttfts = [simulate_run(trial, run).ttft for run in unqueued.itertuples()]
        skews = np.array([ttft.mean_ms / ttft.p50_ms for ttft in ttfts])
        return np.log(skews * unqueued.p50_ttft_ms / unqueued.mean_ttft_ms).abs().mean()

    loads = (profile.load.model_copy(update={"first_use_ms": float(ms)}) for ms in _CANDIDATES_MS)
    return min((profile.model_copy(update={"load": load}) for load in loads), key=misfit)
