import pytest
from support.toy import LLAMA, replay, toy_profile

from loratwin import InputError, Lengths, ServerConfig, Workload, load_profile, simulate

CACHING = ServerConfig(4, prefix_caching=True)


def hit_tokens(*requests, blocks=100, server=CACHING, **prefixes):
    outcome = simulate(toy_profile(blocks), replay(*requests, **prefixes), server)
    return round(outcome.prefix_hit_share * sum(request[2] for request in requests))


def test_only_whole_blocks_of_a_shared_prefix_are_hit():
    assert hit_tokens((0, 0, 100, 2), (9, 0, 100, 2), prefix_id=[7, 7], prefix_tokens=40) == 32


def test_requests_of_one_step_share_blocks():
    assert hit_tokens((0, 0, 50, 2), (0, 0, 50, 2), prefix_id=["a", "a"], prefix_tokens=48) == 48


def test_last_token_is_always_computed():
    assert hit_tokens((0, 0, 48, 2), (9, 0, 48, 2), prefix_id=[1, 1], prefix_tokens=48) == 32


@pytest.mark.parametrize(("adapter", "ids"), [(1, [1, 1]), (0, [1, 2]), (0, [None, None])])
def test_other_adapters_and_other_ids_share_nothing(adapter, ids):
    assert hit_tokens((0, 0, 50, 2), (9, adapter, 50, 2), prefix_id=ids, prefix_tokens=48) == 0


def test_chains_share_as_far_as_they_agree():
    rows = [(10 * turn, 0, 100, 2) for turn in range(3)]
    chains = [[1, 2, 3], [1, 2, 4], [5, 2, 3]]
    assert hit_tokens(*rows, block_hashes=chains, hash_tokens=32) == 64


def test_other_requests_evict_a_cached_prefix():
    rows, prefixes = [(0, 0, 50, 1), (9, 1, 140, 1), (19, 0, 50, 1)], {"prefix_id": [1, None, 1]}
    assert hit_tokens(*rows, blocks=100, prefix_tokens=48, **prefixes) == 48
    assert hit_tokens(*rows, blocks=10, prefix_tokens=48, **prefixes) == 0


@pytest.mark.parametrize(("in_profile", "asked"), [(True, None), (False, None), (True, False)])
def test_server_takes_the_profiles_setting_unless_told(in_profile, asked):
    traffic = Workload([1], [8], Lengths.fixed(200, 8), 100, shared_prefix_tokens=160)
    profile = load_profile(LLAMA).with_prefix_caching(in_profile)
    share = simulate(profile, traffic, ServerConfig(1, prefix_caching=asked)).prefix_hit_share
    assert share == pytest.approx(0.99 * 0.8 if in_profile and asked is None else 0)


def test_late_tokens_of_a_long_prompt_cost_more_and_a_hit_saves_them():
    rows = [(0, 0, 4000, 1), (100, 0, 120_000, 1), (200, 0, 120_000, 1)]
    traffic = replay(*rows, prefix_id=[None, 1, 1], prefix_tokens=119_000)
    server = ServerConfig(1, cold_start=False, prefix_caching=True)
    profile = load_profile(LLAMA)
    short_ms, long_ms, hit_ms = simulate(profile, traffic, server).requests["ttft_ms"]
    attention_ms = profile.prefill_attention.pair_ms * profile.prompt_pairs(120_000)
    assert attention_ms > long_ms / 3
    assert (long_ms - attention_ms) / 120_000 == pytest.approx(short_ms / 4000, rel=0.25)
    assert hit_ms < long_ms / 30


def test_closed_loop_counts_latency_from_when_a_request_is_sent():
    traffic = replay((0, 0, 4, 3), (0, 0, 4, 3), (20, 0, 4, 3), concurrency=1)
    requests = simulate(toy_profile(), traffic, ServerConfig(1)).requests
    assert requests["arrival_s"].tolist() == [0, 3, 20]
    assert requests["e2e_ms"].tolist() == [3000] * 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"prefix_id": [1]}, "together"),
        ({"prefix_id": [1, 2], "prefix_tokens": 4}, "for every request"),
        ({"block_hashes": [3]}, "a list of numbers or texts"),
        ({"concurrency": 0}, "concurrency"),
    ],
)
def test_bad_replay_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        replay((0, 0, 8, 2), **more)
