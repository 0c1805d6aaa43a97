import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.search import ServedShare
from loratwin.core.search.steady_state import Case, SteadyState
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario

PROFILE = load_profile(LLAMA)


def steady_state(rate_per_s, slots):
    scenario = Scenario((rate_per_s,), (16,))
    return SteadyState(Case(PROFILE, scenario, PROFILE.lengths, ServedShare(), 3600), slots)


@pytest.mark.parametrize(
    ("rate_per_s", "adapters", "slots"), [(0.1, 16, 16), (0.1, 128, 16), (1.5, 32, 32)]
)
def test_closed_form_throughput_is_near_the_twins(rate_per_s, adapters, slots):
    steady = steady_state(rate_per_s, [slots])
    twin = simulate_scenario(PROFILE, steady.case.scenario, adapters, slots)
    assert steady.estimate(adapters)[0] == pytest.approx(twin.total_tok_s, rel=0.15)


def test_wait_falls_to_zero_as_slots_are_added():
    _, waits_s = steady_state(0.05, [8, 16, 128]).estimate(128)
    assert waits_s[0] > waits_s[1] > waits_s[2] == 0
