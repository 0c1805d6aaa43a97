"""How far the optimum and its tree move with the rule that defines it (after DistServe)."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search import Criterion, ServedShare, Slo
from loratwin.core.search.criteria import Rerun, rerun_of
from loratwin.core.search.optimum import PAPER_GRID, best_cell
from loratwin.core.twin import Outcome
from loratwin.core.workload import Scenario
from loratwin.paper.learn.compress import assemble, cuts_of
from loratwin.paper.learn.examples import Examples
from loratwin.paper.learn.model import Cells
from loratwin.paper.learn.tree import leaf_for, leaves
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.study import Context, Finding

CRITERIA: dict[str, Criterion] = {
    **{f"Share {share:g}": ServedShare(share) for share in (0.8, 0.85, 0.9, 0.95, 0.99)},
    **{
        f"SLO at {share:.0%}": Slo(headroom=0, attainment=share, tpot_is_tail=True)
        for share in (0.9, 0.99)
    },
}
PAPERS = "Share 0.9"
_DURATION_S = 3600  # a share means little without the paper's run length
_HEADINGS = {
    "criterion": "Criterion",
    "adapters_pct": "N* (% of the paper's rule's)",
    "slots_pct": "G* (%)",
    "throughput_pct": "Throughput (%)",
    "p99_ttft_s": "Median p99 TTFT (s)",
    "tpot_ms": "Median TPOT (ms)",
    "infeasible_pct": "No cell (%)",
    "tree_moved_pct": "Tree's N differs (%)",
    "tree_leaves": "Leaves",
}


def run(context: Context) -> Finding:
    # A leaf needs ten scenarios, so the usual sample would give a tree of three.
    scenarios, rows = study.sampled_scenarios(2 * context.scenarios), []
    every_seed = pd.DataFrame(
        row for scenario in scenarios for row in _labels(context.llama, scenario, context.seeds)
    )
    for seed, labels in every_seed.groupby("seed"):
        by_criterion = {name: part.reset_index() for name, part in labels.groupby("criterion")}
        for name in CRITERIA:
            moves = _against(by_criterion[name], by_criterion[PAPERS])
            rows.append({"criterion": name, "seed": seed} | moves)
    runs = pd.DataFrame(rows)
    table = study.with_intervals(runs, ["criterion"], _HEADINGS)
    panels = {
        "adapters_pct": "N* (%)",
        "slots_pct": "G* (%)",
        "throughput_pct": "Throughput (%)",
        "p99_ttft_s": "Median p99 TTFT (s)",
    }
    figure = plots.bar_panels(runs, panels, "criterion", None, 2.7)
    figure.axes[-1].set(xscale="log", xlim=(0.05, None))
    figure.axes[-1].set_xticks((0.1, 1, 10, 100), ("0.1", "1", "10", "100"))
    provenance = (
        f"{simulated(context.llama)} {len(scenarios)} of the paper's scenarios, from a cold start. "
        "Percentages are geometric means against the share of 0.9. The SLO is TTFT ≤ 2 s and "
        "TPOT ≤ 100 ms. Each tree is grown on these labels alone. "
        + context.seeds_note(_DURATION_S)
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)


def _labels(profile: Profile, scenario: Scenario, seeds: Sequence[int]) -> Iterator[dict]:
    """Each run serves every criterion, and an SLO's further seeds are the next seeds' runs."""

    @cache
    def outcome(adapters: int, slots: int, load: float, seed: int) -> Outcome:
        return rerun_of(profile, scenario, adapters, slots, _DURATION_S, seed)(load, 0)

    def reruns(adapters: int, slots: int, seed: int) -> Rerun:
        return lambda load, seed_offset: outcome(adapters, slots, load, seed + seed_offset)

    names = {"rates": scenario.rates_text, "ranks": scenario.ranks_text}
    for seed, (name, criterion) in product(seeds, CRITERIA.items()):
        row: dict = names | {"criterion": name, "seed": seed}
        shared = partial(reruns, seed=seed)
        if cell := best_cell(
            profile, scenario, PAPER_GRID, criterion, _DURATION_S, seed, slower=0, reruns=shared
        ):
            row |= {"adapters": cell.adapters, "slots": cell.slots, **cell.outcome.summary()}
        yield row | {"feasible": cell is not None}


def _against(labels: pd.DataFrame, papers: pd.DataFrame) -> dict[str, float]:
    def relative_pct(column: str) -> float:
        return 100 * np.exp(np.log(labels[column] / papers[column]).mean())

    (answers, leaf_count), (papers_answers, _) = _tree(labels), _tree(papers)
    return {
        "adapters_pct": relative_pct("adapters"),
        "slots_pct": relative_pct("slots"),
        "throughput_pct": relative_pct("total_tok_s"),
        "p99_ttft_s": labels.p99_ttft_ms.median() / 1e3,
        "tpot_ms": labels.mean_tpot_ms.median(),
        "infeasible_pct": 100 * (1 - labels.feasible.mean()),
        "tree_moved_pct": 100 * np.mean(answers != papers_answers),
        "tree_leaves": leaf_count,
    }


def _tree(labels: pd.DataFrame) -> tuple[np.ndarray, int]:
    examples, cells = Examples.of(labels), Cells.of(PAPER_GRID.adapters, PAPER_GRID.slots)
    tree = assemble(cuts_of(examples, cells), examples, cells)
    answers = [leaf_for(tree, features).adapters for features in examples.features]
    return np.array(answers), len(list(leaves(tree)))
