"""Other orders of admission, and what they cost in recompute (after FastServe)."""

from itertools import product
from typing import Any

import numpy as np

from loratwin.core.twin import Outcome
from loratwin.core.twin.mechanisms.ageing import Ageing
from loratwin.core.twin.mechanisms.feedback import Feedback
from loratwin.core.twin.mechanisms.policy import admission_policy
from loratwin.core.twin.mechanisms.resident_first import ResidentFirst
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import study
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context, Finding


@admission_policy
def quiet_first(request: Any) -> float:
    """The adapters that have had the fewest requests so far go first."""
    return request.arrived / (1 + request.now_s)


POLICIES = {
    "FCFS (vLLM)": (),
    "Quiet adapters first": (quiet_first,),
    "Resident first": (ResidentFirst(),),
    "Ageing, 2 s": (Ageing(max_wait_s=2),),
    "Ageing, 20 s": (Ageing(max_wait_s=20),),
    "Feedback, 0.5 s": (Feedback(quantum_s=0.5),),
    "Feedback, 4 s": (Feedback(quantum_s=4),),
}
MIX = Mix(128, 12, zipf=1.2)
SLOTS = (20, 24, 28, 32, 36, 40, 48)
_HEADINGS = {
    "slots": "Slots",
    "policy": "Policy",
    "p99_ttft_s": "p99 TTFT (s)",
    "worst_adapter_ttft_s": "Worst adapter's mean TTFT (s)",
    "mean_e2e_s": "Mean end to end (s)",
    "recomputed_pct": "Tokens recomputed (%)",
}


def run(context: Context) -> Finding:
    profile, rows = context.llama, []
    for seed in context.seeds:
        # To the last request, so that none hides unfinished.
        traffic = MIX.workload(profile.lengths, context.duration_s, seed).to_replay(to_the_end=True)
        for slots, (policy, mechanisms) in product(SLOTS, POLICIES.items()):
            outcome = study.run_warm(profile, traffic, slots, mechanisms=mechanisms)
            rows.append({"slots": slots, "policy": policy, "seed": seed} | _figures(outcome))
    provenance = (
        f"{simulated(profile)} No real system backs any policy but FCFS. 128 adapters of rank 16 "
        "under Zipf's law, at 12 requests/s. Preemption recomputes, and swaps nothing. "
        + context.seeds_note()
    )
    logs = [column for column in _HEADINGS if column.endswith("_s")]
    return Finding.of_runs(rows, "slots", "policy", _HEADINGS, provenance, logs)


def _figures(outcome: Outcome) -> dict[str, float]:
    served_tokens = outcome.total_tok_s * outcome.duration_s
    return {
        "p99_ttft_s": outcome.ttft.p99_ms / 1e3,
        "worst_adapter_ttft_s": np.nanmax(outcome.per_adapter["mean_ttft_ms"]) / 1e3,
        "mean_e2e_s": outcome.e2e.mean_ms / 1e3,
        "recomputed_pct": 100 * outcome.recomputed_tokens / served_tokens,
    }
