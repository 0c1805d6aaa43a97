from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from loratwin.measure import Measurements
from loratwin.paper.report.twin_against_real import draw_twin_against_real, runs_over_loads

CPU_MEASUREMENTS = Path(__file__).parents[3] / "resources" / "cpu-micro-llama"


@pytest.fixture
def live(inputs):
    return replace(inputs, measurements=Measurements.load(CPU_MEASUREMENTS))


def test_live_runs_are_drawn_against_load_with_a_line_for_each_server(live, tmp_path, drawn_once):
    draw_twin_against_real(live, tmp_path / "fig7.pdf")
    data = pd.read_csv(tmp_path / "fig7.csv")
    assert (data.groupby("series")["source"].nunique() == 2).all()
    assert (data.groupby(["series", "source"])["offered_req_s"].nunique() > 1).all()


def test_runs_that_vary_the_slots_are_not_drawn_against_load(live):
    runs = live.measurements.runs
    both = pd.concat([runs, runs.assign(slots=1)], ignore_index=True)
    assert runs_over_loads(replace(live, measurements=replace(live.measurements, runs=both))).empty
