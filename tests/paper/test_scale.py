import pytest
from support.toy import LLAMA, QWEN, toy_profile

from loratwin.core.profile import StepCosts, load_profile
from loratwin.core.search.optimum import PAPER_GRID
from loratwin.core.workload import Scenario
from loratwin.paper.recommend import advise
from loratwin.paper.scale import Scale, grid_for, scale_for


def llama_with(section, **changes):
    profile = load_profile(LLAMA)
    return profile.model_copy(
        update={section: getattr(profile, section).model_copy(update=changes)}
    )


@pytest.mark.parametrize("name", [LLAMA, QWEN])
def test_papers_testbeds_keep_the_papers_grid_and_rates(name):
    assert scale_for(load_profile(name)) == Scale(1, 1)
    assert grid_for(load_profile(name)) == PAPER_GRID


def test_less_memory_gives_fewer_slots():
    profile = llama_with("memory", kv_tokens_without_slots=160_000)
    assert grid_for(profile).slots == (2, 4, 8, 12, 16, 20, 24, 32, 40, 48)
    assert profile.starts(48, 8)


def test_slower_server_gets_lower_rates_on_the_same_grid():
    scale = scale_for(llama_with("step", base_ms=400))
    assert scale == Scale(count_factor=1, rate_factor=1 / 8)


def test_server_with_room_for_no_request_still_has_a_grid():
    assert grid_for(toy_profile(blocks=2)).adapters == (1, 2, 3, 4, 5, 6)


def test_recommendation_searches_the_scaled_grid():
    profile = toy_profile(blocks=1000, step=StepCosts(base_ms=10))
    advice = advise(profile, Scenario((0.01,), (8,)))
    assert advice.adapters == grid_for(profile).adapters[-1] < PAPER_GRID.adapters[0]
