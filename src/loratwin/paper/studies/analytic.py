"""How close a closed-form model's optimum is to the twin's and the measured one."""

from collections.abc import Iterator
from functools import cache

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search import ServedShare
from loratwin.core.search.criteria import Rerun, rerun_of
from loratwin.core.search.optimum import PAPER_GRID, best_cell
from loratwin.core.search.steady_state import Case, SteadyState
from loratwin.core.theme import GREY, PALETTE, new_figure
from loratwin.core.workload import Scenario
from loratwin.paper.learn.model import Prediction
from loratwin.paper.learn.score import measured_decision
from loratwin.paper.report.provenance import measured, simulated
from loratwin.paper.studies import study
from loratwin.paper.studies.study import Context, Finding, short_name

_DURATION_S = 3600
_HEADINGS = {
    "against": "Against",
    "same_adapters_pct": "Same N* (%)",
    "share_of_best_pct": "Share of the best throughput (%)",
    "starves_pct": "Starves (%)",
    "usual_runs": "Runs a search, usual start",
    "analytic_runs": "From the model's N*",
}


def run(context: Context) -> Finding:
    profile, rows = context.llama, []
    for scenario in study.sampled_scenarios(context.scenarios):
        if guess := estimated_best_cell(profile, scenario):
            rows += [_against_twin(profile, scenario, guess, seed) for seed in context.seeds]
    twin = pd.DataFrame(rows)
    runs = pd.concat([twin, pd.DataFrame(_against_measured(context))], ignore_index=True)
    table = study.with_intervals(runs, ["against"], _HEADINGS)
    figure, axes = new_figure(1, 2, 3.0)
    for axis, name, label in zip(axes, ("tok_s", "wait_s"), ("tokens/s", "wait (s)"), strict=True):
        x, y = twin[f"twin_{name}"], twin[f"model_{name}"].clip(lower=0.01)
        axis.plot(x, y, "+", color=PALETTE[0])
        axis.plot([x.min(), x.max()], [x.min(), x.max()], color=GREY, linewidth=0.8)
        axis.set(xlabel=f"Twin, {label}", ylabel=f"Closed form, {label}")
    axes[0].set_title("Throughput at the model's optimum")
    axes[0].locator_params(nbins=5)
    axes[1].set(title="Mean wait at the twin's optimum", xscale="log", yscale="log")
    real = f" {measured(profile, 'Measured rows')}"
    provenance = (
        f"{simulated(profile)}{real} The closed form uses the same costs, but has no cold start; "
        f"waits of 0 are drawn at 0.01 s. {context.seeds_note(_DURATION_S)}"
    )
    return Finding(figure, twin, table, provenance, _HEADINGS)


def estimated_best_cell(profile: Profile, scenario: Scenario) -> tuple[int, int] | None:
    """The grid's most adapters that do not starve, with the slots that serve the most."""
    slots = [count for count in PAPER_GRID.slots if profile.starts(count, max(scenario.ranks))]
    steady = _steady_state(profile, scenario, slots)
    most = steady.most_adapters()
    for adapters in reversed(PAPER_GRID.adapters):
        if (fits := (steady.slots <= adapters) & (adapters <= most)).any():
            return adapters, slots[(fits * steady.estimate(adapters)[0]).argmax()]
    return None


def _steady_state(profile: Profile, scenario: Scenario, slots: list[int]) -> SteadyState:
    return SteadyState(Case(profile, scenario, profile.lengths, ServedShare(), _DURATION_S), slots)


def _against_twin(profile: Profile, scenario: Scenario, guess: tuple[int, int], seed: int) -> dict:
    tried: list[tuple[int, int]] = []

    @cache
    def remembered(adapters: int, slots: int) -> Rerun:
        return cache(rerun_of(profile, scenario, adapters, slots, _DURATION_S, seed))

    def counted(adapters: int, slots: int) -> Rerun:
        tried.append((adapters, slots))
        return remembered(adapters, slots)

    best = best_cell(profile, scenario, seed=seed, reruns=counted)
    usual_runs = len(tried)
    best_cell(profile, scenario, seed=seed, reruns=counted, first_adapters=guess[0])
    row = {"against": "The twin", "seed": seed, "usual_runs": usual_runs}
    if best is None:
        return row
    outcome = remembered(*guess)(1, 0)
    model_tok_s, _ = _steady_state(profile, scenario, [guess[1]]).estimate(guess[0])
    _, model_wait_s = _steady_state(profile, scenario, [best.slots]).estimate(best.adapters)
    return row | {
        "analytic_runs": len(tried) - usual_runs,
        "same_adapters_pct": 100 * (guess[0] == best.adapters),
        "share_of_best_pct": 100 * min(1, outcome.total_tok_s / best.outcome.total_tok_s),
        "starves_pct": 100 * (outcome.status != "ok"),
        "twin_tok_s": outcome.total_tok_s,
        "model_tok_s": model_tok_s.item(),
        "twin_wait_s": best.outcome.ttft.mean_ms / 1e3,
        "model_wait_s": model_wait_s.item(),
    }


def _against_measured(context: Context) -> Iterator[dict]:
    for profile, scenario, cells in context.measured_grids():
        guess, served = estimated_best_cell(profile, scenario), cells[cells.status == "ok"]
        if guess and len(served):
            decision = measured_decision(Prediction(*guess, 0), cells)
            yield {
                "against": f"Measured, {short_name(profile)}",
                "seed": 0,
                "same_adapters_pct": 100
                * (guess[0] == served.adapters[served.total_tok_s.idxmax()]),
                "share_of_best_pct": 100 * decision.share_of_best,
                "starves_pct": 100 * (decision.verdict in ("starves", "no_memory")),
            }
