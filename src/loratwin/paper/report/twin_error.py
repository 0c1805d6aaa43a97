"""table1: how far the twin is from the real server, and what it costs to run."""

import platform
import time
from pathlib import Path
from typing import Any

import pandas as pd

from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.core.twin import compile_now, simulate_scenario
from loratwin.measure.calibrate import error_table
from loratwin.measure.calibrate.validation import ERROR_ROWS, describe_errors
from loratwin.measure.measurements import COLUMNS
from loratwin.paper.report.inputs import FigureInputs
from loratwin.paper.report.provenance import measured
from loratwin.paper.report.tables import save_table

HEADINGS = {
    "basis": "Basis",
    "figure": "Figure",
    "runs_kept": "Runs kept",
    "runs": "Runs",
    "statistic": "Statistic",
    "twin": "Twin",
    "null": "Null model",
    "paper_twin": "Paper's twin",
    "unit": "Unit",
    "paper_smape_pct": "Twin, in the paper's SMAPE (%)",
}
_SPLITS = {"test": "held-out runs", "fit": "runs fitted on"}
_HOUR_S = 3600
_REPEATS = 3


def write_twin_error(inputs: FigureInputs, validation: str | Path | None, path: str | Path) -> None:
    profile = inputs.profile
    caption = f"The twin of {profile.description}: its error against measured runs, and its cost. "
    if validation:
        runs = read_stored_table(validation, COLUMNS["runs"] | {"clean": "bool"})
        rows = _error_rows(runs) + _validation_cost_rows(runs)
        caption += (
            "Errors are from simulating each measured run again in this pipeline run. The null "
            "model serves all that is offered, starves above one threshold of offered tokens, and "
            "has the constant latency that best fits the runs fitted on, on each side of it. "
        )
        if "WARNING" in (verdict := describe_errors(profile)):
            caption += f"{verdict.splitlines()[-1]} "
    elif profile.estimate:
        rows = []
        caption += f"{profile.estimate.statement} "
    else:
        rows = _stored_error_rows(profile.held_out_errors)
        caption += (
            "Errors are those stored in the profile when it was calibrated; "
            "this pipeline run had no measurements to recompute them. "
        )
    table = pd.DataFrame(rows + _cost_rows(inputs), columns=list(HEADINGS))
    shown = {name: heading for name, heading in HEADINGS.items() if table[name].notna().any()}
    if "paper_smape_pct" in shown:
        caption += "The paper's SMAPE is on half the usual scale. "
    if "paper_twin" in shown:
        caption += (
            "The paper's twin is scored and timed from its authors' logs, on their machine; much "
            "of its throughput error comes from how it samples request lengths. "
        )
    caption += (
        f"Times are measured on one core of this machine ({platform.machine()}), which other jobs "
        "may have shared."
    )
    if not profile.estimate:
        caption += f" {measured(profile, 'Runs: measured')}"
    save_table(table, path, caption, shown)


def _error_rows(runs: pd.DataFrame) -> list[dict[str, Any]]:
    errors = error_table(runs).sort_values("split", ascending=False, kind="stable")
    errors = errors.rename(
        columns={"error_pct": "twin", "null_pct": "null", "paper_twin_pct": "paper_twin"}
    )
    return errors.assign(basis=errors["split"].replace(_SPLITS), unit="%").to_dict("records")


def _stored_error_rows(errors: dict[str, float]) -> list[dict[str, Any]]:
    basis = {"basis": "held-out runs, stored in the profile", "unit": "%"}
    known = {row.key: row._asdict() for row in ERROR_ROWS}
    return [basis | known.get(key, {"figure": key}) | {"twin": pct} for key, pct in errors.items()]


def _validation_cost_rows(runs: pd.DataFrame) -> list[dict[str, Any]]:
    runs = runs[runs["twin_status"] != "no_memory"].dropna(subset="duration_s")
    if runs["paper_wall_s"].notna().any():  # compare the two twins on the same runs
        runs = runs.dropna(subset="paper_wall_s")
    hour_ms = runs[["twin_wall_s", "paper_wall_s"]].mul(1000 * _HOUR_S / runs["duration_s"], axis=0)
    twin_ms, paper_ms = hour_ms.mean()
    figures = {"runs": len(runs), "statistic": "mean", "twin": twin_ms, "paper_twin": paper_ms}
    return [{"basis": "timed now", "figure": "one simulated hour", **figures, "unit": "ms"}]


def _cost_rows(inputs: FigureInputs) -> list[dict[str, Any]]:
    compile_now()
    scenario, counts, rows = inputs.scenario(), inputs.all_adapters, []
    rank = max(scenario.ranks)
    for adapters in dict.fromkeys((counts[0], counts[len(counts) // 2], counts[-1])):
        fitting = [
            slots
            for slots in inputs.all_slots
            if slots <= adapters and inputs.profile.starts(slots, rank)
        ] or [1]
        slots, times_ms = fitting[len(fitting) // 2], []
        for _ in range(_REPEATS):
            start_s = time.process_time()
            outcome = simulate_scenario(inputs.profile, scenario, adapters, slots, _HOUR_S)
            times_ms.append(1000 * (time.process_time() - start_s))
        cell = f"N = {adapters}, G = {slots}, {outcome.offered_req_s:.2g} req/s"
        figures = {"statistic": f"best of {_REPEATS}", "twin": min(times_ms), "unit": "ms"}
        rows.append({"basis": "timed now", "figure": f"one simulated hour: {cell}", **figures})
    return rows
