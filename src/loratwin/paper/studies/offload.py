"""Where the best slots lie once the KV cache and attention leave the GPU (after FastDecode)."""

from dataclasses import replace

from loratwin.core.twin.mechanisms.offload import Offload
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import study
from loratwin.paper.studies.capacity import at_best_slots, capacity_by_slots
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context, Finding

VARIANTS = {
    "On the GPU": (),
    **{
        f"{link_gbit_s:,} Gbit/s, speed {speed:g}": (
            Offload(link_gbit_s=link_gbit_s, remote_speed=speed),
        )
        for link_gbit_s, speed in ((100, 0.25), (400, 0.5), (3200, 1))
    },
}
MIX = Mix(384, 15, ranks=(32,))
SLOTS = (32, 64, 96, 128, 160, 192, 208)
_HEADINGS = {
    "variant": "KV cache and attention",
    "slots": "G*",
    "total_tok_s": "Tokens/s",
    "mean_tpot_ms": "Mean TPOT (ms)",
    "p99_ttft_ms": "p99 TTFT (ms)",
}


def run(context: Context) -> Finding:
    runs = capacity_by_slots(context, MIX, VARIANTS, SLOTS, study.STABLE.is_met_by)
    table = study.with_intervals(at_best_slots(runs, ["variant"]), ["variant"], _HEADINGS)
    provenance = (
        f"{simulated(context.llama)} No real system backs the offload: 512 GiB of remote KV cache, "
        "the link and the attention speed (the GPU's is 1) as named, and no overlap. 384 equal "
        f"adapters of rank 32, at the highest rate with {study.STABLE_WORDS}; "
        f"{SLOTS[-1]} slots nearly "
        f"fill the GPU. {context.seeds_note()}"
    )
    shown = {name: _HEADINGS[name] for name in ("total_tok_s", "mean_tpot_ms")} | {"slots": "Slots"}
    finding = Finding.of_runs(runs, "slots", "variant", shown, provenance)
    return replace(finding, table=table, headings=_HEADINGS)
