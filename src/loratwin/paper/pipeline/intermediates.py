"""The tables that one job leaves for the next."""

from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.storage.stored_tables import damaged, read_stored_table
from loratwin.core.workload import Scenario

_SCENARIO = {"rates": "str", "ranks": "str"}
_ANSWER = ["adapters", "slots", "total_tok_s"]


def read_labels(path: str | Path, expected_rows: int) -> pd.DataFrame:
    columns = _SCENARIO | {"feasible": "bool"} | dict.fromkeys(_ANSWER, "float64")
    labels = read_stored_table(path, columns)
    if len(labels) != expected_rows:
        raise damaged(path, f"it has {len(labels):,} of {expected_rows:,} scenarios")
    if not (labels.loc[labels.feasible, _ANSWER] >= 0).all(axis=None):
        raise damaged(path, "a feasible scenario has no answer")
    try:
        for rates, ranks in zip(labels.rates, labels.ranks, strict=True):
            Scenario.parse(str(rates), str(ranks))
    except InputError as error:
        raise damaged(path, str(error).partition(":")[0]) from error
    return labels


def read_cross_validation(path: str | Path) -> pd.DataFrame:
    table = read_stored_table(path, {"model": "str", "adapters_mape_pct": "float64"})
    if not {"forest", "tree"} <= set(table.model):
        raise damaged(path, "models are missing")
    return table
