"""The sweep over cases: a row for each case and each number of slots that its search tried."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from loratwin.core.storage.stored_tables import damaged, read_stored_table
from loratwin.paper.general.formula import Features, Formula
from loratwin.paper.general.frontier import Frontier
from loratwin.paper.general.sampling import draw_case

_CASES_PER_SEED = 1_000_000
_COUNTS = ("case", "slots", "adapters", "formula_adapters", "best_adapters", "best_slots")
COLUMNS = (
    dict.fromkeys(("gpu_type", "model"), "str")
    | dict.fromkeys(_COUNTS, "int32")
    | dict.fromkeys(("best_tok_s", *Features._fields), "float32")
)


def label_cases(seed: int, numbers: Iterable[int]) -> pd.DataFrame:
    """The best cell is 0 adapters on 0 slots where no cell meets the criterion."""
    tables = []
    for number in numbers:
        gpu_type, model, case = draw_case(seed, number)
        frontier = Frontier(case, requests_seed(seed, number))
        best = frontier.best()
        slots, adapters = zip(*sorted(frontier.adapters_by_slots.items()), strict=True)
        formula = Formula(case, slots)
        columns = {
            "gpu_type": gpu_type,
            "model": model,
            "case": number,
            "slots": slots,
            "adapters": adapters,
            "formula_adapters": formula.adapters,
            "best_adapters": best.adapters if best else 0,
            "best_slots": best.slots if best else 0,
            "best_tok_s": best.outcome.total_tok_s if best else 0,
        }
        tables.append(pd.DataFrame(columns | formula.features()._asdict()))
    return pd.concat(tables, ignore_index=True).astype(COLUMNS)


def read_shards(paths: Sequence[str | Path], numbers: Sequence[range]) -> pd.DataFrame:
    """`numbers` has the cases that each file must hold."""
    tables = []
    for path, its_numbers in zip(paths, numbers, strict=True):
        tables.append(read_stored_table(path, COLUMNS))
        if set(tables[-1]["case"]) != set(its_numbers):
            raise damaged(path, "scenarios are missing")
        if tables[-1].isna().any(axis=None):
            raise damaged(path, "a figure is missing")
    return pd.concat(tables, ignore_index=True)


def requests_seed(seed: int, number: int) -> int:
    """Even, which leaves the next one free for other requests of the same case."""
    return 2 * (seed * _CASES_PER_SEED + number)
