"""What bounds the planner's memory, with its thresholds lowered to suit small logs."""

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.search import Slo
from loratwin.core.traces import TrafficLog
from loratwin.core.workload import Requests
from loratwin.plan import demand, make_plan, trial, warnings
from loratwin.plan.demand import Demand
from loratwin.plan.shares import AdapterShare, routed

PROFILE = load_profile(LLAMA)


def log_of(arrival_s, span_s):
    """Two adapters in turn, whose prompts tell them apart."""
    adapter = np.arange(len(arrival_s), dtype=np.int32) % 2
    requests = Requests(np.sort(arrival_s), adapter, 10 + adapter, np.full_like(adapter, 2))
    return TrafficLog(requests, ("a", "b"), np.array([8, 8], np.int32), span_s)


@pytest.fixture
def small_laps(monkeypatch):
    for module in (demand, trial, warnings):
        monkeypatch.setattr(module, "MAX_RUN_REQUESTS", 1000)


def first_replay(log):
    traffic = Demand(log, PROFILE, 600)
    whole = trial.Trial(traffic, Slo(), traffic.everything, 1.0)
    return whole.replay(whole.first_probe)


def test_short_dense_log_is_replayed_in_fewer_laps(small_laps):
    assert first_replay(log_of(np.arange(200) / 10, 20.0)).expected_requests == 800


def test_oversized_stretch_is_judged_where_it_is_densest_and_says_so(small_laps):
    log = log_of(np.append(np.arange(0, 1200, 0.25), 300 + np.arange(1200) / 100), 1200.0)
    arrival_s = first_replay(log).requests.arrival_s
    assert len(arrival_s) == 1000
    assert len(arrival_s) / np.ptp(arrival_s) == pytest.approx(104, rel=0.01)
    assert any("over 1,000 requests" in warning for warning in make_plan(PROFILE, log).warnings)


@pytest.mark.parametrize("draw", [0, 1])
def test_shares_of_an_adapter_are_fair_samples_that_hold_each_request_once(draw):
    big = Demand(log_of(np.arange(60_000) / 100, 600.0), PROFILE, 600)
    (tenth, other), (rest,) = routed(
        [[AdapterShare(0, 0.1), AdapterShare(1)], [AdapterShare(0, 0.9)]]
    )
    taken, left = (big.requests(group, big.whole, draw) for group in [(tenth, other), (rest,)])
    assert np.bincount(taken.adapter) == pytest.approx([3000, 30_000], abs=200)
    assert (taken.prompt_tokens == 10 + taken.adapter).all()
    assert sorted([*taken.arrival_s, *left.arrival_s]) == list(big.log.requests.arrival_s)
    assert taken.arrival_s[taken.adapter == 0].mean() == pytest.approx(300, abs=15)
