import numpy as np
import pytest
from imodels import RuleFitRegressor
from paper.learn.made_up import GRID, PROFILE, made_up_labels

from loratwin.core.errors import InputError
from loratwin.core.workload import Scenario
from loratwin.learn import features_of
from loratwin.paper.learn.examples import Examples, scenarios_of
from loratwin.paper.learn.families import FAMILIES
from loratwin.paper.learn.train import train


def test_features_are_the_papers_eight():
    rates, ranks = np.array([0.4, 0.05, 0.0125]), np.array([8, 16, 16])
    expected = [f(values) for values in (rates, ranks) for f in (np.max, np.min, np.mean, np.std)]
    assert features_of(Scenario(tuple(rates), tuple(ranks))) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAMILIES)
def test_stored_form_predicts_as_the_library_does(labels, name):
    examples = Examples.of(labels[labels["feasible"]])
    estimator = FAMILIES[name].estimator(seed=0)
    if name == "rulefit":
        estimator = RuleFitRegressor(**estimator.get_params())
    estimator.fit(examples.features, np.log(examples.total_tok_s))
    stored = FAMILIES[name].export(estimator)
    nearby = examples.features * np.random.default_rng(0).uniform(0.7, 1.4, (len(examples), 1))
    assert [stored.predict(row) for row in nearby] == pytest.approx(estimator.predict(nearby))


@pytest.mark.filterwarnings("ignore")
def test_quick_rulefit_is_the_librarys_rulefit(labels):
    examples = Examples.of(labels[labels["feasible"]])
    quick = FAMILIES["rulefit"].estimator(seed=0)
    ours, theirs = (
        estimator.fit(examples.features, np.log(examples.adapters)).predict(examples.features)
        for estimator in (quick, RuleFitRegressor(**quick.get_params()))
    )
    assert ours == pytest.approx(theirs)


def test_held_out_labels_and_their_near_copies_change_nothing():
    labels = made_up_labels((4, 1, 0.4, 0.1, 0.05))
    held_out = [Scenario((1, 0.4, 0.1), (8, 8, 32))]
    changed = labels.copy()
    copies = (labels["rates"] == "1 0.4 0.1") & labels["ranks"].str.endswith("32")
    changed.loc[copies, ["adapters", "slots", "total_tok_s"]] = 256, 4, 1.0
    first, second = (
        train(table, PROFILE, GRID, held_out, ["forest"], folds=2) for table in (labels, changed)
    )
    assert first.models == second.models
    assert first.cross_validation.equals(second.cross_validation)
    assert set(first.cross_validation["scenarios"]) == {len(labels) - 3}


def test_scenarios_with_equal_rates_share_a_fold(labels):
    folds = labels.assign(fold=Examples.of(labels).folds(5, seed=0))
    assert folds["fold"].nunique() == 5
    assert (folds.groupby("rates")["fold"].nunique() == 1).all()


def test_forest_beats_the_linear_baseline(trained):
    errors = trained.cross_validation.set_index("model")["adapters_mape_pct"]
    assert errors["forest"] < errors["linear"] / 2


@pytest.mark.parametrize(
    ("rates_per_s", "ranks", "feasible"),
    [
        ((0.4, 0.1, 0.05), (8, 32), True),
        ((1, 0.4, 0.1, 0.05, 0.02), (8,), True),
        ((90, 80, 70, 60), (8,), False),
    ],
)
def test_tiny_sweep_still_gives_every_model(rates_per_s, ranks, feasible):
    labels = made_up_labels(rates_per_s, ranks)
    models = train(labels, PROFILE, GRID, folds=3).models
    assert set(models) == {*FAMILIES, "tree"}
    scenario = scenarios_of(labels)[0]
    assert {model.predict(scenario, PROFILE).feasible for model in models.values()} == {feasible}


def test_nothing_left_to_train_on_is_an_error(labels):
    with pytest.raises(InputError, match="Sweep more"):
        train(labels, PROFILE, GRID, held_out=scenarios_of(labels))


def test_labels_without_a_column_are_an_error(labels):
    with pytest.raises(InputError, match="lack slots"):
        train(labels.drop(columns="slots"), PROFILE, GRID)
