"""Whether the twin ranks the cells near the optimum as the real server does."""

from collections.abc import Iterator

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search.optimum import PAPER_GRID
from loratwin.core.theme import new_figure
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.paper.report.provenance import measured, simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.study import Context, Finding

REAL, NOISE = "The real server", "The twin on another seed"
_FARTHEST_STEPS, _LEAST_CELLS, _OTHER_SEED = 3, 4, 10_000
_HEADINGS = {
    "against": "Twin against",
    "steps": "Grid steps from the optimum",
    "throughput_rho": "Rank correlation, throughput",
    "ttft_rho": "Rank correlation, mean TTFT",
    "throughput_error_pct": "Throughput error (%)",
    "ttft_error_pct": "Median TTFT error (%)",
}


def run(context: Context) -> Finding:
    rows = []
    for profile, scenario, grid in context.measured_grids():
        real = grid[(grid.status != "no_memory") & ~grid.client_behind]
        cells = _simulated(profile, scenario, real, _OTHER_SEED)
        for seed in context.seeds:
            twin = _simulated(profile, scenario, real, seed)
            for name, truth in ((REAL, real), (NOISE, cells)):
                rows += [{"against": name, "seed": seed} | row for row in _compared(twin, truth)]
    over_grids = dict.fromkeys(list(_HEADINGS)[2:], "mean") | {"ttft_error_pct": "median"}
    runs = pd.DataFrame(rows).groupby(["against", "steps", "seed"], as_index=False).agg(over_grids)
    table = study.with_intervals(runs, ["against", "steps"], _HEADINGS)
    figure, axes = new_figure(2, 2, 4.4, sharex=True)
    for axis, column in zip(axes, list(_HEADINGS)[2:], strict=True):
        plots.draw_lines(axis, runs, "steps", column, "against")
        axis.set(ylabel=_HEADINGS[column].replace(", ", ",\n"), xlabel=_HEADINGS["steps"])
        axis.set_xticks(range(_FARTHEST_STEPS + 1))
    plots.share_legend(figure, axes)
    source = measured(context.llama, "The test grids are measured")
    provenance = (
        f"{simulated(context.llama)} {source} Correlations are Spearman's, over the cells within "
        f"that many steps; errors are at that many. {context.seeds_note(3600)}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)


def _simulated(
    profile: Profile, scenario: Scenario, cells: pd.DataFrame, seed: int
) -> pd.DataFrame:
    pairs = zip(cells.adapters, cells.slots, strict=True)
    figures = [simulate_scenario(profile, scenario, *pair, seed=seed).summary() for pair in pairs]
    return cells[["adapters", "slots"]].join(pd.DataFrame(figures, cells.index))


def _compared(twin: pd.DataFrame, truth: pd.DataFrame) -> Iterator[dict]:
    served = truth[truth.status == "ok"]
    if served.empty:
        return
    places = truth[["adapters", "slots"]].map(PAPER_GRID.adapters.index)
    steps = (places - places.loc[served.total_tok_s.idxmax()]).abs().max(axis=1)
    for distance in range(_FARTHEST_STEPS + 1):
        near, at, row = steps <= distance, steps == distance, {"steps": distance}
        for name, column in (("throughput", "total_tok_s"), ("ttft", "mean_ttft_ms")):
            errors_pct = 100 * (twin[column] / truth[column] - 1).abs()[at]
            row[f"{name}_error_pct"] = errors_pct.agg("median" if name == "ttft" else "mean")
            if near.sum() >= _LEAST_CELLS:
                row[f"{name}_rho"] = twin[column][near].corr(truth[column][near], "spearman")
        yield row
