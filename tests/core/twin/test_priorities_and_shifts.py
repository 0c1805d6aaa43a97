import math

import numpy as np
import pytest
from support.toy import replay, toy_profile

from loratwin import InputError, Replay, ServerConfig, simulate, simulate_fleet
from loratwin.core.twin import metrics
from loratwin.core.twin.simulation import start_run

NEWEST = {"vllm_version": "0.36.0"}


def test_urgent_request_overtakes_only_on_a_server_that_schedules_by_priority():
    traffic = replay((0, 0, 4, 9), (0.5, 1, 4, 2), (0.7, 2, 4, 2), priorities=(0, 0, -1, 0))
    for by_priority, order in ((False, [0, 1, 2]), (True, [0, 2, 1])):
        server = ServerConfig(1, by_priority=by_priority)
        outcome = simulate(toy_profile(64, **NEWEST), traffic, server)
        assert outcome.requests["adapter"].tolist() == order


@pytest.mark.parametrize(("blocks", "preempts"), [(4000, False), (12, True)])
def test_fast_scheduler_gives_the_latencies_of_the_one_that_is_held_to_vllm(blocks, preempts):
    draw, profile = np.random.default_rng(0), toy_profile(blocks, block_tokens=8, **NEWEST)
    columns = (*draw.integers(0, [[900], [4]], (2, 200)), *draw.integers(1, 30, (2, 200)))
    traffic = Replay(*columns, ranks=[8] * 4, priorities=[1, -1, 0, 0])
    server = ServerConfig(2, by_priority=True)
    run, outcome = start_run(profile, traffic, server), simulate(profile, traffic, server)
    run.advance()
    slow = metrics.finished_outcome(run.fleet, traffic, 0)
    assert bool(outcome.preemptions) == preempts
    assert np.sort(outcome.requests["ttft_ms"]) == pytest.approx(np.sort(slow.requests["ttft_ms"]))


def test_vllm_without_priorities_is_refused():
    with pytest.raises(InputError, match=r"from vLLM 0\.32"):
        old = toy_profile(64, vllm_version="0.8.5")
        simulate(old, replay((0, 0, 4, 2)), ServerConfig(1, by_priority=True))


@pytest.mark.parametrize("router", ["round-robin", "weights", "least-loaded", "scorers"])
def test_replica_gets_requests_only_in_its_shift_and_finishes_them(router):
    traffic = replay(*((second, second % 4, 4, 9) for second in range(300)))
    servers = [ServerConfig(4, serves_s=s) for s in ((0, math.inf), (100, 200), (150, math.inf))]
    outcome = simulate_fleet(toy_profile(999), traffic, servers, router)
    arrival_s, replica = outcome.requests["arrival_s"], outcome.requests["replica"]
    assert outcome.unfinished == 0 and min(np.bincount(replica)) > 20
    assert arrival_s[replica == 1].min() >= 100 and arrival_s[replica == 1].max() < 200
    assert arrival_s[replica == 2].min() >= 150


def test_fleet_that_may_have_no_replica_is_refused():
    with pytest.raises(InputError, match="must always serve"):
        simulate(toy_profile(64), replay((0, 0, 4, 2)), ServerConfig(1, serves_s=(5, 9)))
