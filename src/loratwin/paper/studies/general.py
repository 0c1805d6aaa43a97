"""How well one model decides on GPUs and base models that it was not trained on."""

from collections.abc import Iterator, Mapping

import pandas as pd

from loratwin.core.theme import GREY
from loratwin.paper.general.formula import Formula, slot_ladder
from loratwin.paper.general.frontier import Frontier
from loratwin.paper.general.labels import requests_seed
from loratwin.paper.general.sampling import draw_case, is_test
from loratwin.paper.learn.general import GeneralModel, rules_page, train
from loratwin.paper.learn.score import Decision, measured_decision, summarise
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies import plots
from loratwin.paper.studies.study import Context, Finding

TWIN, MEASURED, OTHER_SEARCH = "Twin", "Measured", "Twin search, other requests"
_ALL, _CRITERIA = "Both", {False: "The paper's rule", True: "A latency target"}
_AIMS_PCT = {"share_of_best_pct": 95, "misses_pct": 5}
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
    models, leaves = train(labels[~in_test], seed)
    simulated = pd.DataFrame(_judge_in_twin(labels[in_test], models, seed)).assign(against=TWIN)
    real = pd.DataFrame(_judge_on_measured(context, models)).assign(against=MEASURED)
    by_criterion = simulated.sort_values("criterion", ascending=False, kind="stable")
    decisions = pd.concat([simulated.assign(criterion=_ALL), by_criterion, real])
    keys = ["against", "criterion", "model"]
    table = pd.DataFrame(
        dict(zip(keys, names, strict=True)) | {"cases": len(part)} | summarise(part)
        for names, part in decisions.groupby(keys, sort=False)
    )
    table = table.assign(misses_pct=100 * table.starves / table.cases)[list(_HEADINGS)]

    shown = table[table.criterion != _ALL]
    shown = shown.assign(series=shown.criterion + ", " + shown.against.str.lower())
    labels_of = {column: _HEADINGS[column] for column in _AIMS_PCT}
    figure = plots.bar_panels(shown, labels_of, "model", "series", 4.0)
    for axis, aim_pct in zip(figure.axes, _AIMS_PCT.values(), strict=True):
        axis.axvline(aim_pct, color=GREY, linewidth=0.8, linestyle="--")
    source = f" {measured(context.llama, 'Measured rows')}" if len(real) else ""
    provenance = (
        f"Simulated by the twin of estimated profiles. Trained on "
        f"{labels['case'][~in_test].nunique():,} scenarios, and judged on "
        f"{simulated['case'].nunique():,} whose GPU type and base model are both left out of "
        f"training. The tree has {len(leaves)} leaves. Dashed lines are the aims, "
        f"95% and 5%.{source}"
    )
    data = pd.concat([simulated, real])
    return Finding(figure, data, table, provenance, _HEADINGS), rules_page(leaves)


def _judge_in_twin(
    labels: pd.DataFrame, models: Mapping[str, GeneralModel], seed: int
) -> Iterator[dict]:
    """A row for each model and each case of `labels` that has a best cell."""
    for label in labels[labels.best_adapters > 0].drop_duplicates("case").itertuples():
        case, own_seed = draw_case(seed, label.case).case, requests_seed(seed, label.case)
        frontier, formula = Frontier(case, own_seed), Formula(case, slot_ladder(case))
        features = formula.features()
        cells = {name: model.choose(formula, features) for name, model in models.items()}
        # What chance alone does: the answer that is exact for other requests of the same kind.
        other = max(1, Frontier(case, own_seed + 1).most_adapters(label.best_slots))
        cells[OTHER_SEARCH] = other, min(label.best_slots, other)
        outcomes = {cell: frontier.run(*cell) for cell in set(cells.values())}
        for name, cell in cells.items():
            tok_s, is_met = outcomes[cell].total_tok_s, case.criterion.is_met_by(outcomes[cell])
            share = min(1, tok_s / label.best_tok_s)
            decision = Decision("serves" if is_met else "starves", tok_s, share, is_met * share)
            yield _row(name, label.case, bool(label.has_latency_target), cell, decision)


def _judge_on_measured(context: Context, models: Mapping[str, GeneralModel]) -> Iterator[dict]:
    for number, (profile, scenario, cells) in enumerate(context.measured_grids()):
        for name, model in models.items():
            answer = model.predict(scenario, profile)
            yield _row(name, number, False, answer[:2], measured_decision(answer, cells))


def _row(model: str, case: int, has_target: bool, cell: tuple, decision: Decision) -> dict:
    names = {"model": model, "case": case, "criterion": _CRITERIA[has_target]}
    return names | {"adapters": cell[0], "slots": cell[1]} | decision._asdict()
