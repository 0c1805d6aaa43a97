"""From the authors' logs to one `Measurements` for each testbed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import Testbed
from loratwin.core.twin.outcome import SERVED_SHARE
from loratwin.core.workload import Scenario
from loratwin.measure.measurements import COLUMNS, Measurements
from loratwin.measure.published.cases import MEND, Case, blaming, read_cases
from loratwin.measure.published.layout import REPOSITORY_URL, TESTBEDS, TREES
from loratwin.measure.published.logs import ClientLog, series_figures
from loratwin.measure.published.steps import step_rows

Row = dict[str, Any]

_ORDER = {
    "capacity": ["max_rank", "slots"],
    "steps": ["benchmark"],
    "loads": ["rank", "max_rank"],
    "runs": ["split", "rates", "ranks", "slots", "adapters"],
}
# The authors' client falls behind from this rate, and their queue stops growing near 25,000.
CLIENT_LIMIT_REQ_S = 65
FULL_QUEUE_REQUESTS = 20_000
_FIT_RANKS = (8, 16, 32)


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


def run_row(case: Case, kv_tokens: dict[tuple[int, int], float]) -> dict[str, Any] | None:
    """None for a port clash, a crash or a cancelled job: missing data, not an infeasible cell."""
    if not (case.client or case.refused):
        return None
    slots, adapters, max_rank = case.numbers
    if case.client and case.client.adapters:
        adapters = case.client.adapters  # two runs lie in each other's folders
    rates, ranks = _rates_and_ranks(case, max_rank)
    scenario = Scenario(rates, ranks)
    offered_req_s = math.fsum(rates[turn % len(rates)] for turn in range(adapters))
    row = {
        "split": case.tree,
        "rates": scenario.rates_text,
        "ranks": scenario.ranks_text,
        "adapters": adapters,
        "slots": slots,
        "max_rank": max_rank,
        "status": "no_memory",
        "offered_req_s": offered_req_s,
        "client_behind": offered_req_s >= CLIENT_LIMIT_REQ_S,
        "queue_full": False,
    }
    if case.client:
        row |= _figures(case, case.client, offered_req_s)
        row["kv_tokens"] = kv_tokens.get((slots, max_rank), math.nan)
    return row


def _rates_and_ranks(case: Case, max_rank: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
    folder = case.name.partition("/")[0]
    if case.tree == "fit":
        rates = folder.partition("_rates_")[2]
        ranks = tuple(rank for rank in _FIT_RANKS if rank <= max_rank)
    else:
        rates, _, sizes = folder.removeprefix("rate_").partition("_size_")
        ranks = tuple(map(int, sizes.split("-")))
    return tuple(map(float, re.split("[-_]", rates))), ranks


def _figures(case: Case, client: ClientLog, offered_req_s: float) -> dict[str, Any]:
    if client.pool_tokens is None:
        raise ValueError("its client log lacks the line 'Prompts retrieved'")
    figures = client.figures | series_figures(case.series, client.figures["duration_s"])
    offered_tok_s = offered_req_s * sum(client.pool_tokens)
    total_tok_s = figures["prompt_tok_s"] + figures["output_tok_s"]
    return {
        **figures,
        "asked_output_tokens": client.pool_tokens[1],
        "offered_tok_s": offered_tok_s,
        "total_tok_s": total_tok_s,
        "status": "starved" if total_tok_s < SERVED_SHARE * offered_tok_s else "ok",
        "queue_full": figures["max_waiting"] >= FULL_QUEUE_REQUESTS,
    }
