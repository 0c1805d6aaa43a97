"""GPUs needed at the same latency target: the planner against simple rules."""

from functools import cache

import pandas as pd
import seaborn as sns

from loratwin.core.profile import Profile
from loratwin.core.search.slo import Slo
from loratwin.core.theme import GREY, PALETTE, new_figure
from loratwin.core.traces import TrafficLog
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import SLO_WORDS, Context, Finding
from loratwin.plan.compare import RULES
from loratwin.plan.goal import Goal
from loratwin.plan.planner import Planner
from loratwin.plan.sizing import Sizer

_MIXED = (8, 8, 16, 16, 32, 64)
WORKLOADS = {
    "Uniform": Mix(400, 80),
    "Skewed": Mix(400, 80, zipf=1.0),
    "Bursty": Mix(400, 80, zipf=0.5, gap_cv=4),
    "Mixed ranks": Mix(400, 80, ranks=_MIXED),
    "Long tail, mixed ranks": Mix(1000, 100, zipf=1.0, ranks=_MIXED),
}
SMALL_WORKLOADS = {
    "7 even": Mix(7, 70, ranks=_MIXED),
    "7 skewed": Mix(7, 70, zipf=0.6, ranks=_MIXED),
    "6 bursty": Mix(6, 60, zipf=0.3, ranks=(8, 128), gap_cv=3),
}
PLANNER, EXHAUSTIVE, BOUND = "Planner", "Exhaustive", "Lower bound"
POOL = "Pool"


def run(context: Context) -> Finding:
    profile, duration_s, rows = context.profile, context.duration_s / 2, []
    logs = {"Your trace": context.trace}
    if context.trace is None:
        mixes = (WORKLOADS | SMALL_WORKLOADS).items()
        logs = {name: mix.log(profile, duration_s, context.seeds[0]) for name, mix in mixes}
    for name, log in logs.items():
        planner = Planner(profile, log, Goal(Slo(), slower=0), lambda stage: None)
        gpus, others = planner.fewest_gpus(), planner.comparisons()
        row = {"workload": name, PLANNER: gpus, **others["baselines"], POOL: others["pool_gpus"]}
        row[EXHAUSTIVE] = (
            fewest_gpus_exhaustive(profile, log, Slo()) if name in SMALL_WORKLOADS else None
        )
        servers = planner.problem.demand.lower_bound(planner.problem.stress.load)
        row |= {BOUND: servers * profile.gpus_per_server}
        rows.append(row | {"searched_up_to": others["baselines_up_to"]})
    table = pd.DataFrame(rows).convert_dtypes()
    table["saved_pct"] = 100 * (
        1 - table[PLANNER] / table[list(RULES)].astype("Float64").min(axis=1)
    )
    methods = [PLANNER, *RULES, BOUND]
    data = table[~table.workload.isin(SMALL_WORKLOADS)].melt(
        ["workload", "searched_up_to"], methods, "method", "gpus"
    )
    figure, (axis,) = new_figure(height_in=3.2)
    drawn = data.assign(gpus=data.gpus.fillna(data.searched_up_to).astype(float))
    sns.barplot(drawn, x="workload", y="gpus", hue="method", palette=[*PALETTE, GREY], ax=axis)
    for bars, (_, counts) in zip(axis.containers, data.groupby("method", sort=False), strict=True):
        pairs = zip(counts.gpus, counts.searched_up_to, strict=True)
        axis.bar_label(
            bars, [f">{most}" if pd.isna(gpus) else gpus for gpus, most in pairs], size=6
        )
    axis.set(xlabel="", ylabel="GPUs")
    sns.move_legend(axis, "lower center", bbox_to_anchor=(0.5, 1), ncols=4, title=None)
    provenance = (
        f"{simulated(profile)} {context.traffic_note(duration_s)}, at {SLO_WORDS} with "
        f"{Slo().headroom:.0%} headroom. A rule without a count needs more GPUs than were tried. "
        "A pool has every adapter on every GPU, behind the scorers. Exhaustive search tries every "
        "partition, and splits no adapter."
    )
    headings = {"workload": "Workload"} | {
        name: name for name in (PLANNER, *methods[1:], POOL, EXHAUSTIVE)
    }
    headings |= {"searched_up_to": "Tried up to", "saved_pct": "Saved on the best rule (%)"}
    return Finding(figure, data, table, provenance, headings)


def fewest_gpus_exhaustive(profile: Profile, log: TrafficLog, slo: Slo) -> float | None:
    """Over every partition of the adapters and every number of slots; None if none works."""
    sizer = Sizer(Goal(slo, slower=0).problem(profile, log))
    shares, stress = sizer.demand.everything, sizer.problem.stress

    @cache
    def fits(members: int) -> bool:
        group = tuple(share for i, share in enumerate(shares) if members >> i & 1)
        counts = range(sizer.most_slots(group), 0, -1)
        return any(sizer.passes(group, slots, stress) for slots in counts)

    @cache
    def fewest(left: int) -> float:
        first = left & -left
        subsets = (part for part in range(left + 1) if part & first and part & left == part)
        options = (1 + fewest(left ^ part) for part in subsets if fits(part))
        return min(options, default=float("inf")) if left else 0

    count = fewest(2 ** len(shares) - 1)
    return count if count < float("inf") else None
