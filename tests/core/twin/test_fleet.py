import numpy as np
import pytest
from support.random_cases import random_case
from support.toy import LLAMA, QWEN, replay, toy_profile

from loratwin import (
    InputError,
    Lengths,
    Replay,
    ServerConfig,
    Workload,
    load_profile,
    router,
    simulate,
    simulate_fleet,
)
from loratwin.core.twin.routers import ROUTERS


def replicas_in_order(outcome):
    return np.sort(outcome.requests, order="arrival_s")["replica"].tolist()


@pytest.mark.parametrize("rule", ROUTERS)
@pytest.mark.parametrize("seed", range(12))
def test_one_replica_gives_the_result_of_simulate(seed, rule):
    profile, traffic, server = random_case(seed)
    alone = simulate(profile, traffic, server)
    fleet = simulate_fleet(profile, traffic, [server], rule)
    np.testing.assert_equal(fleet.summary(), alone.summary())
    for name in alone.requests.dtype.names:
        np.testing.assert_array_equal(fleet.requests[name], alone.requests[name])


@pytest.mark.parametrize("rule", ROUTERS)
@pytest.mark.parametrize("seed", range(25))
def test_requests_and_tokens_are_conserved_over_the_fleet(seed, rule):
    profile, traffic, server = random_case(seed)
    traffic = Replay.of(traffic.requests, traffic.ranks, concurrency=traffic.concurrency)
    outcome, requests = simulate_fleet(profile, traffic, [server] * 3, rule), traffic.requests
    each = outcome.per_replica
    assert each["arrived"].sum() == outcome.finished + outcome.turned_away == len(requests.adapter)
    assert each["finished"].tolist() == np.bincount(outcome.requests["replica"], None, 3).tolist()
    assert (each["peak_kv_share"] <= 1).all()
    offered_tokens = (requests.prompt_tokens + requests.output_tokens).sum()
    assert outcome.offered_tok_s * outcome.duration_s == pytest.approx(offered_tokens)


@pytest.mark.parametrize("rule", ROUTERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_each_replica_serves_its_requests_as_it_would_alone(rule, is_async):
    engine = {"async_scheduling": is_async, "max_open_requests": None}
    profiles = [load_profile(name).with_changes(engine=engine) for name in (LLAMA, QWEN, LLAMA)]
    servers = [ServerConfig(slots, max_rank=16, prefix_caching=True) for slots in (2, 8, 12)]
    workload = Workload([1.5] * 12, [16] * 12, profiles[0].lengths, 60, shared_prefix_tokens=64)
    traffic = workload.to_replay(to_the_end=True)
    routed = np.sort(simulate_fleet(profiles, traffic, servers, rule).requests, order="arrival_s")
    for number, (profile, server) in enumerate(zip(profiles, servers, strict=True)):
        is_its = routed["replica"] == number
        its_traffic = Replay.of(traffic.requests.take(is_its), traffic.ranks)
        alone = np.sort(simulate(profile, its_traffic, server).requests, order="arrival_s")
        assert is_its.any()
        np.testing.assert_allclose(routed["e2e_ms"][is_its], alone["e2e_ms"], rtol=1e-5)


def test_round_robin_takes_turns():
    traffic = replay(*[(second, 0, 4, 2) for second in range(5)])
    outcome = simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 3)
    assert replicas_in_order(outcome) == [0, 1, 2, 0, 1]


def test_weights_are_shares_of_each_adapters_requests():
    traffic = Workload([5, 5], [8, 8], Lengths.fixed(8, 2), 400)
    rule = router("weights", weights=[[3, 1], [0, 1]])
    requests = simulate_fleet(load_profile(LLAMA), traffic, [ServerConfig(2)] * 2, rule).requests
    assert requests["replica"][requests["adapter"] == 0].mean() == pytest.approx(0.25, abs=0.03)
    assert requests["replica"][requests["adapter"] == 1].all()


def test_least_loaded_avoids_the_replica_with_a_long_request():
    traffic = replay((0, 0, 4, 100), *[(10 * turn, 0, 4, 2) for turn in range(1, 6)])
    outcome = simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 2, "least-loaded")
    first, *others = replicas_in_order(outcome)
    assert set(others) == {1 - first}


def test_lora_affinity_sends_an_adapter_where_it_runs():
    traffic = replay(*[(3 * turn, turn % 2, 4, 50) for turn in range(8)])
    rule = router("scorers", queue=0, kv_cache=0)
    chosen = replicas_in_order(simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 2, rule))
    assert chosen in ([0, 1] * 4, [1, 0] * 4)


def replicas_chosen(rows, rule, slots=1, **engine):
    fleet = [ServerConfig(slots)] * 2
    return replicas_in_order(simulate_fleet(toy_profile(**engine), replay(*rows), fleet, rule))


