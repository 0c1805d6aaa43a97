"""What the real server did in the cells that rules of thumb choose, beside the twin's choice."""

from collections.abc import Callable

import pandas as pd
import seaborn as sns

from loratwin.core.profile import Profile
from loratwin.core.search import PAPER_GRID, best_cell
from loratwin.core.theme import PALETTE, new_figure
from loratwin.core.workload import Scenario
from loratwin.paper.learn.decision import measured_decision, summarise
from loratwin.paper.learn.model import Prediction
from loratwin.paper.learn.optima import measured_grids
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies.frame import Context, Finding, short_name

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
    rows = []
    for profile, measurements in context.require_measured():
        for scenario, cells in measured_grids(measurements.runs).items():
            name = {"model": short_name(profile), "rates": scenario.rates_text}
            for (rule, adapters_from), cell in _choices(profile, scenario, cells).items():
                choice = {"rule": rule, "adapters_from": adapters_from, **cell._asdict()}
                rows.append(name | choice | {"decision": measured_decision(cell, cells)})
    choices = pd.DataFrame(rows)
    table = pd.DataFrame(
        {"rule": rule, "adapters_from": source, "scenarios": len(part)}
        | summarise(list(part.decision))
        for (rule, source), part in choices.groupby(["rule", "adapters_from"], sort=False)
    ).drop(columns="declined")
    data = choices.drop(columns=["decision", "total_tok_s", "feasible"]).join(
        pd.DataFrame(list(choices.decision))
    )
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
    return Finding(figure, data, table, provenance, headings)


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
            slots = max((g for g in PAPER_GRID.slots if g <= limit), default=PAPER_GRID.slots[0])
            by_adapters[adapters] = Prediction(adapters, slots, 0)
        choices[name, SAME_N] = by_adapters[served.adapters[served.total_tok_s.idxmax()]]
        choices[name, BEST_N] = max(
            by_adapters.values(), key=lambda c: measured_decision(c, cells).strict_share
        )
    return choices
