"""How well one model decides on GPUs and base models that it was not trained on."""

import pandas as pd

from loratwin.core.theme import GREY, new_figure
from loratwin.paper.general import models
from loratwin.paper.general.decisions import judge_in_twin, judge_on_measured
from loratwin.paper.general.rules import rules_page
from loratwin.paper.general.sampling import is_test
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies import trials
from loratwin.paper.studies.frame import Context, Finding

TWIN, MEASURED = "Twin", "Measured"
_ALL, _CRITERIA = "Both", {False: "The paper's rule", True: "A latency target"}
_HEADINGS = {
    "against": "Judged by",
    "criterion": "Criterion",
    "model": "Model",
    "cases": "Scenarios",
    "share_of_best_pct": "Share of the best throughput (%)",
    "misses_pct": "Misses its criterion (%)",
    "strict_share_pct": "Share if a miss counts 0 (%)",
    "unmeasured": "Cells not measured",
}


def run(context: Context, labels: pd.DataFrame) -> tuple[Finding, str]:
    """Also the tree's rules, as Markdown."""
    seed, in_test = context.seeds[0], is_test(labels["case"])
    trained = models.train(labels[~in_test], seed)
    simulated = judge_in_twin(labels[in_test], trained.corrections, seed).assign(against=TWIN)
    simulated["criterion"] = simulated.has_latency_target.map(_CRITERIA)
    real = [
        judge_on_measured(profile, measurements, trained.corrections).assign(
            against=MEASURED, criterion=_CRITERIA[False]
        )
        for profile, measurements in context.measured()
    ]
    by_criterion = simulated.sort_values("has_latency_target", kind="stable")
    table = _summary(pd.concat([simulated.assign(criterion=_ALL), by_criterion, *real]))

    shown = table[table.criterion != _ALL]
    shown = shown.assign(series=shown.criterion + ", " + shown.against.str.lower())
    figure, axes = new_figure(1, 2, 4.0, sharey=True)
    for axis, column, line in zip(axes, ("share_of_best_pct", "misses_pct"), (95, 5), strict=True):
        trials.draw_bars(axis, shown, column, "model", "series")
        axis.axvline(line, color=GREY, linewidth=0.8, linestyle="--")
        axis.set(xlabel=_HEADINGS[column], ylabel="")
    trials.share_legend(figure, axes, columns=3)
    source = f" {measured(context.llama, 'Measured rows')}" if real else ""
    provenance = (
        f"Simulated by the twin of estimated profiles. Trained on "
        f"{labels['case'][~in_test].nunique():,} scenarios, and judged on "
        f"{simulated['case'].nunique():,} whose GPU type and base model are both left out of "
        f"training. The tree has {trained.tree.get_n_leaves()} leaves. Dashed lines are the aims, "
        f"95% and 5%.{source}"
    )
    decisions = pd.concat([simulated, *real])
    return Finding(figure, decisions, table, provenance, _HEADINGS), rules_page(trained)


def _summary(decisions: pd.DataFrame) -> pd.DataFrame:
    share_pct = 100 * decisions.share_of_best
    figures = decisions.assign(
        share_of_best_pct=share_pct,
        misses_pct=100 * decisions.misses,
        strict_share_pct=share_pct.fillna(0) * ~decisions.misses,
        unmeasured=share_pct.isna(),
    )
    grouped = figures.groupby(["against", "criterion", "model"], sort=False)
    means = grouped[["share_of_best_pct", "misses_pct", "strict_share_pct"]].mean()
    table = means.assign(cases=grouped.size(), unmeasured=grouped.unmeasured.sum())
    return table.reset_index()[list(_HEADINGS)]
