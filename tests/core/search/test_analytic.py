import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.search.analytic import estimate
from loratwin.core.twin import simulate_scenario
from loratwin.core.workload import Scenario


@pytest.mark.parametrize(
    ("rate", "adapters", "slots"), [(0.1, 16, 16), (0.1, 128, 16), (1.5, 32, 32)]
)
def test_closed_form_throughput_is_near_the_twins(rate, adapters, slots):
    arguments = (load_profile(LLAMA), Scenario((rate,), (16,)), adapters, slots, 3600)
    twin_tok_s = simulate_scenario(*arguments).total_tok_s
    assert estimate(*arguments).total_tok_s == pytest.approx(twin_tok_s, rel=0.15)


def test_wait_falls_to_zero_as_slots_are_added():
    arguments = (load_profile(LLAMA), Scenario((0.05,), (16,)), 128)
    waits_s = [estimate(*arguments, slots, 3600).mean_wait_s for slots in (8, 16, 128)]
    assert waits_s[0] > waits_s[1] > waits_s[2] == 0
