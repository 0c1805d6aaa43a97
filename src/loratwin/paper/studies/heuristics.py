"""What the real server did in the cells that rules of thumb choose, beside the twin's choice."""

from collections.abc import Callable

import pandas as pd
import seaborn as sns

from loratwin.core.profile import Profile
from loratwin.core.search.optimum import PAPER_GRID, best_cell
from loratwin.core.theme import PALETTE, new_figure
from loratwin.core.workload import Scenario
from loratwin.paper.learn.model import Prediction, snap
from loratwin.paper.learn.score import measured_decision, summarise
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies.study import Context, Finding, short_name

# From the adapters and the most slots that start, the slots wanted.
RULES: dict[str, Callable[[int, int], float]] = {
    "G = N": lambda adapters, most: adapters,
    "G = N/2": lambda adapters, most: adapters / 2,
    "G = 16": lambda adapters, most: 16,
    "G = 64": lambda adapters, most: 64,
    "Largest G that starts": lambda adapters, most: most,
}
SAME_N, BEST_N = "at the measured optimum's N", "at the rule's own best N"


def run(context: Context) -> Finding:
    choices = pd.DataFrame(
        {"model": short_name(profile), "rates": scenario.rates_text, "rule": rule}
        | {"adapters_from": adapters_from, "adapters": cell.adapters, "slots": cell.slots}
        | measured_decision(cell, cells)._asdict()
        for profile, scenario, cells in context.measured_grids()
        for (rule, adapters_from), cell in _choices(profile, scenario, cells).items()
    )
    table = pd.DataFrame(
        {"rule": rule, "adapters_from": source, "scenarios": len(part)} | summarise(part)
        for (rule, source), part in choices.groupby(["rule", "adapters_from"], sort=False)
    ).drop(columns="declined")
    figure, (axis,) = new_figure()
    bars = {"x": "strict_share_pct", "y": "rule", "hue": "adapters_from"}
    sns.barplot(table, **bars, palette=list(PALETTE[:3]), ax=axis)
    for container in axis.containers:
        axis.bar_label(container, fmt="%.0f", size=7, padding=2)
    axis.set(xlabel="Share of the best real throughput, with 0 for a failure (%)", ylabel="")
    sns.move_legend(axis, "lower center", bbox_to_anchor=(0.4, 1), ncols=3, title=None)
    provenance = (
        f"{measured(context.llama)} A rule gives only G, so it is handed N: that of the measured "
        "optimum, or the one that suits it best in hindsight. The twin chooses both, and sees no "
        "test run."
    )
    headings = {
        "rule": "Rule",
        "adapters_from": "Adapters",
        "share_of_best_pct": "Share of best (%)",
        "strict_share_pct": "With 0 for a failure (%)",
        "starves": "Starves or does not start",
        "unmeasured": "Unmeasured",
        "scenarios": "Scenarios",
    }
    return Finding(figure, choices, table, provenance, headings)


def _choices(
    profile: Profile, scenario: Scenario, cells: pd.DataFrame
) -> dict[tuple[str, str], Prediction]:
    served = cells[cells.status == "ok"]
    ours = best_cell(profile, scenario)
    if served.empty or ours is None:
        return {}
    choices = {("Twin search", "at its own N"): Prediction(ours.adapters, ours.slots, 0)}
    most = cells.slots[cells.status != "no_memory"].max()
    for name, wanted in RULES.items():
        by_adapters = {}
        for adapters in PAPER_GRID.adapters:
            limit = min(adapters, wanted(adapters, most))
            by_adapters[adapters] = Prediction(adapters, snap(limit, PAPER_GRID.slots, 1), 0)
        choices[name, SAME_N] = by_adapters[served.adapters[served.total_tok_s.idxmax()]]
        choices[name, BEST_N] = max(
            by_adapters.values(), key=lambda c: measured_decision(c, cells).strict_share
        )
    return choices
