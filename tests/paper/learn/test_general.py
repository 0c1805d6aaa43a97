import re

import numpy as np
import pytest
from paper.learn.made_up import made_up_general_labels

from loratwin.paper.general.formula import WORDS, Features
from loratwin.paper.learn import general
from loratwin.paper.learn.general import rules_page


def shares_of(trained_general, name, labels):
    return np.exp(trained_general.models[name].log_share(labels[list(Features._fields)].to_numpy()))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [(general.FOREST, 0.9, 1), (general.TREE, 0.9, 1), (general.SAFE_FORMULA, 0.6, 0.8)],
)
def test_margin_keeps_misses_rare_on_new_cases(trained_general, name, least, most):
    labels = made_up_general_labels(2000, seed=1)
    adapters = np.floor(200 * shares_of(trained_general, name, labels))
    assert (adapters > labels.adapters).mean() < 0.08
    assert least < (adapters / labels.adapters).mean() < most


def test_exactly_one_rule_in_words_applies_and_gives_the_trees_answer(trained_general):
    rules = re.findall(
        r"^\d+\. If (.*): serve (\d+)%", rules_page(trained_general.leaves), re.MULTILINE
    )
    assert 2 <= len(rules) <= general.MOST_LEAVES
    fields = {words: field for field, (words, _) in WORDS.items()}

    def applies(condition, row):
        if "latency target" in condition:
            return ("have a" in condition) == (row.has_latency_target > 0.5)
        value = row[fields[re.search("`(.*)`", condition)[1]]]
        bounds = dict(re.findall(r"(over|at most) ([\d.e-]+)", condition))
        return float(bounds.get("over", "-inf")) < value <= float(bounds.get("at most", "inf"))

    labels = made_up_general_labels(40, seed=2)
    labels["has_latency_target"] = labels.has_latency_target.round()
    for (_, row), share in zip(
        labels.iterrows(), shares_of(trained_general, general.TREE, labels), strict=True
    ):
        found = [pct for text, pct in rules if all(applies(c, row) for c in text.split(" and "))]
        assert found == [f"{100 * share:.0f}"]
