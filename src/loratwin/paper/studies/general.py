"""How well one model decides on GPUs and base models that it was not trained on."""

from collections.abc import Iterator, Mapping
from statistics import NormalDist

import numpy as np
import pandas as pd

from loratwin.core.theme import GREY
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
CEILING, MISS_SHARE = "Ceiling that chance allows", 0.05
# Other draws of a case's requests, and their deviation's mean as a share of the true one.
_OTHER_DRAWS, _DEVIATION_SHARE = 3, 0.886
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
    table.loc[table.model == CEILING, ["misses_pct", "strict_share_pct"]] = 100 * MISS_SHARE, None

    shown = table[table.criterion != _ALL]
    shown = shown.assign(series=shown.criterion + ", " + shown.against.str.lower())
    labels_of = {column: _HEADINGS[column] for column in ("share_of_best_pct", "misses_pct")}
    figure = plots.bar_panels(shown, labels_of, "model", "series", 4.0)
    figure.axes[1].axvline(100 * MISS_SHARE, color=GREY, linewidth=0.8, linestyle="--")
    provenance = (
        f"Simulated by the twin of estimated profiles. Trained on "
        f"{labels['case'][~in_test].nunique():,} scenarios, and judged on "
        f"{simulated['case'].nunique():,} whose GPU type and base model are both left out of "
        f"training. The tree has {len(leaves)} leaves. The ceiling is estimated: it is what "
        "knowing the mean and the spread of each scenario's limit would reach with 5% misses. "
        f"{measured(context.llama, 'Measured rows')}"
    )
    data = pd.concat([simulated, real])
    return Finding(figure, data, table, provenance, _HEADINGS), rules_page(leaves)


def _judge_in_twin(
    labels: pd.DataFrame, models: Mapping[str, GeneralModel], seed: int
) -> Iterator[dict]:
    """A row for each model and each case of `labels` that has a best cell."""
    for label in labels[labels.best_adapters > 0].drop_duplicates("case").itertuples():
        case, own_seed = draw_case(seed, label.case).case, requests_seed(seed, label.case)
        frontier = Frontier(case, own_seed)
        formula, features = frontier.formula, frontier.formula.features()
        cells = {name: model.choose(formula, features) for name, model in models.items()}
        # What chance alone does: the answer that is exact for other requests of the same kind.
        draws = (frontier.on_seed(own_seed + 1 + (draw << 40)) for draw in range(_OTHER_DRAWS))
        limits = [max(1, each.most_adapters(label.best_slots)) for each in draws]
        cells[OTHER_SEARCH] = limits[0], min(label.best_slots, limits[0])
        outcomes = {cell: frontier.run(*cell) for cell in set(cells.values())}
        for name, cell in cells.items():
            tok_s, is_met = outcomes[cell].total_tok_s, case.criterion.is_met_by(outcomes[cell])
            share = min(1, tok_s / label.best_tok_s)
            decision = Decision("serves" if is_met else "starves", tok_s, share, is_met * share)
            yield _row(name, label.case, bool(label.has_latency_target), cell, decision)
        cell = _safe_adapters(limits), label.best_slots
        share = min(1, cell[0] / label.best_adapters)
        decision = Decision("serves", share * label.best_tok_s, share, share)
        yield _row(CEILING, label.case, bool(label.has_latency_target), cell, decision)


def _safe_adapters(limits: list[int]) -> int:
    """Those that miss in `MISS_SHARE` of all draws, if the limit is log-normal."""
    logs = np.log(np.add(limits, 0.5))  # the true limit lies between two counts
    deviation = logs.std(ddof=1) / _DEVIATION_SHARE
    return int(np.exp(logs.mean() + NormalDist().inv_cdf(MISS_SHARE) * deviation))


def _judge_on_measured(context: Context, models: Mapping[str, GeneralModel]) -> Iterator[dict]:
    for number, (profile, scenario, cells) in enumerate(context.measured_grids()):
        for name, model in models.items():
            answer = model.predict(scenario, profile)
            yield _row(name, number, False, answer[:2], measured_decision(answer, cells))


def _row(model: str, case: int, has_target: bool, cell: tuple, decision: Decision) -> dict:
    names = {"model": model, "case": case, "criterion": _CRITERIA[has_target]}
    return names | {"adapters": cell[0], "slots": cell[1]} | decision._asdict()
