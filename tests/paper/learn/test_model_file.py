import json

import pytest

from loratwin.core.errors import InputError
from loratwin.learn import load_model

FIRST_TREE = ("regressors", "adapters", "trees", 0)
LEAF = {"adapters": 16, "slots": 4, "total_tok_s": 1.0, "scenarios": 10}


def split(at_most=LEAF, above=LEAF, feature="mean_rate_per_s"):
    return {"feature": feature, "threshold": 1.0, "at_most": at_most, "above": above}


def chain(depth):
    tree = LEAF
    for _ in range(depth):
        tree = split(at_most=tree)
    return tree


@pytest.mark.parametrize(
    ("family", "keys", "value", "message"),
    [
        ("forest", (*FIRST_TREE, "above", 0), 0, "later node"),
        ("forest", (*FIRST_TREE, "above", 0), 10**6, "later node"),
        ("forest", (*FIRST_TREE, "feature", -1), 0, "later node"),
        ("forest", (*FIRST_TREE, "feature", 0), 8, "feature"),
        ("forest", (*FIRST_TREE, "value"), [1.0], "length"),
        ("forest", (*FIRST_TREE, "value", 0), float("nan"), "value"),
        ("forest", ("regressors",), None, "either"),
        ("forest", ("grid", "slots"), [], "slots"),
        ("forest", ("grid", "slots"), [16, 4], "rise"),
        ("forest", ("grid", "slots"), [64], "fewest"),
        ("forest", ("training_range",), {}, "training_range"),
        ("forest", ("format_version",), 2, "Upgrade"),
        ("tree", ("tree",), chain(7), "deeper"),
        ("tree", ("tree",), chain(400), "tree"),
        ("tree", ("tree",), split(above=3), "tree"),
        ("tree", ("tree",), LEAF | {"adapters": 17}, "no cell"),
        ("tree", ("tree",), LEAF | {"slots": 64}, "no cell"),
        ("tree", ("tree",), split(above=LEAF | {"adapters": 32}), "rise with a rate"),
        ("tree", ("tree",), split(feature="std_rate_per_s"), "rise with a rate"),
    ],
)
def test_damaged_file_is_an_input_error(trained, tmp_path, family, keys, value, message):
    fields = place = json.loads(trained.models[family].model_dump_json())
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    (tmp_path / "m.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m.json")


def test_truncated_file_is_an_input_error(trained, tmp_path):
    (tmp_path / "m.json").write_text(trained.models["tree"].model_dump_json()[:-20])
    with pytest.raises(InputError, match="not valid JSON"):
        load_model(tmp_path / "m.json")
