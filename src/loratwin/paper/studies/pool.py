"""What is gained if adapters share one paged pool with the KV cache (after S-LoRA and SGLang)."""

import pandas as pd

from loratwin.core.theme import new_figure
from loratwin.core.twin.mechanisms.pool import Pool
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.capacity import at_best_slots, capacity_by_slots
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context, Finding

STOCK = "Fixed slots"
VARIANTS = {
    STOCK: (),
    "Pool, vLLM's kernels": (Pool(sized_kernels=False),),
    "Pool, kernels sized to the batch": (Pool(),),
}
WORKLOADS = {
    "Rank 16, uniform": Mix(384, 8),
    "Ranks 8 to 64, Zipf": Mix(384, 8, zipf=1.0, ranks=(8, 8, 8, 16, 16, 32, 64)),
}
SLOTS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 384)
_HEADINGS = {
    "workload": "Workload",
    "variant": "Adapter memory",
    "slots": "Best G",
    "offered_req_s": "Requests/s",
    "gain_pct": "Gain (%)",
    "uncapped_req_s": "Requests/s at G = N",
}


def run(context: Context) -> Finding:
    runs = pd.concat(
        [
            capacity_by_slots(context, mix, VARIANTS, SLOTS, study.SLO.is_met_by).assign(
                workload=name
            )
            for name, mix in WORKLOADS.items()
        ],
        ignore_index=True,
    )
    best, keys = at_best_slots(runs, ["workload", "variant"]), ["workload", "variant", "seed"]
    stock = best[best.variant == STOCK].set_index(["workload", "seed"]).offered_req_s
    uncapped = runs[runs.slots == SLOTS[-1]].set_index(keys).offered_req_s
    best = best.join(stock.rename("stock_req_s"), on=["workload", "seed"])
    best = best.join(uncapped.rename("uncapped_req_s"), on=keys)
    best["gain_pct"] = 100 * (best.offered_req_s / best.stock_req_s - 1)
    table = study.with_intervals(best, keys[:2], _HEADINGS)
    figure, axes = new_figure(1, 2, 2.9, sharey=True)
    for axis, name in zip(axes, WORKLOADS, strict=True):
        plots.draw_lines(axis, runs[runs.workload == name], "slots", "offered_req_s", "variant")
        plots.log_slots(axis, (16, 32, 64, 128, 256, 384))
        axis.set(title=name, ylabel="Most requests/s within the target")
    plots.share_legend(figure, axes)
    provenance = (
        f"{simulated(context.llama)} No real system backs the pool: paging is free, and kernels "
        f"still work at the largest rank. 384 adapters, with {study.SLO_WORDS}; rates are found "
        f"to 4%. A line ends where the server will not start. {context.seeds_note()}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)
