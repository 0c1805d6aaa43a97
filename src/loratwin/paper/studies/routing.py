"""GPUs needed when adapters are placed, and when every GPU has them all behind a router."""

from dataclasses import replace

import pandas as pd
from matplotlib.ticker import MaxNLocator

from loratwin.core.estimate import estimate_profile
from loratwin.core.profile import Profile
from loratwin.core.search import Slo
from loratwin.core.theme import new_figure
from loratwin.core.traces import TrafficLog
from loratwin.paper.general.sampling import scaled_lengths
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.logs import Mix, as_conversations
from loratwin.paper.studies.study import Context, Finding
from loratwin.plan.goal import Goal
from loratwin.plan.planner import Planner

# Each with the tokens of its adapters' system prompts, and the turns of a conversation.
WORKLOADS = {
    "16 adapters": (Mix(16, 150), 0, 1),
    "400, uniform": (Mix(400, 120), 0, 1),
    "400, skewed": (Mix(400, 120, zipf=1.0), 0, 1),
    "400, system prompts": (Mix(400, 80, zipf=0.5), 2048, 1),
    "400, conversations": (Mix(400, 60, zipf=0.5), 512, 4),
}
PLACEMENT = "Placement"
GOALS = {PLACEMENT: Goal(Slo())} | {
    f"Pool, {words}": Goal(Slo(), layout="pool", router=router)
    for router, words in (
        ("weights", "random"),
        ("round-robin", "round-robin"),
        ("least-loaded", "least loaded"),
        ("scorers", "scorers"),
    )
}
_MOST_GPUS = 32


def run(context: Context) -> Finding:
    profile = context.own_profile or estimate_profile(
        "h100-sxm", "llama-3.1-8b", max_model_len=16_384
    )
    duration_s, rows = max(60, context.duration_s / 10), []
    for workload in ["Your trace"] if context.trace else WORKLOADS:
        log = context.trace or _log(workload, duration_s, context.seeds[0])
        gpus = {layout: _fewest_gpus(profile, log, goal) for layout, goal in GOALS.items()}
        rows.append({"workload": workload} | gpus)
    table = pd.DataFrame(rows).convert_dtypes()
    data = table.melt("workload", list(GOALS), "layout", "gpus")
    figure, (axis,) = new_figure(height_in=3.2)
    plots.draw_bars(axis, data.astype({"gpus": float}), "workload", "gpus", "layout")
    for bars in axis.containers:
        axis.bar_label(bars, size=6)
    axis.set(xlabel="", ylabel="GPUs")
    axis.yaxis.set_major_locator(MaxNLocator(integer=True))
    plots.share_legend(figure, [axis], columns=5)
    provenance = (
        f"{simulated(profile)} {context.traffic_note(duration_s)}, at "
        f"{study.SLO_WORDS} with {Slo().headroom:.0%} headroom, and with the best slots for each "
        f"layout. One without a count needs over {_MOST_GPUS} GPUs. No router was compared with a "
        "running gateway."
    )
    headings = {"workload": "Workload"} | {layout: layout for layout in GOALS}
    return Finding(figure, data, table, provenance, headings)


def _log(workload: str, duration_s: float, seed: int) -> TrafficLog:
    mix, system_tokens, turns = WORKLOADS[workload]
    log = mix.log_with(scaled_lengths(1, 1, system_tokens), duration_s, seed)
    return replace(log, requests=as_conversations(log.requests, system_tokens, turns))


def _fewest_gpus(profile: Profile, log: TrafficLog, goal: Goal) -> int | None:
    return Planner(profile, log, replace(goal, slower=0), lambda stage: None).fewest_gpus(
        _MOST_GPUS
    )
