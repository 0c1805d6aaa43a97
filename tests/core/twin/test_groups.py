"""The scheduler for groups of layers and for speculation. `tests/vllm` holds it against vLLM's."""

from dataclasses import replace

import numpy as np
import pytest
from support.random_cases import ACTIVE, random_case, with_mechanism
from support.toy import grouped_profile, replay, toy_profile
from support.tracing import paused_replicas, trace

from loratwin import InputError, ServerConfig, simulate, simulate_fleet
from loratwin.core.profile.groups import LayerGroups
from loratwin.core.profile.speculation import Speculation
from loratwin.core.twin import metrics
from loratwin.core.twin.simulation import start_run

WINDOW = [("full", 1, 0, 2), ("window", 2, 9, 1)]
HYBRID = [("full", 1, 0, 1), ("state", 3, 0, 1)]


def speculating(profile, gain, draft_tokens=3, method="eagle3"):
    speculation = Speculation(method=method, draft_tokens=draft_tokens, tokens_per_step=gain)
    return profile.model_copy(update={"speculation": speculation})


def grouped_case(seed):
    """A random case, with groups or drafts and just room for its longest request, or plenty."""
    profile, traffic, server = random_case(seed)
    rows = (WINDOW, HYBRID, [("full", 1, 0, 1)])[seed % 3]
    groups = tuple(
        LayerGroups(**dict(zip(LayerGroups.model_fields, row, strict=True))) for row in rows
    )
    longest = max(2, traffic.longest_request_tokens)
    profile = profile.with_changes(memory={"groups": groups}, engine={"max_model_len": longest})
    if seed % 3 == 2 or seed % 4 == 0:
        profile = speculating(
            profile, (1.0, 1.3, 2.5, 4.0)[seed // 3 % 4], method=("ngram", "mtp")[seed % 2]
        )
        # A repeated step takes the context to grow by its mean.
        profile = profile.with_changes(step={"context_token_ms": 0})
    blocks = (profile.most_blocks(longest + 6, states=4) + 1) * (1, 2, 30)[seed // 5 % 3]
    tokens = blocks * profile.tokens_per_block + profile.engine.block_tokens
    return profile.with_changes(memory={"kv_tokens_without_slots": tokens}), traffic, server


def assert_alike(one, other):
    for name in ("finished", "preemptions", "cpu_loads", "recomputed_tokens", "prefix_hit_share"):
        assert getattr(one, name) == getattr(other, name)
    rows = [
        np.sort(each.requests, order=["arrival_s", "e2e_ms", "ttft_ms"]) for each in (one, other)
    ]
    for name in ("ttft_ms", "e2e_ms"):
        np.testing.assert_allclose(np.sort(rows[0][name]), np.sort(rows[1][name]), rtol=1e-5)


@pytest.mark.parametrize("seed", range(150))
def test_one_group_takes_the_steps_and_times_of_the_fast_scheduler(seed):
    profile, traffic, server = random_case(seed)
    block_tokens = max(2, profile.engine.block_tokens)
    profile = profile.with_changes(engine={"block_tokens": block_tokens, "vllm_version": "0.35.0"})
    same_blocks = {"groups": (LayerGroups(stretch=2),)}  # in terms that the fast one does not take
    grouped = profile.with_changes(memory=same_blocks, engine={"block_tokens": block_tokens // 2})
    assert trace(grouped, traffic, server) == trace(profile, traffic, server)
    assert_alike(simulate(grouped, traffic, server), simulate(profile, traffic, server))


@pytest.mark.parametrize("seed", range(300))
def test_repeating_a_step_changes_nothing_and_every_block_comes_back(seed):
    profile, traffic, server = grouped_case(seed)
    run, step = start_run(profile, traffic, server), 1
    while run.advance(pause_step=step):
        cache = run.replica().kv_cache
        assert 0 <= cache["queued_blocks"] <= cache["free_blocks"]
        step += 1
    by_step, at_once = (
        metrics.finished_outcome(run.fleet, traffic, 0),
        simulate(profile, traffic, server),
    )
    assert_alike(at_once, by_step)
    if not traffic.duration_s:
        assert run.replica().kv_cache["free_blocks"] == run.replica().limits["blocks"]
        assert at_once.finished + at_once.turned_away == at_once.arrived


@pytest.mark.parametrize("text", ACTIVE)
def test_mechanisms_and_routers_work_on_groups(text):
    for seed in range(12):
        profile, traffic, server = with_mechanism(grouped_case(10 + 15 * seed + seed % 3), text)
        if text.startswith("feedback"):
            with pytest.raises(InputError, match="feedback"):
                simulate(profile, traffic, server)
        elif not traffic.duration_s:
            servers = [server] * (1 if server.mechanisms[0].needs_all_arrivals else 2)
            outcome = simulate_fleet(profile, traffic, servers, "scorers")
            assert outcome.finished + outcome.turned_away == traffic.expected_requests


def most_blocks_held(profile, traffic, server):
    replicas = paused_replicas(profile, traffic, replace(server, max_model_len=200))
    return max(int(each.limits["blocks"] - each.kv_cache["free_blocks"]) for each in replicas)


def test_window_gives_back_the_blocks_that_it_has_passed():
    profile = grouped_profile(100, [("full", 1, 0, 1), ("window", 3, 16, 1)])
    assert most_blocks_held(profile, replay((0, 0, 1, 160)), ServerConfig(1)) == 10 + 3 * 2


def test_state_takes_a_block_for_itself_and_for_each_draft():
    profile, traffic = grouped_profile(100, HYBRID), replay((0, 0, 4, 5))
    assert most_blocks_held(profile, traffic, ServerConfig(1)) == 1 + 3
    assert most_blocks_held(speculating(profile, 2), traffic, ServerConfig(1)) == 1 + 3 * 4


def test_each_adapter_gains_its_own_tokens_a_step():
    traffic = replay(
        *((0, adapter, 1, 121) for adapter in range(3)),
        ranks=[8] * 3,
        tokens_per_step=[1.2, np.nan, 4],
    )
    outcome = simulate(speculating(toy_profile(), 2.5), traffic, ServerConfig(3))
    assert (outcome.per_adapter["mean_e2e_ms"] / 1e3).tolist() == [1 + 100, 1 + 48, 1 + 30]


def test_drafts_count_in_the_steps_budget():
    profile = speculating(toy_profile(max_batched_tokens=16), 4)
    steps = paused_replicas(
        profile, replay((0, 0, 1, 99), (0, 0, 1, 99), (0.5, 0, 40, 1)), ServerConfig(1)
    )
    tokens = [(int(each.step["decode_tokens"]), int(each.step["prefill_tokens"])) for each in steps]
    assert tokens[:3] == [(0, 2), (8, 8), (8, 8)]
