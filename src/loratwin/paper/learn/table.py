"""table2's rows and wording: each model's errors, decisions and speed, beside the paper's."""

from collections.abc import Iterable, Mapping

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.paper.learn.examples import Examples, errors_pct
from loratwin.paper.learn.model import Model, answers
from loratwin.paper.report.tables import half_width

TWIN_LABELS, MEASURED_OPTIMA = "twin labels", "measured optima"
SEED_FIGURES = ("adapters_mape_pct", "slots_mape_pct", "adapters_smape_pct", "slots_smape_pct")
HEADINGS = {
    "against": "Against",
    "model": "Model",
    "scenarios": "Scenarios",
    "adapters_mape_pct": "N MAPE",
    "slots_mape_pct": "G MAPE",
    "total_tok_s_mape_pct": "Tok/s MAPE",
    "adapters_smape_pct": "N SMAPE",
    "paper_adapters_smape_pct": "Paper's N",
    "slots_smape_pct": "G SMAPE",
    "paper_slots_smape_pct": "Paper's G",
    "total_tok_s_smape_pct": "Tok/s SMAPE",
    "share_of_best_pct": "Share of best",
    "strict_share_pct": "Strict share",
    "starves": "Starves",
    "unmeasured": "Unmeasured",
    "declined": "Declined",
    "predict_ms": "ms a prediction",
}

# The paper's SMAPE on (adapters, slots). A range covers both testbeds, or all four linear models.
_LINEAR = dict.fromkeys(("linear", "ridge", "bayesian_ridge", "pls"), ("38.6–40.6", None))
_PAPER: dict[str, Mapping[str, tuple[str, str | None]]] = {
    "h100-64gb-llama-3.1-8b": {
        **_LINEAR,
        "forest": ("0.05–1.0", "6.73"),
        "tree": ("3.70", "10.86"),
    },
    "h100-64gb-qwen-2.5-7b": {**_LINEAR, "forest": ("0.05–1.0", "≤ 7.2")},
}


def score_table(
    testbed: str,
    cross_validation: pd.DataFrame,
    on_measured: pd.DataFrame,
    predict_ms: Mapping[str, float],
    seeds: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Every column of `HEADINGS` is present, and empty where it does not apply."""
    parts = [cross_validation.assign(against=TWIN_LABELS)]
    if len(on_measured):
        paper = [_PAPER.get(testbed, {}).get(name, (None, None)) for name in on_measured["model"]]
        parts.append(on_measured.assign(against=MEASURED_OPTIMA))
        parts[-1][["paper_adapters_smape_pct", "paper_slots_smape_pct"]] = paper
    table = pd.concat(parts, ignore_index=True)
    if seeds is not None:
        widths = half_width(seeds.groupby(["against", "model"])[list(SEED_FIGURES)])
        table = table.join(widths.add_suffix("_ci"), on=["against", "model"])
    table["predict_ms"] = table["model"].map(predict_ms)
    return table.reindex(columns=[*HEADINGS, *(name for name in table if name not in HEADINGS)])


def seed_table(
    repeats: Iterable[tuple[Model, dict]], optima: pd.DataFrame, profile: Profile
) -> pd.DataFrame:
    """A row for each repeat of a model, on the labels and on the measured optima."""
    truth, rows = Examples.of(optima), []
    for model, errors in repeats:
        on_measured = (
            errors_pct(truth, answers(model, truth.scenarios, profile)) if len(truth) else {}
        )
        rows.append(errors | {"against": TWIN_LABELS, "model": model.family})
        rows.append(on_measured | {"against": MEASURED_OPTIMA, "model": model.family})
    return pd.DataFrame(rows)[["against", "model", *SEED_FIGURES]]


def caption(table: pd.DataFrame, simulated: str, measured: str) -> str:
    """`simulated` and `measured` say where the labels and the optima come from."""
    parts = [
        "Errors in % on adapters (N), slots (G) and throughput, over the scenarios that have a "
        "feasible cell. SMAPE is on the paper's scale, half the usual one.",
        simulated,
        "Those rows are cross-validated on rates left out of training.",
        "The null model gives the labels' median to every scenario. Figures are of the first "
        "seed. ± is the 95% interval of the mean over seeds, which draw the folds and the forest.",
    ]
    if (table["against"] == MEASURED_OPTIMA).any():
        parts += [measured, "No model was trained or tuned on those scenarios."]
    if table["paper_adapters_smape_pct"].notna().any():
        parts.append(
            "The paper's columns are its SMAPE on its 9 test scenarios, whose labels may starve."
        )
    if table["starves"].notna().any():
        parts.append(
            "Share of best is the chosen cell's measured throughput over the best that does not "
            "starve, capped at 100%, without unmeasured cells; the strict share counts starved and "
            "unmeasured cells as 0. Declined is the answer that no cell serves: 0 in both shares, "
            "which leave out scenarios where that is true."
        )
    else:
        parts.append("Scoring the decisions needs measured grids, and this run has none.")
    return " ".join([*parts, "Times are CPU time on the machine that ran the pipeline."])
