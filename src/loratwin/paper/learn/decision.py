"""What the real server did in the cell that a model chose."""

import math
from typing import Literal, NamedTuple

import pandas as pd

from loratwin.paper.learn.model import Prediction

Verdict = Literal["serves", "starves", "no_memory", "unmeasured", "declined"]


class Decision(NamedTuple):
    verdict: Verdict
    measured_tok_s: float
    # Of the best throughput that serves. NaN if the cell was not measured, or if no cell serves.
    share_of_best: float
    # The same, but 0 unless the cell is known to serve.
    strict_share: float


def measured_decision(prediction: Prediction, cells: pd.DataFrame) -> Decision:
    """Look `prediction` up among one scenario's measured `cells`. Nothing is interpolated."""
    best_tok_s = cells.loc[cells["status"] == "ok", "total_tok_s"].max()
    nothing = math.nan if math.isnan(best_tok_s) else 0.0
    if not prediction.feasible:
        return Decision("declined", math.nan, nothing, nothing)
    found = cells[(cells["adapters"] == prediction.adapters) & (cells["slots"] == prediction.slots)]
    if found.empty:
        return Decision("unmeasured", math.nan, math.nan, nothing)
    status, total_tok_s = found.iloc[0][["status", "total_tok_s"]]
    if status == "no_memory":
        return Decision("no_memory", math.nan, nothing, nothing)
    # A starved server may move more tokens than the best one that serves; that earns nothing.
    share = math.nan if math.isnan(best_tok_s) else min(total_tok_s / best_tok_s, 1.0)
    if status == "ok":
        return Decision("serves", total_tok_s, share, share)
    return Decision("starves", total_tok_s, share, nothing)


def summarise(decisions: list[Decision]) -> dict[str, float]:
    table = pd.DataFrame(decisions, columns=list(Decision._fields))
    return {
        "share_of_best_pct": 100 * table["share_of_best"].mean(),
        "strict_share_pct": 100 * table["strict_share"].mean(),
        "starves": int(table["verdict"].isin(["starves", "no_memory"]).sum()),
        "unmeasured": int((table["verdict"] == "unmeasured").sum()),
        "declined": int((table["verdict"] == "declined").sum()),
    }
