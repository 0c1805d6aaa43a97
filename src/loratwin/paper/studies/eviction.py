"""Whether a better eviction rule lowers the slots needed (after CachedAttention)."""

from itertools import product

import pandas as pd

from loratwin.core.profile.versions import scheduler_behaviour
from loratwin.core.theme import GREY, new_figure
from loratwin.core.twin.mechanisms.eviction import Eviction
from loratwin.core.twin.mechanisms.prefetch import Prefetch
from loratwin.core.workload import Lengths
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context, Finding

_LATE_SLOTS = "vLLM 0.35.0, async"
POLICIES = {
    "vLLM's LRU": (),
    "LRU, batch pinned": (Eviction(policy="lru"),),
    "FIFO": (Eviction(policy="fifo"),),
    "LFU": (Eviction(policy="lfu"),),
    "Look-ahead": (Eviction(policy="lookahead"),),
    "Look-ahead, prefetch": (Eviction(policy="lookahead"), Prefetch()),
    "Offline (Belady)": (Eviction(policy="clairvoyant"),),
    # The stock LRU again, but a slot comes free a step after its last use, so nothing reloads.
    _LATE_SLOTS: (),
}
_SHORT = Lengths.fixed(23, 27)
_CPU_SLOTS = 96
# The traffic, its lengths if not ShareGPT's, and how many adapters CPU memory holds.
SETTINGS = {
    "ShareGPT": (Mix(256, 10, zipf=1.0), None, None),
    "Short requests": (Mix(256, 40, zipf=1.0), _SHORT, None),
    "Short, spilling to disk": (Mix(256, 20, zipf=1.0), _SHORT, _CPU_SLOTS),
}
SLOTS = (8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 56, 64, 80, 96)
_HEADINGS = {
    "setting": "Setting",
    "policy": "Policy",
    "slots": "G*",
    "loads_per_request": "Loads a request at G = 48",
    "e2e_ms": "Mean latency at G = 48 (ms)",
}


def run(context: Context) -> Finding:
    profile, rows = context.llama, []
    late_slots = profile.with_changes(
        engine=scheduler_behaviour("0.35.0") | {"async_scheduling": True}
    )
    for (setting, (mix, lengths, cpu_slots)), seed in product(SETTINGS.items(), context.seeds):
        traffic = mix.workload(lengths or profile.lengths, context.duration_s, seed)
        for (policy, mechanisms), slots in product(POLICIES.items(), SLOTS):
            server = late_slots if policy == _LATE_SLOTS else profile
            outcome = study.run_warm(
                server, traffic, slots, cpu_slots=cpu_slots, mechanisms=mechanisms
            )
            rows.append(
                {"setting": setting, "policy": policy, "seed": seed, "slots": slots}
                | {"p99_ttft_s": outcome.ttft.p99_ms / 1e3, "e2e_ms": outcome.e2e.mean_ms}
                | {"loads_per_request": (outcome.cpu_loads + outcome.reloads) / outcome.finished}
                | {"meets_target": study.SLO.is_met_by(outcome)}
            )
    runs, keys = pd.DataFrame(rows), ["setting", "policy", "seed"]
    fewest = runs[runs.meets_target].groupby(keys).slots.min()
    at_48 = runs[runs.slots == 48].drop(columns="slots").join(fewest, on=keys)
    table = study.with_intervals(at_48, keys[:2], _HEADINGS)
    figure, axes = new_figure(1, 3, 3.1, sharey=True)
    for axis, setting in zip(axes, SETTINGS, strict=True):
        plots.draw_lines(axis, runs[runs.setting == setting], "slots", "p99_ttft_s", "policy")
        plots.log_slots(axis, (8, 16, 32, 64, 96))
        plots.log_values(axis, "p99 TTFT (s)")
        axis.axhline(study.SLO.ttft_ms / 1e3, color=GREY, linewidth=0.8, label="Target")
        axis.set_title(setting)
    plots.share_legend(figure, axes)
    provenance = (
        f"{simulated(profile)} No real system backs any rule but vLLM's. The line of 0.35.0 has "
        "that version's scheduling with this profile's costs. 256 adapters of rank 16 "
        f"under Zipf's law, at 10, 40 and 20 requests/s. Short requests have 23/27 tokens, and "
        f"when spilling, CPU memory holds {_CPU_SLOTS} adapters. G* is the fewest slots with "
        f"{study.SLO_WORDS}. {context.seeds_note()}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)
