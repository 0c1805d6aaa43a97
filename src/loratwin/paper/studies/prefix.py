"""How the best adapters and slots move with system prompts and conversations."""

from collections.abc import Callable
from functools import partial
from itertools import product

import pandas as pd

from loratwin.core.estimate import estimate_profile
from loratwin.core.search.steady_state import Case
from loratwin.core.theme import new_figure
from loratwin.core.workload import Scenario
from loratwin.core.workload.requests import Requests
from loratwin.paper.general.frontier import Frontier
from loratwin.paper.general.sampling import PAPERS_RUN_S, scaled_lengths, with_run_length
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.logs import as_conversations
from loratwin.paper.studies.study import Context, Finding

GPU_TYPES, MODEL, RANK = ("l40s", "h100-sxm"), "llama-3.1-8b", 32
# The tokens of each adapter's system prompt, and the turns of a conversation.
TRAFFIC = {
    "Nothing shared": (0, 1),
    "System prompt, 512": (512, 1),
    "System prompt, 2,048": (2048, 1),
    "Conversations": (512, 4),
}
_RATES_PER_S = (0.1, 0.05, 0.025)
_SLOTS = (16, 32, 48, 64, 96, 128, 192)
_HEADINGS = {
    "gpu_type": "GPU",
    "traffic": "Traffic",
    "caching": "Prefix caching",
    "adapters": "N*",
    "slots": "G*",
    "slots_kv_pct": "Slots' share of the KV cache (%)",
    "hit_pct": "Prompt tokens cached (%)",
}


def run(context: Context) -> Finding:
    rows, curves = [], []
    for gpu_type, traffic, caching in product(GPU_TYPES, TRAFFIC, ("on", "off")):
        if caching == "off" and not TRAFFIC[traffic][0]:
            continue
        case, reshape = _case(gpu_type, traffic, caching == "on", context.length_factor)
        for seed in context.seeds:
            names = {"gpu_type": gpu_type, "traffic": traffic, "caching": caching, "seed": seed}
            frontier = Frontier(case, seed, reshape)
            for slots in _SLOTS:
                if slots <= case.most_slots and (most := frontier.most_adapters(slots)) >= slots:
                    curves.append(names | {"slots": slots, "adapters": most})
                else:
                    break  # more slots than adapters
            rows.append(names | _at_best(frontier))
    table = study.with_intervals(pd.DataFrame(rows), list(_HEADINGS)[:3], _HEADINGS)
    data = pd.DataFrame(curves)
    figure, axes = new_figure(len(GPU_TYPES), 2, 0.6 + 2.2 * len(GPU_TYPES), sharey="row")
    for axis, (gpu_type, caching) in zip(axes, product(GPU_TYPES, ("on", "off")), strict=True):
        # Where nothing is shared, caching changes nothing.
        is_shown = (data.caching == caching) | (data.traffic == "Nothing shared")
        shown = data[(data.gpu_type == gpu_type) & is_shown]
        plots.draw_lines(axis, shown, "slots", "adapters", "traffic")
        plots.log_slots(axis, _SLOTS)
        axis.set(title=f"{gpu_type}, prefix caching {caching}", ylabel="Most adapters")
    plots.share_legend(figure, axes)
    provenance = (
        f"Simulated by the twin of estimated profiles of {MODEL}, vLLM "
        f"{case.profile.engine.vllm_version}, at rank {RANK} and {study.SLO_WORDS}. Each adapter "
        "has a system prompt of its own before ShareGPT's lengths. A conversation has 4 turns, "
        f"each with all earlier ones in its prompt. {len(context.seeds)} seeds; bands span them, "
        "and ± is the 95% interval of their mean."
    )
    return Finding(figure, data, table, provenance, _HEADINGS)


def _case(
    gpu_type: str, traffic: str, is_caching: bool, times: float
) -> tuple[Case, Callable[[Requests], Requests]]:
    system_tokens, turns = TRAFFIC[traffic]
    profile = estimate_profile(gpu_type, MODEL, max_model_len=16_384)
    scenario = Scenario(_RATES_PER_S, (RANK,), system_tokens)
    lengths = scaled_lengths(1, 1, system_tokens)
    case = Case(profile.with_prefix_caching(is_caching), scenario, lengths, study.SLO, PAPERS_RUN_S)
    return with_run_length(case, times=times), partial(
        as_conversations, system_tokens=system_tokens, turns=turns
    )


def _at_best(frontier: Frontier) -> dict[str, float]:
    case, best = frontier.case, frontier.best()
    if best is None:
        return {"adapters": 0}
    return {
        "adapters": best.adapters,
        "slots": best.slots,
        "slots_kv_pct": 100 * (1 - case.kv_tokens(best.slots) / case.kv_tokens(0)),
        "hit_pct": 100 * best.outcome.prefix_hit_share,
    }
