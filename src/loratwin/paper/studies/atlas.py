"""The best adapters and slots over GPU types and base models, under current vLLM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from loratwin.core.search.steady_state import Case
from loratwin.core.theme import PALETTE, new_figure
from loratwin.core.workload import Lengths, Scenario
from loratwin.paper.general.frontier import Frontier, highest_count
from loratwin.paper.general.sampling import PAPERS_RUN_S, profile_for, with_run_length
from loratwin.paper.report.tables import half_width
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.study import Context, Finding

GPU_TYPES = ("l4", "rtx-4090", "l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200-sxm")
MODELS = ("llama-3.2-3b", "llama-3.1-8b", "qwen3.5-9b", "qwen3-14b", "qwen3-32b")
CRITERIA = {"Stable queue": study.STABLE, "Latency": study.SLO}
_CURVES_OF = "llama-3.1-8b"
_LIFT: dict[Any, int] = {"h100-sxm": -8, "b200-sxm": 4}  # in points, to part close labels
_SCENARIO = Scenario((0.1, 0.05, 0.025), (16,))
_HEADINGS = {
    "criterion": "Criterion",
    "gpu_type": "GPU",
    "model": "Model",
    "error_pct": "Profile's error (%)",
    "adapters": "N*",
    "adapters_if_slower": "If that much slower",
    "adapters_if_faster": "If faster",
    "slots": "G*",
    "one_slot_pct": "N with G = 1 (% of N*)",
    "all_slots_pct": "With G = N (%)",
    "specialized_pct": "With --specialize-active-lora (%)",
}


def run(context: Context) -> Finding:
    rows, curves = [], []
    for names, case in _cases():
        frontier = Frontier(with_run_length(case, times=context.length_factor), context.seeds[0])
        if best := frontier.best():
            rows.append(names | _figures(frontier, best.adapters, best.slots, context.seeds))
            curves += [
                names | {"slots": slots, "adapters": most}
                for slots, most in sorted(frontier.adapters_by_slots.items())
                if 1 < slots <= most
            ]
        else:
            rows.append(names | {"adapters": 0})
    table, data = pd.DataFrame(rows), pd.DataFrame(curves)
    figure, axes = new_figure(2, 2, 8, sharey="row", height_ratios=(2, 1))
    for top, bottom, criterion in zip(axes[:2], axes[2:], CRITERIA, strict=True):
        _draw_best(top, table[(table.criterion == criterion) & (table.adapters > 0)])
        _draw_curves(bottom, data[data.criterion == criterion])
    axes[0].set_title("A stable queue, with p99 TTFT ≤ 10 s")
    axes[1].set_title(study.SLO_WORDS)
    axes[2].set_ylabel("Most adapters")
    plots.share_legend(figure, axes[:2], len(MODELS))
    provenance = (
        f"Simulated by the twin of estimated profiles, one GPU each, vLLM "
        f"{case.profile.engine.vllm_version}. ShareGPT's lengths, rank 16, and "
        f"{_SCENARIO.rates_text.replace(' ', ', ')} requests/s to the adapters in turn. "
        f"N* is the mean of {len(context.seeds)} seeds, at the G* of the first. "
        "Whiskers show N* if every step is slower or faster by the profile's mean error on the "
        "real runs most like it. A model that leaves no room for slots on a GPU is left out. "
        "qwen3.5-9b is a hybrid."
    )
    return Finding(figure, data, table, provenance, _HEADINGS)


def _cases() -> Iterator[tuple[dict, Case]]:
    lengths = Lengths.sharegpt()
    for criterion, gpu_type, model in product(CRITERIA, GPU_TYPES, MODELS):
        if profile := profile_for(gpu_type, model, lengths):
            case = Case(profile, _SCENARIO, lengths, CRITERIA[criterion], PAPERS_RUN_S)
            if case.most_slots:
                yield {"criterion": criterion, "gpu_type": gpu_type, "model": model}, case


def _figures(
    frontier: Frontier, adapters: int, slots: int, seeds: Sequence[int]
) -> dict[str, float]:
    case, basis, seed = frontier.case, frontier.case.profile.estimate, seeds[0]
    on_seeds = [adapters, *(frontier.on_seed(other).most_adapters(slots) for other in seeds[1:])]
    error_pct = basis.error_pct if basis and basis.error_pct else 0
    slower, faster = (
        Frontier(replace(case, profile=case.profile.slowed(times - 1)), seed).most_adapters(slots)
        for times in (1 + error_pct / 100, 1 / (1 + error_pct / 100))
    )
    all_slots = highest_count(
        lambda count: frontier.served_tok_s(count, count) > 0,
        adapters,
        min(case.most_slots, adapters),
    )
    frontier.most_adapters(max(all_slots, 1))
    profile = case.profile.with_changes(engine={"specialize_active_lora": True})
    specialized = Frontier(replace(case, profile=profile), seed).best()
    return {
        "error_pct": error_pct,
        "adapters": np.mean(on_seeds),
        "adapters_ci": half_width(pd.Series(on_seeds)),
        "adapters_if_slower": slower,
        "adapters_if_faster": faster,
        "slots": slots,
        "one_slot_pct": 100 * frontier.most_adapters(1) / adapters,
        "all_slots_pct": 100 * all_slots / adapters,
        "specialized_pct": 100 * specialized.adapters / adapters if specialized else 0,
    }


def _draw_best(axis: Axes, table: pd.DataFrame) -> None:
    for number, model in enumerate(MODELS):
        rows = table[table.model == model]
        place = rows.gpu_type.map(GPU_TYPES.index).astype(int) + 0.18 * (number - 2)
        spans = rows.adapters - rows.adapters_if_slower, rows.adapters_if_faster - rows.adapters
        style: dict[str, Any] = {"color": PALETTE[number], "error_kw": {"linewidth": 0.8}}
        bars = axis.barh(
            place, rows.adapters, 0.16, xerr=np.maximum(spans, 0), label=model, **style
        )
        words = [f"{n:.0f} / {slots:.0f}" for n, slots in rows[["adapters", "slots"]].values]
        axis.bar_label(bars, words, size=6, padding=2)
    axis.margins(x=0.2)
    axis.set(xlabel="Best adapters, labelled N* / G*", ylim=(len(GPU_TYPES) - 0.5, -0.5))
    axis.set_yticks(range(len(GPU_TYPES)), GPU_TYPES)


def _draw_curves(axis: Axes, curves: pd.DataFrame) -> None:
    for gpu_type, curve in curves[curves.model == _CURVES_OF].groupby("gpu_type", sort=False):
        colour = PALETTE[GPU_TYPES.index(str(gpu_type))]
        axis.plot(curve.slots, curve.adapters, ".-", color=colour, linewidth=1, markersize=3)
        start, offset = (curve.slots.iloc[0], curve.adapters.iloc[0]), (-4, _LIFT.get(gpu_type, -2))
        style: dict[str, Any] = {"color": colour, "size": 6.5, "textcoords": "offset points"}
        axis.annotate(str(gpu_type), start, offset, ha="right", **style)
    plots.log_slots(axis, (4, 16, 64, 256))
    axis.set_title(f"{_CURVES_OF}, on one seed")
