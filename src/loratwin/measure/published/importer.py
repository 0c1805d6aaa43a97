"""From the authors' logs to one `Measurements` for each testbed."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import Testbed
from loratwin.measure.measurements import COLUMNS, Measurements
from loratwin.measure.published.cases import Case, blaming, read_cases
from loratwin.measure.published.layout import TREES
from loratwin.measure.published.runs import run_row
from loratwin.measure.published.sources import MEND
from loratwin.measure.published.steps import step_rows
from loratwin.measure.published.testbeds import REPOSITORY_URL, TESTBEDS

Row = dict[str, Any]

_ORDER = {
    "capacity": ["max_rank", "slots"],
    "steps": ["benchmark"],
    "loads": ["rank", "max_rank"],
    "runs": ["split", "rates", "ranks", "slots", "adapters"],
}


def import_published(source: str | Path) -> dict[str, Measurements]:
    """Read the .tar.xz archive, or a checkout of the authors' repository, by testbed name."""
    cases = read_cases(Path(source))
    if not cases:
        raise InputError(
            f"{source} holds none of the published measurements. "
            f"Give their .tar.xz archive, or the top folder of a checkout of {REPOSITORY_URL}."
        )
    imported = {}
    for model, testbed in TESTBEDS.items():
        own = [case for case in cases if case.model == model]
        for name, tree in TREES.items():
            if name != "paper" and not any(case.tree == name for case in own):
                raise InputError(f"{source} lacks {tree.root}/{model}. {MEND}")
        imported[testbed.name] = measurements = _measurements(testbed, own)
        for name in COLUMNS:
            if getattr(measurements, name).empty:
                raise InputError(f"{source} has no usable logs of {name} for {model}. {MEND}")
    return imported


def _measurements(testbed: Testbed, cases: list[Case]) -> Measurements:
    def table(name: str, trees: set[str], rows_of: Callable[[Case], Iterable[Row]]) -> pd.DataFrame:
        rows: list[Row] = []
        for case in cases:
            if case.tree in trees:
                with blaming(case.label):
                    rows += rows_of(case)
        frame = pd.DataFrame(rows, columns=list(COLUMNS[name])).astype(COLUMNS[name])
        return frame.sort_values(_ORDER[name], kind="stable", ignore_index=True)

    capacity = table("capacity", {"capacity"}, _capacity_rows)
    kv_tokens = capacity.set_index(["slots", "max_rank"]).kv_tokens.to_dict()
    paper = {case.name: case.paper for case in cases if case.paper}

    def run_rows(case: Case) -> Iterator[Row]:
        if row := run_row(case, kv_tokens):
            yield row | paper.get(case.name, {})

    return Measurements(
        testbed,
        capacity,
        steps=table("steps", {"backbone", "overhead", "loading"}, step_rows),
        loads=table("loads", {"loading"}, _load_rows),
        runs=table("runs", {"fit", "test"}, run_rows),
    )


def _capacity_rows(case: Case) -> Iterator[Row]:
    slots, max_rank = case.numbers
    kv_tokens = case.server.kv_tokens if case.server else None
    if case.refused or kv_tokens:
        yield {
            "slots": slots,
            "max_rank": max_rank,
            "starts": not case.refused,
            "kv_tokens": math.nan if case.refused else kv_tokens,
        }


def _load_rows(case: Case) -> Iterator[Row]:
    if case.server and len(case.server.cpu_loads_ms) and len(case.server.disk_loads_ms):
        yield {
            "rank": int(case.name.partition("/")[0].removeprefix("adapter_rank_")),
            "max_rank": case.numbers[0],
            "loads": len(case.server.cpu_loads_ms),
            "from_cpu_ms": np.median(case.server.cpu_loads_ms),
            "from_disk_ms": np.median(case.server.disk_loads_ms),
        }
