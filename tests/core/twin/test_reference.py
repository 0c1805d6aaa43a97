import numpy as np
import pytest
from support.random_cases import random_case
from support.reference import Reference
from support.tracing import trace

from loratwin.core.twin import simulate


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_every_step_and_an_unpaused_run_match_the_reference(first_seed):
    for seed in range(first_seed, first_seed + 50):
        case = random_case(seed)
        reference = Reference(*case)
        assert trace(*case) == reference.steps, f"seed {seed}"
        assert_same_outcome(simulate(*case), reference, case[0])


def assert_same_outcome(outcome, reference, profile):
    frontend_s = profile.step.frontend_ms / 1000
    finished = [request for request in reference.requests if request.is_done]
    for column, end in (("ttft_ms", "first_token_s"), ("e2e_ms", "finish_s")):
        expected_s = sorted(getattr(r, end) - r.arrival_s + frontend_s for r in finished)
        assert np.sort(outcome.requests[column]) / 1000 == pytest.approx(expected_s, rel=1e-5)
    assert outcome.preemptions == sum(step.preemptions for step in reference.steps)
    assert outcome.cpu_loads == reference.cpu_loads
    assert outcome.disk_loads == reference.disk_loads
    assert outcome.turned_away == reference.turned_away


def test_the_random_cases_bind_every_limit():
    outcomes = [simulate(*random_case(seed)) for seed in range(100)]
    for figure in (
        "preemptions",
        "disk_loads",
        "turned_away",
        "unfinished",
        "mean_waiting",
        "prefix_hit_share",
    ):
        assert sum(getattr(outcome, figure) > 0 for outcome in outcomes) >= 5, figure