@pytest.mark.parametrize(("version", "homes"), [("0.8.5", 1), ("0.32.0", 2)])
def test_stuck_adapter_attracts_its_requests_only_where_vllm_reports_it(version, homes):
    """Adapters 0 and 1 hold the one slot of each replica, so all requests of adapter 2 wait."""
    rows = [(0, 0, 4, 99), (3, 1, 4, 99), *[(6 + 3 * turn, 2, 4, 2) for turn in range(4)]]
    chosen = replicas_chosen(rows, "scorers:queue=0.5,kv_cache=0", vllm_version=version)
    assert chosen[0] != chosen[1] and len(set(chosen[2:])) == homes


@pytest.mark.parametrize(("limit", "on_the_first"), [(5, 6), (2, 3), (99, 9)])
def test_filter_drops_a_replica_with_a_queue_whatever_its_affinity(limit, on_the_first):
    rule = router("scorers", queue=0, kv_cache=0, waiting_limit=limit)
    rows = [(3 * turn, 0, 4, 99) for turn in range(on_the_first + (limit < 99))]
    chosen = replicas_chosen(rows, rule, max_sequences=1)
    assert chosen.count(chosen[0]) == on_the_first


def test_filter_drops_a_replica_whose_kv_cache_is_nearly_full_unless_all_are():
    rows = [(0, 0, 1300, 99), (9, 0, 1300, 99), (18, 0, 4, 2)]
    chosen = replicas_chosen(rows, "scorers:queue=0,kv_cache=0")
    assert chosen[0] != chosen[1] and len(chosen) == 3
    unfiltered = replicas_chosen(rows, "scorers:queue=0,kv_cache=0,kv_limit=1")
    assert len(set(unfiltered)) == 1


def test_residency_sends_an_idle_adapter_back_to_its_slot():
    traffic = replay(*[(10 * turn, turn % 2 * 3, 4, 2) for turn in range(40)])

    def loads(rule):
        return simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 2, rule).cpu_loads

    assert loads("scorers:residency=1") == 1 and loads("scorers") > 10


def test_router_is_spelled_as_it_was_given():
    rule = router(" Scorers: queue=2, KV-cache=2.5,prefix=2")
    assert (rule.queue, rule.kv_cache, rule.text) == (2, 2.5, "scorers:queue=2,kv_cache=2.5")
    assert router(rule.text) == rule


def test_prefix_affinity_hits_more_than_round_robin():
    ids = np.random.default_rng(0).integers(40, size=400)
    rows = [(turn, -1, 2000, 4) for turn in range(400)]
    traffic = replay(*rows, prefix_id=ids, prefix_tokens=1984)
    fleet = (load_profile(LLAMA), traffic, [ServerConfig(1, prefix_caching=True)] * 4)
    assert simulate_fleet(*fleet, "scorers").prefix_hit_share == pytest.approx(0.9 * 0.992)
    assert simulate_fleet(*fleet, "round-robin").prefix_hit_share < 0.7


def test_scorers_do_not_see_a_queue_until_they_poll():
    def most_at_one_replica(refresh_ms):
        traffic = replay((0, 0, 200, 400), *[(100 + turn, 0, 4, 90) for turn in range(20)])
        rule = router("scorers", lora=0, refresh_ms=refresh_ms)
        outcome = simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 2, rule)
        return outcome.per_replica["arrived"].max()

    assert most_at_one_replica(50_000) == 20
    assert most_at_one_replica(50) <= 12


@pytest.mark.parametrize("rule", ROUTERS)
def test_closed_loop_keeps_its_limit_over_the_fleet(rule):
    lengths = np.random.default_rng(1).integers(2, 30, (60, 2))
    traffic = replay(*[(0, 0, *pair) for pair in lengths], concurrency=5)
    requests = simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 3, rule).requests
    sent_s, done_s = requests["arrival_s"], requests["arrival_s"] + requests["e2e_ms"] / 1e3
    assert len(requests) == 60
    assert {((sent_s <= now_s) & (done_s > now_s + 1e-3)).sum() for now_s in sent_s} == {5}


def test_1024_replicas_run_and_more_are_refused():
    traffic = replay(*[(0, 0, 4, 2)] * 2048)
    outcome = simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 1024)
    assert set(outcome.per_replica["finished"]) == {2}
    with pytest.raises(InputError, match="from 1 to 1,024 servers"):
        simulate_fleet(toy_profile(), traffic, [ServerConfig(1)] * 1025)


def test_fleet_with_a_replica_that_does_not_start_is_refused():
    servers = [ServerConfig(8), ServerConfig(2000, max_rank=64)]
    assert simulate_fleet(load_profile(LLAMA), replay((0, 0, 4, 2)), servers).status == "no_memory"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("random", {}, "Unknown router 'random'"),
        ("scorers", {"queu": 1}, "Its settings are"),
        ("scorers:lora=1,lora=2", {}, "a setting twice"),
        ("scorers:lora=-1", {}, "lora: Input should be greater"),
        ("weights", {"weights": [1]}, "needs 2 numbers"),
        ("weights", {"weights": [0, 0]}, "row of zeros"),
    ],
)
def test_bad_router_is_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        rule = router(name, **settings)
        simulate_fleet(toy_profile(), replay((0, 0, 4, 2)), [ServerConfig(1)] * 2, rule)
