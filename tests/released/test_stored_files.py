"""Every file that a released version wrote opens, with nothing lost."""

import json
from pathlib import Path

import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin import Scenario, load_plan, load_profile
from loratwin.core.profile.costs import NO_PHYSICS
from loratwin.core.profile.margin import margin_of
from loratwin.core.storage.files import read_document
from loratwin.learn import load_model
from loratwin.measure import Measurements
from loratwin.plan.deploy import routing_csv, serve_script
from loratwin.plan.requests_file import load_requests
from loratwin.plan.stored import Check

RELEASED, SECOND = (Path(__file__).with_name(commit) for commit in ("5a4ea1d", "bf4be31"))
MODELS = [f"models/{family}.json" for family in ("forest", "linear", "rulefit", "tree")]
READERS = {
    "profile.json": load_profile,
    "estimate.json": load_profile,
    "plan.json": load_plan,
    "check.json": lambda path: read_document(path, Check, "check"),
    "testbed.json": lambda path: Measurements.load(path.parent).testbed,
}
DOCUMENTS = sorted(Path(__file__).parent.glob("*/**/[!.]*.json"))


def assert_holds(value, stored, where):
    """Each stored key is a key or an attribute of `value`, with the stored value."""
    if isinstance(stored, dict):
        is_gone = where.endswith(".memory")  # its window became groups, as the test below shows
        for key in stored.keys() - {"format_version", "window" * is_gone}:
            part = value[key] if isinstance(value, dict) else getattr(value, key)
            assert_holds(part, stored[key], f"{where}.{key}")
    elif isinstance(stored, list):
        for part, stored_part in zip(value, stored, strict=True):
            assert_holds(part, stored_part, where)
    else:
        assert value == stored or (value, stored) == (NO_PHYSICS, None), where


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: "/".join(path.parts[-3:]))
def test_every_key_is_read_and_written_again(path):
    stored, opened = json.loads(path.read_text()), READERS.get(path.name, load_model)(path)
    assert_holds(opened, stored, path.name)
    assert_holds(json.loads(opened.model_dump_json()), stored, path.name)


def test_window_opens_as_groups_of_layers_with_the_same_cache():
    profile = load_profile(SECOND / "window" / "estimate.json")
    groups = [(each.kind, each.count, each.window_tokens) for each in profile.memory.groups]
    assert groups == [("full", 1, 0), ("window", 1, 128)]
    assert profile.kv_tokens(8, 16) == 1_267_520


@pytest.mark.parametrize("release", [RELEASED, SECOND], ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["capacity", "steps", "loads", "runs"])
def test_measured_table_keeps_every_row_and_column(release, name):
    stored = pd.read_csv(release / "measurements" / f"{name}.csv", dtype={"ranks": str})
    opened = getattr(Measurements.load(release / "measurements"), name)
    pd.testing.assert_frame_equal(opened[stored.columns], stored, check_dtype=False)


def test_plan_from_before_margins_has_its_own_verdict_and_no_margin():
    plan = load_plan(SECOND / "plan" / "plan.json")
    assert (plan.meets_target, plan.verdict, plan.slower) == (True, "meets", 0)


def test_estimate_from_before_margins_gets_a_wide_one():
    assert margin_of(load_profile(SECOND / "estimate.json"), has_lora=True).slower == 0.5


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
