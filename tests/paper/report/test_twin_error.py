from dataclasses import replace

import pandas as pd
import pytest

from loratwin.measure.calibrate import validate
from loratwin.paper.report.twin_error import write_twin_error


def test_without_measurements_the_stored_errors_are_labelled_so(inputs, tmp_path):
    profile = inputs.profile.model_copy(update={"held_out_errors": {"tpot_pct": 4.5}})
    write_twin_error(replace(inputs, profile=profile), None, tmp_path / "table1.csv")
    table = pd.read_csv(tmp_path / "table1.csv")
    error = table[table["unit"] == "%"].squeeze()
    assert (error["figure"], error["runs_kept"], error["twin"]) == ("Mean TPOT", "clean", 4.5)
    assert "stored" in error["basis"]
    assert set(table.loc[table["unit"] == "ms", "basis"]) == {"timed now"}


def test_with_measurements_the_errors_are_computed_anew(inputs, published, tmp_path):
    measurements = published[inputs.profile.name]
    light = measurements.runs.query("split == 'test' and status == 'ok' and offered_req_s < 1")
    runs = validate(inputs.profile, replace(measurements, runs=light))
    real_tok_s = runs["total_tok_s"]
    runs = runs.assign(twin_total_tok_s=1.25 * real_tok_s, paper_total_tok_s=1.5 * real_tok_s)
    runs.to_csv(tmp_path / "validation.csv")
    write_twin_error(inputs, tmp_path / "validation.csv", tmp_path / "table1.csv")
    table = pd.read_csv(tmp_path / "table1.csv")
    row = table.query("figure == 'Throughput' and runs_kept == 'clean'").squeeze()
    assert (row["basis"], row["twin"]) == ("held-out runs", pytest.approx(25))
    assert row["paper_twin"] == pytest.approx(50)
