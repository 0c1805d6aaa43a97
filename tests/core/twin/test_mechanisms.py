"""Each mechanism on a case small enough for paper. Every step takes a second."""

from functools import cache

import pytest
from support.random_cases import ACTIVE, random_case, with_mechanism
from support.toy import replay, toy_profile

from loratwin.core.errors import InputError
from loratwin.core.profile import LoadCosts, StepCosts
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.twin.mechanisms.catalogue import MECHANISMS, mechanism

case_of = cache(random_case)
NEUTRAL = (
    *("eviction:policy=vllm", "prefetch:enabled=false", "pool:enabled=false"),
    *("resident-first:enabled=false", "ageing:max_wait_s=1e9", "feedback:quantum_s=1e9"),
    *("admission:window_s=1", "compression:size_share=1", "offload:remote_gib=0"),
)


def run(traffic, *texts, slots=1, profile=None, **server):
    config = ServerConfig(slots, mechanisms=list(map(mechanism, texts)), **server)
    return simulate(profile or toy_profile(), traffic, config)


def ttft_s(outcome):
    """In order of arrival."""
    requests = outcome.requests[outcome.requests["arrival_s"].argsort(kind="stable")]
    return (requests["ttft_ms"].astype(float) / 1000).round(3).tolist()


@cache
def latencies(seed, text):
    return simulate(*with_mechanism(case_of(seed), text)).requests["e2e_ms"].tolist()


def test_every_mechanism_has_a_neutral_and_an_active_setting():
    for texts in (NEUTRAL, ACTIVE):
        assert {text.partition(":")[0] for text in texts} == set(MECHANISMS)


@pytest.mark.parametrize("text", NEUTRAL)
def test_neutral_setting_gives_the_stock_result(text):
    for seed in range(40):
        assert latencies(seed, text) == pytest.approx(latencies(seed, ""), rel=1e-5)


@pytest.mark.parametrize("text", ACTIVE)
def test_active_setting_changes_some_result(text):
    assert any(latencies(seed, text) != latencies(seed, "") for seed in range(100))


@pytest.mark.parametrize(
    ("policy", "order", "loads"),
    [
        ("lru", "ABACA", 3),
        ("fifo", "ABACA", 4),
        ("lru", "AABCA", 4),
        ("lfu", "AABCA", 3),
        ("lru", "ABCABC", 6),
        ("clairvoyant", "ABCABC", 4),
    ],
)
def test_eviction_with_two_slots(policy, order, loads):
    traffic = replay(*((10 * i, "ABC".index(name), 1, 1) for i, name in enumerate(order)))
    assert run(traffic, f"eviction:policy={policy}", slots=2).cpu_loads == loads


def test_lookahead_spares_the_adapter_that_is_next_in_the_queue():
    traffic = replay((0, 0, 1, 1), (10, 1, 1, 1), (20, 2, 1, 1), (20, 0, 1, 1))
    loads = [run(traffic, f"eviction:policy={p}", slots=2).cpu_loads for p in ("lru", "lookahead")]
    assert loads == [4, 3]


def test_prefetch_loads_while_the_request_waits():
    traffic, profile = replay((0, 0, 1, 2), (0.1, 1, 1, 1)), toy_profile(load=LoadCosts(cpu_ms=500))
    assert ttft_s(run(traffic, profile=profile)) == [1.5, 3.9]
    assert ttft_s(run(traffic, "prefetch", profile=profile)) == [1.5, 3.4]


def test_pool_holds_adapters_at_their_own_rank():
    # Of 9 blocks, the adapters take 1, 1 and 6, and each request 1. So the third must wait.
    profile = toy_profile(blocks=10, max_model_len=16)
    profile = profile.with_changes(memory={"kv_tokens_per_slot_rank": 1})
    traffic = replay((0, 0, 1, 1), (0, 1, 1, 1), (0, 2, 1, 1), ranks=(16, 16, 96))
    assert run(traffic, slots=3, profile=profile).status == "no_memory"
    assert sorted(ttft_s(run(traffic, "pool", slots=3, profile=profile))) == [1, 1, 2]


def test_resident_adapter_goes_before_an_earlier_request():
    traffic = replay((0, 0, 1, 1), (0.2, 1, 1, 1), (0.5, 0, 1, 1))
    assert ttft_s(run(traffic)) == [1, 1.8, 2.5]
    assert ttft_s(run(traffic, "resident-first")) == [1, 2.8, 1.5]


def test_ageing_stops_a_busy_adapter_from_overtaking_for_ever():
    traffic = replay((0.5, 1, 1, 1), *((second, 0, 1, 2) for second in range(8)))
    assert ttft_s(run(traffic))[1] == 9.5
    # At 3 s it has waited over 2 s. The last request admitted ends at 4 s, and its own step at 5 s.
    assert ttft_s(run(traffic, "ageing:max_wait_s=2"))[1] == 4.5


def test_feedback_preempts_a_long_request_for_a_new_one():
    traffic = replay((0, 0, 4, 10), (2.5, 1, 1, 1))
    assert ttft_s(run(traffic)) == [1, 8.5]
    outcome = run(traffic, "feedback:quantum_s=2")
    assert (ttft_s(outcome), outcome.preemptions, outcome.recomputed_tokens) == ([1, 1.5], 1, 6)


def test_admission_keeps_the_adapter_that_was_busiest_in_the_last_window():
    traffic = replay((0, 0, 1, 15), (1, 0, 1, 1), (2, 1, 1, 1), (12, 0, 1, 1), (12, 1, 1, 1))
    outcome = run(traffic, "admission:window_s=10,max_adapters=1", slots=2)
    assert (outcome.turned_away, outcome.per_adapter["finished"].tolist()) == (1, [3, 1, 0, 0])


def test_compression_trades_bytes_for_decoding():
    profile, traffic = toy_profile(load=LoadCosts(disk_ms=800)), replay((0, 0, 1, 1))
    text = "compression:size_share=0.25,decode_ms_per_rank=10"
    assert ttft_s(run(traffic, text, profile=profile, cpu_slots=1)) == [1 + 0.2 + 0.08]


def test_offload_pays_for_the_link_and_for_slower_attention():
    # A token moves 2 × 2 layers × 4 heads × 64 values × 2 bytes: 16,384 bits, or 1 ms on this link.
    profile = toy_profile(step=StepCosts(base_ms=1000, context_token_ms=1))
    text = "offload:remote_gib=1,remote_speed=0.25,link_gbit_s=0.016384"
    outcome = run(replay((0, 0, 100, 1)), text, profile=profile)
    assert (ttft_s(outcome), outcome.kv_tokens) == ([1 + 0.1 + 0.4], 2**20)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["magic"], "one of: eviction"),
        (["ageing:wait=2"], "settings are: max_wait_s"),
        (["eviction:policy=random"], "policy"),
        (["ageing", "feedback"], "Two mechanisms"),
    ],
)
def test_bad_mechanism_is_refused_by_name(texts, message):
    with pytest.raises(InputError, match=message):
        run(replay((0, 0, 1, 1)), *texts)
