from functools import cache

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper.learn.made_up import GRID, PROFILE, made_up_labels, rates, scenarios

from loratwin.core.workload import Scenario
from loratwin.learn import features_of
from loratwin.paper.learn.compress import assemble, cuts_of
from loratwin.paper.learn.examples import Examples
from loratwin.paper.learn.tree import Leaf, Split, depth, is_monotone, leaf_for, leaves, rules
from loratwin.paper.report.trees import draw_tree, draw_tree_sizes, memory_rule, write_rules

SEEDS = range(4)


@cache
def noisy(seed):
    """Answers so noisy that a plain tree would not be monotone, and their largest tree."""
    answers = Examples.of(made_up_labels(ranks=(8, 16, 32), noise=0.8, seed=seed))
    return answers, assemble(cuts_of(answers, GRID), answers, GRID)


def leaf(adapters, slots=4):
    return Leaf(adapters=adapters, slots=slots, total_tok_s=1500, scenarios=10)


def splits(node):
    return [node, *splits(node.at_most), *splits(node.above)] if isinstance(node, Split) else []


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(SEEDS), scenarios, st.integers(0, 3), rates)
def test_raising_one_rate_never_raises_adapters(seed, scenario, which, rise_per_s):
    raised = list(scenario.rates_per_s)
    raised[which % len(raised)] += rise_per_s
    before, after = (
        leaf_for(noisy(seed)[1], features_of(each)).adapters
        for each in (scenario, Scenario(tuple(raised), scenario.ranks))
    )
    assert after <= before


@pytest.mark.parametrize("seed", SEEDS)
def test_tree_is_shallow_with_full_leaves_and_no_equal_siblings(seed):
    answers, tree = noisy(seed)
    reached = [leaf_for(tree, row) for row in answers.features]
    assert 2 < depth(tree) <= 6
    assert is_monotone(tree)
    for _, each in leaves(tree):
        assert each.scenarios == sum(other is each for other in reached) >= 10
    for split in splits(tree):
        low, high = split.at_most, split.above
        if isinstance(low, Leaf) and isinstance(high, Leaf):
            assert (low.adapters, low.slots) != (high.adapters, high.slots)


def test_proof_compares_cousins_but_only_at_the_same_ranks():
    def tree(low_rank_when_busy):
        quiet = Split(feature="max_rank", threshold=12, at_most=leaf(64), above=leaf(16))
        busy = quiet.model_copy(update={"at_most": leaf(low_rank_when_busy)})
        return Split(feature="max_rate_per_s", threshold=1, at_most=quiet, above=busy)

    assert is_monotone(tree(32))
    assert not is_monotone(tree(128))


def test_rules_join_the_bounds_on_one_feature():
    busy = Split(feature="mean_rate_per_s", threshold=2, at_most=leaf(16), above=leaf(0, 0))
    tree = Split(feature="mean_rate_per_s", threshold=0.5, at_most=leaf(128, 128), above=busy)
    assert rules(tree)[1:] == [
        "If the mean rate is over 0.5 but at most 2: "
        "serve 16 adapters with 4 slots, for about 1,500 tokens/s.",
        "If the mean rate is over 2: every cell of the grid starves.",
    ]
    assert memory_rule(tree, GRID, PROFILE, 32) == (
        "To fit in memory, use at most 64 slots if the highest rank is 16, "
        "or 16 slots if the highest rank is 32."
    )


def test_picture_and_rules_show_every_leaf_and_their_source(trained, tmp_path, drawn_once):
    model = trained.models["tree"]
    draw_tree(model, PROFILE, tmp_path / "fig8")
    write_rules(model, PROFILE, tmp_path / "rules.md")
    words = (tmp_path / "rules.md").read_text()
    assert list(pd.read_csv(tmp_path / "fig8.csv")["rule"]) == rules(model.tree)
    assert all(rule in words for rule in rules(model.tree))
    assert "simulated" in words


def test_size_figure_marks_the_stored_tree(trained, tmp_path, drawn_once):
    forest = trained.cross_validation.set_index("model").loc["forest"]
    draw_tree_sizes(trained.tree_sizes, forest, PROFILE, tmp_path / "sizes")
    chosen = pd.read_csv(tmp_path / "sizes.csv").query("chosen")
    assert chosen["leaves"].item() == len(list(leaves(trained.models["tree"].tree)))
