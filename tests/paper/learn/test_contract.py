"""What every model promises, whatever its family and its features."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from paper.learn.made_up import GRID, PROFILE, scenarios

from loratwin.core.errors import InputError
from loratwin.core.workload import Scenario
from loratwin.learn import Prediction, load_model
from loratwin.paper.learn import general
from loratwin.paper.learn.families import FAMILIES

STORED = [*FAMILIES, "tree"]
GENERAL = [general.FOREST, general.TREE, *general.BASELINES, general.SAFE_FORMULA, general.FORMULA]


@pytest.fixture(scope="module", params=STORED + GENERAL)
def model(request, trained, trained_general):
    if request.param in STORED:
        return trained.models[request.param]
    return replace(trained_general.models[request.param], grid=GRID)


@pytest.fixture(params=STORED)
def stored(request, trained):
    return trained.models[request.param]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(scenario=scenarios)
def test_answer_is_a_cell_of_the_grid_that_starts(model, scenario):
    answer = model.predict(scenario, PROFILE)
    assert answer.adapters in GRID.adapters
    assert answer.slots in GRID.slots
    assert answer.slots <= answer.adapters
    assert PROFILE.starts(answer.slots, max(scenario.ranks))
    assert 0 <= answer.total_tok_s < math.inf


def test_overload_gets_the_smallest_cell_flagged(model):
    assert model.predict(Scenario((9, 9, 4), (32,)), PROFILE) == Prediction(8, 4, 0.0, False)


def test_light_traffic_gets_more_adapters_than_heavy(model):
    light, heavy = (
        model.predict(Scenario(rates, (8, 8, 8)), PROFILE)
        for rates in ((0.1, 0.05, 0.02), (4, 1, 0.4))
    )
    assert light.feasible
    assert light.adapters > heavy.adapters


def test_rank_that_never_fits_is_an_error(model):
    with pytest.raises(InputError, match="does not start"):
        model.predict(Scenario((0.1,), (512,)), PROFILE)


def test_covers_only_the_training_range(stored):
    assert stored.covers(Scenario((0.1, 0.05, 0.02), (8, 8, 32)))
    assert stored.covers(Scenario((0.8, 0.2, 0.03), (8, 16, 16)))
    assert not stored.covers(Scenario((20, 0.05, 0.02), (8, 8, 32)))
    assert not stored.covers(Scenario((0.1, 0.05, 0.02), (8, 8, 64)))


def test_survives_its_file(stored, tmp_path):
    stored.save(tmp_path / "model.json")
    assert load_model(tmp_path / "model.json") == stored
    assert stored.profile_name == "made-up"


def test_loading_imports_no_learning_library(trained, tmp_path):
    trained.models["forest"].save(tmp_path / "forest.json")
    program = (
        "import sys; from loratwin.learn import load_model; load_model(sys.argv[1]); "
        "assert not {'sklearn', 'imodels', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "forest.json"], check=True)
