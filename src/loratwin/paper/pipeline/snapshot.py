"""A small extract of a run's simulated results, and the comparison of two such extracts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from loratwin.core.storage.files import atomic_path
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.measure.measurements import COLUMNS, Measurements
from loratwin.paper.pipeline.config import Config


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


@dataclass(frozen=True)
class Extract:
    """Some columns of one result. Timings are never among them."""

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
    "table1": Extract(
        "tables/table1.csv",
        ("figure", "runs_kept"),
        {"twin": Tolerance(0.1, 0.5)},
        ("basis", "held-out runs"),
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
# A study's table is kept as one row for each figure in it.
_STUDY_EXTRACT = Extract(
    "studies/{study}_table.csv",
    ("row", "column"),
    {"value": Tolerance(relative=0.05, absolute=0.05)},
    differing_share=0.05,
)
# Columns that are intervals, or that rest on a timing of this machine.
_LEFT_OUT = "_ci$|^timed_"
REPRODUCED = "Reproduced"


def deciding_settings(config: Config, studies: Sequence[str] = ()) -> dict[str, Any]:
    """The config that decides the extracts. Calibrating anew should give the shipped profiles."""
    testbeds = [
        testbed.model_dump(mode="json", exclude={"sweep": {"shards"}}, exclude_none=True)
        for testbed in config.testbeds
    ]
    settings = {
        "seed": config.seed,
        "learn": config.learn.model_dump(exclude={"seeds"}),
        "testbeds": testbeds,
    }
    return settings | {"studies": [_study_settings(config, name) for name in studies]}


def _study_settings(config: Config, name: str) -> dict[str, Any]:
    if name == "general":
        return {"name": name, "scenarios": config.general.scenarios}
    return {"name": name} | config.studies.model_dump(exclude={"in_default_run"}, exclude_none=True)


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
        for study in (entry["name"] for entry in settings["studies"]):
            (scratch / "studies").mkdir(exist_ok=True)
            figures = _study_figures(Path(results, _STUDY_EXTRACT.source.format(study=study)))
            figures.to_csv(scratch / "studies" / f"{study}.csv", index=False, float_format="%.5g")


def _study_figures(path: Path) -> pd.DataFrame:
    table = read_stored_table(path, {})
    table = table.drop(columns=table.filter(regex=_LEFT_OUT).columns)
    figures = table.select_dtypes("number")
    words = table.drop(columns=figures.columns).assign(row="").fillna("").astype(str)
    words = words.agg(" / ".join, axis=1).str.removesuffix(" / ")
    # Rows with the same words, as for two numbers of slots, differ by their order.
    row = words + " #" + (words.groupby(words).cumcount() + 1).astype(str)
    return figures.assign(row=row).melt("row", var_name="column")


def compare_snapshots(
    found: str | Path, expected: str | Path, summaries: Iterable[tuple[str, str]] = ()
) -> str:
    """Markdown whose first line is the verdict. What `expected` lacks is named and left out.

    `summaries` are pairs of folders of measurements that must agree: as imported, and as shipped.
    """
    if not Path(expected, "settings.json").is_file():
        return "Not comparable: there is no snapshot of expected results.\n"
    own, wanted = (
        json.loads(Path(each, "settings.json").read_text()) for each in (found, expected)
    )
    testbeds, studies = (
        [entry["name"] for entry in own[kind] if entry in wanted.get(kind, ())]
        for kind in ("testbeds", "studies")
    )
    if not (all(own[key] == wanted.get(key) for key in ("seed", "learn")) and testbeds):
        return "Not comparable: the expected results are for another config.\n"

    compared = [(testbed, *each) for testbed in testbeds for each in EXTRACTS.items()]
    compared += [("studies", name, _STUDY_EXTRACT) for name in studies]
    rows, failures = [], []
    for folder, name, extract in compared:
        paths = (Path(each, folder, f"{name}.csv") for each in (found, expected))
        differing, total = _differing_rows(extract, *paths)
        allowed = int(extract.differing_share * total)
        rows.append(f"| {folder} | {name} | {total} | {differing} | {allowed} |")
        if differing > allowed:
            failures.append(f"{folder}/{name}")
    for imported, shipped in summaries:
        tables = [vars(Measurements.load(each)) for each in (imported, shipped)]
        for name in COLUMNS:
            pair = [each[name] for each in tables]
            differing = len(pd.concat(pair).round(4).drop_duplicates(keep=False))
            rows.append(
                f"| {Path(shipped).name} | shipped {name} | {len(pair[1])} | {differing} | 0 |"
            )
            failures += [f"{Path(shipped).name}/shipped {name}"] * (differing > 0)
    subjects = ", ".join(testbeds) + (f" and {len(studies)} studies" if studies else "")
    verdict = (
        f"NOT reproduced: {', '.join(failures)} differ from the expected results."
        if failures
        else f"{REPRODUCED}: the simulated results of {subjects} are as expected."
    )
    head = ["| Testbed | Result | Rows | Outside tolerance | Allowed |", "|---|---|--:|--:|--:|"]
    names = [entry["name"] for entry in (*own["testbeds"], *own["studies"])]
    if others := [name for name in names if name not in testbeds + studies]:
        rows += ["", f"Nothing is expected with these settings for {', '.join(others)}."]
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
