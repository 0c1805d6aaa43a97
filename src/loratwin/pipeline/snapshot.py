"""A small extract of a run's simulated results, and the comparison of two such extracts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from loratwin.files import atomic_path
from loratwin.pipeline.config import Config
from loratwin.stored_tables import read_stored_table


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


@dataclass(frozen=True)
class Extract:
    """Some columns of one result. Timings and measured rows are never among them."""

    source: str
    keys: tuple[str, ...]
    values: Mapping[str, Tolerance]
    keep: tuple[str, str] | None = None  # only rows where this column has this value
    # Another processor may round otherwise, which flips a few near ties.
    differing_share: float = 0.0


_CLOSE, _SIMULATED = Tolerance(relative=0.02), ("source", "simulated")
EXTRACTS = {
    "labels": Extract(
        "labels.csv",
        ("rates", "ranks"),
        {"adapters": Tolerance(), "slots": Tolerance(), "total_tok_s": _CLOSE},
        differing_share=0.02,
    ),
    "fig1": Extract(
        "figures/fig1.csv", ("panel", "series", "adapters"), {"total_tok_s": _CLOSE}, _SIMULATED
    ),
    "fig2": Extract(
        "figures/fig2.csv",
        ("series", "slots"),
        dict.fromkeys(("kv_tokens", "mean_running", "total_tok_s"), _CLOSE),
        _SIMULATED,
    ),
    "fig4": Extract(
        "figures/fig4.csv",
        ("series", "tier", "rank"),
        dict.fromkeys(("load_ms", "share_pct"), _CLOSE),
        _SIMULATED,
    ),
    "table2": Extract(
        "tables/table2.csv",
        ("model",),
        dict.fromkeys(
            ("adapters_mape_pct", "slots_mape_pct", "total_tok_s_mape_pct"), Tolerance(0.1, 1.0)
        ),
        ("against", "twin labels"),
    ),
}


def deciding_settings(config: Config) -> dict[str, Any]:
    """The config that decides the extracts. Calibrating anew should give the shipped profiles."""
    testbeds = [
        testbed.model_dump(mode="json", exclude={"sweep": {"shards"}}, exclude_none=True)
        for testbed in config.testbeds
    ]
    return {"seed": config.seed, "learn": config.learn.model_dump(), "testbeds": testbeds}


def take_snapshot(results: str | Path, settings: dict[str, Any], folder: str | Path) -> None:
    with atomic_path(folder) as scratch:
        scratch.mkdir()
        (scratch / "settings.json").write_text(json.dumps(settings, indent=1) + "\n")
        for testbed in (entry["name"] for entry in settings["testbeds"]):
            (scratch / testbed).mkdir()
            for name, extract in EXTRACTS.items():
                table = _read(Path(results, testbed, extract.source), extract)
                if extract.keep:
                    table = table[table[extract.keep[0]] == extract.keep[1]]
                table = table[[*extract.keys, *extract.values]]
                table.to_csv(scratch / testbed / f"{name}.csv", index=False, float_format="%.5g")


def compare_snapshots(found: str | Path, expected: str | Path) -> str:
    """Markdown whose first line is the verdict. Testbeds that `expected` lacks are left out."""
    if not Path(expected, "settings.json").is_file():
        return "Not comparable: there is no snapshot of expected results.\n"
    own, wanted = (
        json.loads(Path(each, "settings.json").read_text()) for each in (found, expected)
    )
    same_study = all(own[key] == wanted.get(key) for key in own if key != "testbeds")
    testbeds = [entry["name"] for entry in own["testbeds"] if entry in wanted["testbeds"]]
    if not (same_study and testbeds):
        return "Not comparable: the expected results are for another config.\n"

    rows, failures = [], []
    for testbed in testbeds:
        for name, extract in EXTRACTS.items():
            paths = (Path(each, testbed, f"{name}.csv") for each in (found, expected))
            differing, total = _differing_rows(extract, *paths)
            allowed = int(extract.differing_share * total)
            rows.append(f"| {testbed} | {name} | {total} | {differing} | {allowed} |")
            if differing > allowed:
                failures.append(f"{testbed}/{name}")
    verdict = (
        f"NOT reproduced: {', '.join(failures)} differ from the expected results."
        if failures
        else f"Reproduced: the simulated results of {', '.join(testbeds)} are as expected."
    )
    head = ["| Testbed | Result | Rows | Outside tolerance | Allowed |", "|---|---|--:|--:|--:|"]
    return "\n".join([verdict, "", *head, *rows, ""])


def _read(path: Path, extract: Extract) -> pd.DataFrame:
    return read_stored_table(
        path, dict.fromkeys(extract.keys, "str") | dict.fromkeys(extract.values, "float64")
    )


def _differing_rows(extract: Extract, found: Path, expected: Path) -> tuple[int, int]:
    own = _read(found, extract)
    wanted = _read(expected, extract) if expected.is_file() else own[:0]
    both = own.merge(wanted, "outer", list(extract.keys), suffixes=("", "_wanted"), indicator=True)
    agrees = both["_merge"] == "both"
    for column, tolerance in extract.values.items():
        pair = both[column].astype(float), both[f"{column}_wanted"].astype(float)
        agrees &= np.isclose(*pair, tolerance.relative, tolerance.absolute, equal_nan=True)
    return int((~agrees).sum()), len(both)
