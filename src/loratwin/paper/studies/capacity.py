"""The most traffic that a server carries, for each number of slots."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product

import pandas as pd

from loratwin.core.search.bisection import highest_count
from loratwin.core.twin import Outcome
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.paper.studies import study
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context

# Rates are sought in thousandths of a mix's own, to within this share.
_PARTS, _WITHIN = 1000, 0.04


def capacity_by_slots(
    context: Context,
    mix: Mix,
    variants: Mapping[str, Sequence[Mechanism]],
    slot_counts: Sequence[int],
    is_accepted: Callable[[Outcome], bool],
) -> pd.DataFrame:
    """A row for each variant, seed and number of slots that starts, at its highest rate."""
    profile, rows = context.llama, []

    @cache
    def outcome(variant: str, seed: int, slots: int, load: int) -> Outcome:
        scaled = mix._replace(rate_per_s=load / _PARTS * mix.rate_per_s)
        traffic = scaled.workload(profile.lengths, context.duration_s, seed)
        return study.run_warm(profile, traffic, slots, mechanisms=variants[variant])

    for variant, seed in product(variants, context.seeds):
        load = _PARTS
        for slots in slot_counts:
            cell = (variant, seed, slots)
            if outcome(*cell, load).status == "no_memory":
                break
            fits = lambda load: is_accepted(outcome(*cell, load))  # noqa: B023, E731
            if found := highest_count(fits, 1, load, _PARTS**2, _WITHIN):
                load, figures = found, outcome(*cell, found).summary()
                rows.append({"variant": variant, "seed": seed, "slots": slots} | figures)
            outcome.cache_clear()
    kept = ["variant", "seed", "slots", "offered_req_s", "total_tok_s", "mean_tpot_ms"]
    return pd.DataFrame(rows)[[*kept, "p99_ttft_ms"]]


def at_best_slots(runs: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """For each seed, the fewest slots that give the highest rate."""
    return runs.loc[runs.groupby([*keys, "seed"], sort=False).offered_req_s.idxmax()]
