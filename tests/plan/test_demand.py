"""The traffic that servers are tried on: shares of adapters, growth, and sliding stretches."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin import Replay, ServerConfig, Slo, load_profile, simulate
from loratwin.core.traces import TrafficLog
from loratwin.core.workload import Lengths, Requests
from loratwin.paper.studies.logs import Mix, as_conversations
from loratwin.plan.demand import Demand
from loratwin.plan.shares import AdapterShare, routed
from loratwin.plan.stretches import Finished, worst_stretches
from loratwin.plan.tenants import classes_of, worst_tail

PROFILE = load_profile(LLAMA).with_prefix_caching(True)


def demand_of(arrival_s, span_s):
    """Two adapters in turn."""
    adapter = np.arange(len(arrival_s), dtype=np.int32) % 2
    requests = Requests(np.sort(arrival_s), adapter, 10 + adapter, np.full_like(adapter, 2))
    return Demand(TrafficLog(requests, ("a", "b"), np.int32([8, 8]), span_s), PROFILE, 600)


@pytest.mark.parametrize(("draw", "load"), [(0, 1), (1, 1), (0, 2.5)])
def test_shares_of_an_adapter_are_fair_samples_that_hold_each_request_once(draw, load):
    demand = demand_of(np.arange(60_000) / 100, 600.0)
    groups = routed([[AdapterShare(0, 0.1), AdapterShare(1)], [AdapterShare(0, 0.9)]])
    taken, left, every = (
        demand.requests(group, load=load, draw=draw) for group in (*groups, demand.everything)
    )
    assert np.bincount(taken.adapter) / load == pytest.approx([3000, 30_000], abs=200)
    assert sorted([*taken.arrival_s, *left.arrival_s]) == list(every.arrival_s)
    assert taken.arrival_s[taken.adapter == 0].mean() == pytest.approx(300, abs=15)


@pytest.mark.parametrize("load", [0.5, 1.2, 3.0])
def test_growth_raises_the_peaks_and_keeps_their_length(load):
    generator = np.random.default_rng(0)
    peaks_s = [start_s + 30 * generator.random(3000) for start_s in (600, 2400)]
    demand = demand_of(np.concatenate([3600 * generator.random(3600), *peaks_s]), 3600.0)
    edges_s = [0, 600, 615, 630, 2400, 2430, 3600]
    logged, grown = (
        np.histogram(demand.requests(demand.everything, load=each).arrival_s, edges_s)[0]
        for each in (1, load)
    )
    assert grown / logged == pytest.approx(load, rel=0.05)


def test_more_growth_keeps_the_requests_of_less_and_a_part_agrees_with_the_whole():
    demand = Demand(Mix(20, 10, zipf=1).log(PROFILE, 900), PROFILE, 600)
    times_s = [demand.requests(demand.everything, load=x).arrival_s for x in (0.7, 1, 1.2, 2.1)]
    assert all(set(less) < set(more) for less, more in pairwise(times_s))
    part_s = demand.requests(demand.everything, 200, 500, 2.1).arrival_s
    assert list(part_s) == [time_s for time_s in times_s[-1] if 200 <= time_s < 500]


@pytest.mark.parametrize("turns", [1, 4])
def test_copies_hit_the_prefix_cache_as_often_as_their_originals(turns):
    log = Mix(4, 2).log_with(Lengths.fixed(700, 60), 900, 0)
    demand = Demand(replace(log, requests=as_conversations(log.requests, 512, turns)), PROFILE, 600)
    logged, *grown = (
        simulate(PROFILE, Replay.of(requests, log.ranks), ServerConfig(4)).prefix_hit_share
        for requests in (demand.requests(demand.everything, load=load) for load in (1, 1.5, 3))
    )
    assert 0.5 < logged < 0.9 and grown == pytest.approx([logged] * 2, abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_worst_stretches_are_those_of_trying_every_one(seed):
    generator = np.random.default_rng(seed)
    arrival_s = np.sort(3000 * generator.random(1500) ** 2)
    ttft_ms, tpot_ms = generator.lognormal(4, 1, (2, 1500))
    found = worst_stretches(Finished(arrival_s, None, ttft_ms, tpot_ms), Slo(), 200)
    windows = [
        slice(first, max(first + 300, arrival_s.searchsorted(arrival_s[first] + 200)))
        for first in range(3, 1201)
    ]
    tails_ms = [np.quantile(ttft_ms[rows], 0.99, method="inverted_cdf") for rows in windows]
    assert found[1].tail_ttft_ms == max(tails_ms)
    assert found[2].tpot_ms == pytest.approx(max(tpot_ms[rows].mean() for rows in windows))


@pytest.mark.parametrize(
    ("counts", "late", "starved"),
    [
        ([9000, 1, 2, 40], [80, 1, 0, 2], None),  # each of them may have been unlucky
        ([9000, 5, 40], [0, 0, 6], (2,)),
        ([9000, *[1] * 20], [0, *[1] * 20], tuple(range(1, 21))),
    ],
)
def test_unlucky_request_passes_and_starved_tenants_do_not(counts, late, starved):
    adapter = np.repeat(np.arange(len(counts)), counts)
    is_late = np.concatenate([np.arange(n) < k for n, k in zip(counts, late, strict=True)])
    tail = worst_tail(adapter, 50 + 9000.0 * is_late, classes_of([0, *counts]), Slo(), 1, 2000)
    assert (tail and tail.adapters) == starved
