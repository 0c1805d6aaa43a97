import re

import numpy as np
import pandas as pd
import pytest

from loratwin.core.errors import InputError
from loratwin.paper.general import models
from loratwin.paper.general.formula import Features
from loratwin.paper.general.labels import label_cases, read_shards
from loratwin.paper.general.rules import WORDS, rules_page


def made_up_labels(cases, seed):
    """The formula is right for steady traffic, and promises twice too much for bursts."""
    generator = np.random.default_rng(seed)
    labels = pd.DataFrame(generator.random((cases, len(Features._fields))), None, Features._fields)
    share = np.where(labels.gap_cv > 0.5, 0.5, 1) * generator.lognormal(0, 0.02, cases)
    return labels.assign(
        case=range(cases), model=labels.index % 7, formula_adapters=200, adapters=200 * share // 1
    )


@pytest.fixture(scope="module")
def trained():
    return models.train(made_up_labels(600, seed=0), seed=0)


def shares_of(trained, name, labels):
    return np.exp(trained.corrections[name](labels[list(Features._fields)].to_numpy()))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [(models.FOREST, 0.9, 1), (models.TREE, 0.9, 1), (models.SAFE_FORMULA, 0.6, 0.8)],
)
def test_margin_keeps_misses_rare_on_new_cases(trained, name, least, most):
    labels = made_up_labels(2000, seed=1)
    adapters = np.floor(200 * shares_of(trained, name, labels))
    assert (adapters > labels.adapters).mean() < 0.08
    assert least < (adapters / labels.adapters).mean() < most


def test_exactly_one_rule_in_words_applies_and_gives_the_trees_answer(trained):
    rules = re.findall(r"^\d+\. If (.*): serve (\d+)%", rules_page(trained), re.MULTILINE)
    assert 2 <= len(rules) <= models.MOST_LEAVES
    fields = {words: field for field, (words, _) in WORDS.items()}

    def applies(condition, row):
        if "latency target" in condition:
            return ("have a" in condition) == (row.has_latency_target > 0.5)
        value = row[fields[re.search("`(.*)`", condition)[1]]]
        bounds = dict(re.findall(r"(over|at most) ([\d.e-]+)", condition))
        return float(bounds.get("over", "-inf")) < value <= float(bounds.get("at most", "inf"))

    labels = made_up_labels(40, seed=2)
    labels["has_latency_target"] = labels.has_latency_target.round()
    for (_, row), share in zip(
        labels.iterrows(), shares_of(trained, models.TREE, labels), strict=True
    ):
        found = [pct for text, pct in rules if all(applies(c, row) for c in text.split(", and "))]
        assert found == [f"{100 * share:.0f}"]


def test_shard_that_lost_a_scenario_or_a_figure_is_named(tmp_path):
    labels, path = label_cases(0, range(1, 3)), tmp_path / "0.csv"
    labels.to_csv(path, index=False)
    assert read_shards([path], [range(1, 3)]).adapters.equals(labels.adapters)
    for damaged in (labels[labels["case"] == 1], labels.assign(load=np.nan)):
        damaged.to_csv(path, index=False)
        with pytest.raises(InputError, match=r"0\.csv is damaged"):
            read_shards([path], [range(1, 3)])
