"""What recurrent layers and speculative decoding do to the best adapters and slots."""

from dataclasses import replace
from itertools import product

import pandas as pd

from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.model_files import ModelSource
from loratwin.core.search.steady_state import Case
from loratwin.core.theme import new_figure
from loratwin.core.workload import Lengths, Scenario
from loratwin.paper.general.frontier import Frontier
from loratwin.paper.general.sampling import PAPERS_RUN_S, with_run_length
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.study import Context, Finding

GPU_TYPE, DRAFT_TOKENS = "h100-sxm", 3
_EAGLE3 = BUILT_IN["qwen3-8b"][1] | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
# Each model, and what drafts for it.
MODELS: dict[str, tuple[str, ModelSource]] = {
    "Dense": ("qwen3-8b", _EAGLE3),
    "Hybrid": ("qwen3.5-9b", "mtp"),
}
TOKENS_PER_STEP = (None, 1.5, 2.5)
TPOTS_MS = (100, 12)
_SCENARIO = Scenario((0.1, 0.05, 0.025), (16,))
_HEADINGS = {
    "tpot_ms": "TPOT target (ms)",
    "model": "Model",
    "speculation": "Speculation",
    "adapters": "N*",
    "slots": "G*",
    "running": "Requests running",
    "kv_pct": "KV cache used (%)",
}


def run(context: Context) -> Finding:
    rows = []
    for tpot_ms, kind, gain in product(TPOTS_MS, MODELS, TOKENS_PER_STEP):
        case = with_run_length(_case(tpot_ms, kind, gain), times=context.length_factor)
        names = {"tpot_ms": tpot_ms, "model": kind}
        names["speculation"] = f"{gain} tokens a step" if gain else "Off"
        rows += [names | {"seed": seed} | _at_best(Frontier(case, seed)) for seed in context.seeds]
    runs = pd.DataFrame(rows)
    figure, axes = new_figure(len(TPOTS_MS), 2, 0.6 + 1.7 * len(TPOTS_MS), sharey=True)
    panels = product(TPOTS_MS, {"adapters": "Best adapters, N*", "slots": "Best slots, G*"}.items())
    for axis, (tpot_ms, (column, label)) in zip(axes, panels, strict=True):
        plots.draw_bars(axis, runs[runs.tpot_ms == tpot_ms], column, "model", "speculation")
        axis.set(title=f"Mean TPOT ≤ {tpot_ms} ms", xlabel=label, ylabel="")
    plots.share_legend(figure, axes)
    provenance = (
        f"Simulated by the twin of estimated profiles of one {GPU_TYPE}, vLLM "
        f"{case.profile.engine.vllm_version}. Dense is qwen3-8b with EAGLE-3, and hybrid is "
        f"qwen3.5-9b with MTP. Both draft {DRAFT_TOKENS} tokens, and the tokens gained in a step "
        "are assumed. No real run has LoRA with either. ShareGPT's lengths, rank 16, and p99 TTFT "
        f"≤ 2 s. {len(context.seeds)} seeds; whiskers span them, and ± is the 95% interval of "
        "their mean."
    )
    table = study.with_intervals(runs, list(_HEADINGS)[:3], _HEADINGS)
    return Finding(figure, runs, table, provenance, _HEADINGS)


def _case(tpot_ms: float, kind: str, gain: float | None) -> Case:
    model, draft = MODELS[kind]
    profile = estimate_profile(
        GPU_TYPE,
        model,
        max_model_len=8192,
        language_model_only=True,
        draft_model=draft if gain else None,
        draft_tokens=DRAFT_TOKENS if gain else None,
        tokens_per_step=gain,
    )
    slo = replace(study.SLO, tpot_ms=tpot_ms)
    return Case(profile, _SCENARIO, Lengths.sharegpt(), slo, PAPERS_RUN_S)


def _at_best(frontier: Frontier) -> dict[str, float]:
    if (best := frontier.best()) is None:
        return {"adapters": 0}
    return {
        "adapters": best.adapters,
        "slots": best.slots,
        "running": best.outcome.mean_running,
        "kv_pct": 100 * best.outcome.mean_kv_share,
    }
