"""The best cell of each scenario that was measured over a grid on the real server."""

from pathlib import Path

import pandas as pd

from loratwin.core.search import TIE_SHARE
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.core.workload import Scenario

COLUMNS = ["rates", "ranks", "feasible", "adapters", "slots", "total_tok_s"]


def measured_grids(runs: pd.DataFrame) -> dict[Scenario, pd.DataFrame]:
    """The test runs of each scenario that varies both adapters and slots, a row for each cell."""
    grids = {}
    for (rates, ranks), cells in runs[runs["split"] == "test"].groupby(["rates", "ranks"]):
        if cells["adapters"].nunique() > 1 and cells["slots"].nunique() > 1:
            # Of repeated runs, the worst counts.
            cells = cells.sort_values("total_tok_s", na_position="first", kind="stable")
            grids[Scenario.parse(rates, ranks)] = cells.drop_duplicates(["adapters", "slots"])
    return grids


def measured_optima(runs: pd.DataFrame) -> pd.DataFrame:
    """A label for each measured grid. Ties break as in the search."""
    rows = []
    for scenario, cells in measured_grids(runs).items():
        served = cells[cells["status"] == "ok"]
        tied = served[served["total_tok_s"] >= (1 - TIE_SHARE) * served["total_tok_s"].max()]
        row = {"rates": scenario.rates_text, "ranks": scenario.ranks_text, "feasible": False}
        if len(tied):
            best = tied.sort_values(["adapters", "p99_ttft_ms", "slots"]).iloc[0]
            row |= {"feasible": True, "adapters": best["adapters"], "slots": best["slots"]}
            row["total_tok_s"] = round(best["total_tok_s"])
        rows.append(row)
    return _typed(pd.DataFrame(rows, columns=COLUMNS))


def read_optima(path: str | Path, testbed: str | None = None) -> pd.DataFrame:
    """With `testbed`, its rows of a table that covers several."""
    kinds = {"rates": "str", "ranks": "str", "feasible": "bool"}
    optima = read_stored_table(path, kinds | dict.fromkeys(COLUMNS[3:], "Int64"))
    if testbed is not None:
        optima = optima[optima["testbed"] == testbed]
    return _typed(optima[COLUMNS].reset_index(drop=True))


def _typed(optima: pd.DataFrame) -> pd.DataFrame:
    return optima.astype({"feasible": bool} | dict.fromkeys(COLUMNS[3:], "Int64"))
