"""Cases small enough to work out on paper. Every step takes a second."""

import math

import pytest
from support.toy import LLAMA, replay, toy_profile
from support.tracing import trace

from loratwin.core.errors import InputError
from loratwin.core.profile import LoadCosts, load_profile
from loratwin.core.twin import ServerConfig, simulate, simulate_scenario
from loratwin.core.workload import Scenario


def tokens_by_step(profile, traffic, slots=2):
    return [step.tokens for step in trace(profile, traffic, ServerConfig(slots))]


def test_blocked_request_keeps_its_place():
    traffic = replay((0, 0, 5, 2), (0, 1, 6, 1), (0, 2, 7, 1), (0, 0, 8, 1), (0, -1, 9, 1))
    expected = [{0: 5, 3: 8, 4: 9}, {0: 1}, {1: 6}, {2: 7}]
    assert tokens_by_step(toy_profile(), traffic, slots=1) == expected


def test_long_prompt_is_prefilled_in_chunks_after_the_decodes():
    traffic = replay((0, 0, 4, 3), (0, 1, 20, 1))
    expected = [{0: 4, 1: 6}, {0: 1, 1: 9}, {0: 1, 1: 5}]
    assert tokens_by_step(toy_profile(max_batched_tokens=10), traffic) == expected


def test_preempted_request_recomputes_its_prompt_and_output():
    traffic = replay((0, 0, 4, 3), (0, 1, 4, 2))
    expected = [{0: 4, 1: 4}, {0: 1}, {0: 1}, {1: 5}]
    assert tokens_by_step(toy_profile(blocks=3, block_tokens=4), traffic) == expected


def test_async_scheduling_frees_a_slot_one_step_late():
    profile = toy_profile(async_scheduling=True, finishing_holds_slot=True)
    traffic = replay((0, 0, 5, 1), (0, 1, 6, 1))
    assert tokens_by_step(profile, traffic, slots=1) == [{0: 5}, {}, {1: 6}, {}]


def test_latencies_count_queueing_and_loads():
    profile = toy_profile(load=LoadCosts(cpu_ms=100, disk_ms=400))
    traffic = replay((0, 0, 5, 3), (1, 1, 5, 1), ranks=(8, 8))
    outcome = simulate(profile, traffic, ServerConfig(1, cpu_slots=1))
    assert outcome.requests["ttft_ms"].tolist() == [1500, 4000]
    assert outcome.tpot.mean_ms == 1000
    assert outcome.per_adapter["mean_e2e_ms"].tolist() == [3500, 4000]
    assert (outcome.cpu_loads, outcome.disk_loads) == (2, 2)


def test_first_use_of_an_adapter_holds_up_everyone_on_a_cold_server():
    profile = toy_profile(load=LoadCosts(first_use_ms=2000))
    traffic = replay((0, 0, 5, 1), (0.5, -1, 5, 1), (10, 0, 5, 1))
    for cold_start, ttft_ms in ((True, [1000, 2500, 3000]), (False, [1000, 1000, 1500])):
        outcome = simulate(profile, traffic, ServerConfig(1, cold_start=cold_start))
        assert sorted(outcome.requests["ttft_ms"]) == ttft_ms


def test_unfinished_request_adds_no_throughput():
    outcome = simulate(toy_profile(), replay((0, 0, 5, 9), duration_s=4), ServerConfig(1))
    assert (outcome.status, outcome.total_tok_s, outcome.unfinished) == ("starved", 0, 1)
    assert math.isnan(outcome.ttft.mean_ms)


def test_server_refuses_to_start_without_room_for_one_sequence():
    traffic, profile = replay((0, 0, 5, 1)), toy_profile(blocks=4, max_model_len=65)
    assert simulate(profile, traffic, ServerConfig(1)).status == "no_memory"
    assert simulate(profile, traffic, ServerConfig(1, max_model_len=64)).status == "ok"


def test_request_that_needs_the_spare_block_is_refused():
    with pytest.raises(InputError, match="can never fit"):
        simulate(toy_profile(blocks=4), replay((0, 0, 40, 10)), ServerConfig(1))


def test_series_shows_the_state_at_each_interval():
    traffic = replay((0.5, 0, 5, 2), (0.5, 1, 5, 1), (5.5, 0, 5, 1), duration_s=8)
    series = simulate(toy_profile(), traffic, ServerConfig(1), series_interval_s=1).series
    assert series["running"].tolist() == [1, 1, 1, 0, 0, 1, 0, 0]
    assert series["waiting"].tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    assert series["finished"].tolist() == [0, 0, 1, 2, 2, 2, 3, 3]


def test_a_long_run_is_the_same_however_it_is_fed_or_paused():
    profile = load_profile(LLAMA)
    workload = Scenario((0.4, 0.05), (8, 16)).workload(300, profile.lengths, duration_s=1200)
    plain = simulate(profile, workload, ServerConfig(32))
    paused = simulate(profile, workload.to_replay(), ServerConfig(32), series_interval_s=7)
    assert plain.arrived > 60_000
    assert plain.requests["e2e_ms"] == pytest.approx(paused.requests["e2e_ms"], rel=1e-5)


def test_same_seed_gives_the_same_figures_and_another_does_not():
    arguments = (load_profile(LLAMA), Scenario((0.4,), (8,)), 16, 8, 300)
    first, again, other = (simulate_scenario(*arguments, seed) for seed in (1, 1, 2))
    assert first.summary() == again.summary() != other.summary()
