from pathlib import Path

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin import Replay, ServerConfig, Slo, load_profile, make_plan, read_traffic, simulate
from loratwin.plan import demand
from loratwin.plan.demand import Demand

PROFILE = load_profile(LLAMA)


@pytest.fixture(scope="module")
def two_phases():
    """Five hot adapters, and then less work that is spread over 200."""
    return read_traffic(Path(__file__).with_name("two-phase.csv.gz"), PROFILE, rank=16)


@pytest.mark.parametrize("load", [1, 1.2])
def test_printed_flags_meet_the_target_in_every_stretch_of_the_log(two_phases, load):
    plan, logged = make_plan(PROFILE, two_phases), two_phases.requests
    (gpu,) = plan.gpus
    traffic = Replay(logged.arrival_s / load, *logged[1:], two_phases.ranks)
    server = ServerConfig(gpu.max_loras, max_model_len=gpu.max_model_len, cold_start=False)
    requests = simulate(PROFILE, traffic, server).requests
    stretch = requests["arrival_s"] * load // 600
    assert plan.meets_target and len(set(stretch)) > 1
    for number in set(stretch):
        assert np.quantile(requests["ttft_ms"][stretch == number], 0.99) <= 2000


def test_plan_whose_headroom_does_not_hold_misses_and_says_so(two_phases):
    plan = make_plan(PROFILE, two_phases, Slo(headroom=4), gpus=1)
    assert not plan.meets_target and plan.growth < 0
    assert "not with the headroom" in plan.limit.reason


def test_long_log_is_run_in_parts_that_hold_every_request(two_phases, monkeypatch):
    count = len(two_phases.requests.arrival_s)
    monkeypatch.setattr(demand, "MAX_RUN_REQUESTS", count // 2)
    traffic = Demand(two_phases, PROFILE, 60)
    parts = [traffic.requests(traffic.everything, w) for w in traffic.parts(traffic.everything)]
    assert len(parts) > 1
    assert sum(len(part.arrival_s) for part in parts) == count
