"""What bounds the planner's memory, with its thresholds lowered to suit small logs."""

import numpy as np
import pytest
from loratwin.plan.confirm import TtftSample, pooled_p99_ms
from support.toy import LLAMA

from loratwin.plan import demand, make_plan, warnings
from loratwin.plan.demand import AdapterShare, Demand
from loratwin.profile import load_profile
from loratwin.traces import TrafficLog
from loratwin.workload import Requests

PROFILE = load_profile(LLAMA)


def log_of(arrival_s, span_s):
    """Two adapters in turn, whose prompts tell them apart."""
    adapter = np.arange(len(arrival_s), dtype=np.int32) % 2
    requests = Requests(np.sort(arrival_s), adapter, 10 + adapter, np.full_like(adapter, 2))
    return TrafficLog(requests, ("a", "b"), np.array([8, 8], np.int32), span_s)


@pytest.fixture
def small_laps(monkeypatch):
    for module in (demand, warnings):
        monkeypatch.setattr(module, "MAX_LAP_REQUESTS", 1000)


def test_short_dense_log_is_replayed_in_fewer_laps(small_laps):
    dense = Demand(log_of(np.arange(400) / 400, 1.0), PROFILE, 600)
    assert dense.replay(dense.everything, 1.0, 0).expected_requests == 1600


def test_oversized_stretch_is_judged_where_it_is_densest_and_says_so(small_laps):
    log = log_of(np.append(np.arange(0, 600, 0.25), 300 + np.arange(1200) / 100), 600.0)
    whole = Demand(log, PROFILE, 600)
    arrival_s = whole.replay(whole.everything, 1.0, 0).requests.arrival_s
    assert len(arrival_s) == 2000
    assert len(arrival_s) / arrival_s[-1] == pytest.approx(104, rel=0.01)
    assert any("over 1,000 requests" in warning for warning in make_plan(PROFILE, log).warnings)


@pytest.mark.parametrize("seed", [0, 1])
def test_share_of_a_big_adapter_is_a_fair_sample_of_its_requests(monkeypatch, seed):
    monkeypatch.setattr(demand, "_SPARSE_FROM_REQUESTS", 100)
    big = Demand(log_of(np.arange(60_000) / 100, 600.0), PROFILE, 600)
    taken = big.requests((AdapterShare(0, 0.1), AdapterShare(1)), big.peak, seed)
    assert np.bincount(taken.adapter) == pytest.approx([3000, 30_000], abs=200)
    assert (taken.prompt_tokens == 10 + taken.adapter).all()
    assert len(set(taken.arrival_s)) == len(taken.arrival_s)
    assert taken.arrival_s[taken.adapter == 0].mean() == pytest.approx(300, abs=15)


@pytest.mark.parametrize(("stride", "p99_ms"), [(99, 5.0), (98, 900.0)])
def test_p99_over_gpus_weighs_each_by_its_requests(stride, p99_ms):
    busy, quiet = TtftSample(np.array([5.0]), stride), TtftSample(np.array([900.0]), 1)
    assert pooled_p99_ms([quiet, busy]) == p99_ms
