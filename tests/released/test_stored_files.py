"""Every file that a released version wrote opens, with nothing lost."""

import json
from pathlib import Path

import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin import Scenario, load_plan, load_profile
from loratwin.learn import load_model
from loratwin.measure import Measurements
from loratwin.plan.deploy import routing_csv, serve_script
from loratwin.plan.rehearsal import load_requests

RELEASED = Path(__file__).with_name("5a4ea1d")
MODELS = [f"models/{family}.json" for family in ("forest", "linear", "rulefit", "tree")]
READERS = {
    "profile.json": load_profile,
    "plan/profile.json": load_profile,
    "plan/plan.json": load_plan,
    "measurements/testbed.json": lambda path: Measurements.load(path.parent).testbed,
    **dict.fromkeys(MODELS, load_model),
}


def assert_holds(value, stored, where):
    """Each stored key is a key or an attribute of `value`, with the stored value."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version"}:
            part = value[key] if isinstance(value, dict) else getattr(value, key)
            assert_holds(part, stored[key], f"{where}.{key}")
    elif isinstance(stored, list):
        for part, stored_part in zip(value, stored, strict=True):
            assert_holds(part, stored_part, where)
    else:
        assert value == stored, where


@pytest.mark.parametrize("name", READERS)
def test_every_key_is_read_and_written_again(name):
    stored, opened = json.loads((RELEASED / name).read_text()), READERS[name](RELEASED / name)
    assert_holds(opened, stored, name)
    assert_holds(json.loads(opened.model_dump_json()), stored, name)


@pytest.mark.parametrize("name", ["capacity", "steps", "loads", "runs"])
def test_measured_table_keeps_every_row_and_column(name):
    stored = pd.read_csv(RELEASED / "measurements" / f"{name}.csv", dtype={"ranks": str})
    opened = getattr(Measurements.load(RELEASED / "measurements"), name)
    pd.testing.assert_frame_equal(opened[stored.columns], stored, check_dtype=False)


def test_plan_gives_the_files_that_were_written_beside_it():
    folder = RELEASED / "plan"
    plan, profile = load_plan(folder / "plan.json"), load_profile(folder / "profile.json")
    assert serve_script(plan, profile).encode() == (folder / "serve.sh").read_bytes()
    assert routing_csv(plan).encode() == (folder / "routing.csv").read_bytes()
    path = folder / "requests.parquet"
    replays = [load_requests(plan, path, gpu, None) for gpu in range(len(plan.gpus))]
    assert sum(len(each.requests.arrival_s) for each in replays) == len(pd.read_parquet(path))


@pytest.mark.parametrize("name", MODELS)
def test_model_answers(name):
    answer = load_model(RELEASED / name).predict(Scenario((0.1, 0.05), (8,)), load_profile(LLAMA))
    assert answer.feasible
    assert answer.total_tok_s > 0
