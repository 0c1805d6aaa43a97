from dataclasses import replace

import numpy as np
import pytest

from loratwin import Lengths, Scenario, Slo, estimate_profile
from loratwin.core.errors import InputError
from loratwin.core.search import ServedShare
from loratwin.core.search.steady_state import Case
from loratwin.paper.general.formula import Formula, slot_ladder
from loratwin.paper.general.frontier import PRECISION, Frontier, highest_count
from loratwin.paper.general.labels import label_cases, read_shards
from loratwin.paper.general.sampling import TEST_GPUS, TEST_MODELS, draw_case, is_test


@pytest.fixture(scope="module", params=[ServedShare(), Slo(headroom=0)], ids=["share", "slo"])
def case(request):
    profile = estimate_profile("l40s", "llama-3.1-8b", max_model_len=4096)
    return Case(profile, Scenario((0.4, 0.1), (32,)), Lengths.sharegpt(), request.param, 900)


@pytest.mark.parametrize("limit", [0, 1, 7, 60, 3000, 4096])
@pytest.mark.parametrize("guess", [0.2, 50, 9999])
def test_highest_count_is_exact_for_few_and_near_for_many(limit, guess):
    found = highest_count(lambda count: count <= limit, guess, 4096)
    assert limit / (1 + PRECISION) <= found <= limit


def test_training_and_test_cases_share_no_gpu_and_no_model():
    for number in range(16):
        gpu_type, model, _ = draw_case(0, number)
        assert (gpu_type in TEST_GPUS) == (model in TEST_MODELS) == is_test(number)


def test_best_cell_meets_its_criterion_and_no_slots_carry_many_more(case):
    frontier = Frontier(case, seed=0)
    best = frontier.best()
    assert case.criterion.is_met_by(best.outcome)
    more = round(1.06 * best.adapters)
    assert not any(frontier.served_tok_s(more, slots) for slots in range(2, more, 3))


def test_formula_is_near_the_twin_without_simulating(case):
    formula = Formula(case, slot_ladder(case))
    assert formula.adapters.max() == pytest.approx(Frontier(case, 0).best().adapters, rel=0.2)
    assert np.isfinite(formula.features()).all()


def test_formula_carries_fewer_adapters_at_higher_rates_and_with_longer_answers(case):
    longer = Lengths(case.lengths.prompt_tokens, 2 * case.lengths.output_tokens)
    usual, *harder = (
        Formula(each, slot_ladder(each)).adapters.max()
        for each in (case, case.with_rates(2), replace(case, lengths=longer))
    )
    assert 0 < max(harder) < 0.8 * usual


def test_shard_that_lost_a_scenario_or_a_figure_is_named(tmp_path):
    labels, path = label_cases(0, range(1, 3)), tmp_path / "0.csv"
    labels.to_csv(path, index=False)
    assert read_shards([path], [range(1, 3)]).adapters.equals(labels.adapters)
    for damaged in (labels[labels["case"] == 1], labels.assign(load=np.nan)):
        damaged.to_csv(path, index=False)
        with pytest.raises(InputError, match=r"0\.csv is damaged"):
            read_shards([path], [range(1, 3)])
