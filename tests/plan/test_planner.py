from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.search import Slo
from loratwin.core.traces import TrafficLog
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Replay, Requests
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.placement import fewest_gpus_exhaustive
from loratwin.plan import load_plan, make_plan
from loratwin.plan.demand import Demand
from loratwin.plan.shares import AdapterShare
from loratwin.plan.verdict import Verdict
from loratwin.plan.wording import verdict_lines

PROFILE = load_profile(LLAMA)
LOG = Mix(80, 45, zipf=0.8, ranks=(8, 16, 64)).log(PROFILE, 300)


@pytest.fixture(scope="module")
def plan():
    return make_plan(PROFILE, LOG, compare=True)


def with_lengths(log, **columns):
    return replace(log, requests=log.requests._replace(**columns))


def total_weights(plan):
    weights = Counter()
    for gpu in plan.gpus:
        weights.update(dict(zip(gpu.adapters, gpu.weights, strict=True)))
    return weights


def test_every_adapter_is_placed_whole_on_servers_that_start(plan):
    assert total_weights(plan) == pytest.approx(dict.fromkeys(LOG.names, 1))
    ranks = dict(zip(LOG.names, LOG.ranks, strict=True))
    for gpu in plan.gpus:
        assert 1 <= gpu.max_loras <= gpu.max_cpu_loras == len(gpu.adapters)
        assert gpu.max_lora_rank >= max(ranks[name] for name in gpu.adapters)
        assert PROFILE.starts(gpu.max_loras, gpu.max_lora_rank, gpu.max_model_len)


def test_each_gpu_meets_the_target_on_the_raw_log(plan):
    for gpu in plan.gpus:
        numbers = np.array([LOG.names.index(name) for name in gpu.adapters])
        own = LOG.requests.take(np.isin(LOG.requests.adapter, numbers))
        traffic = Replay(
            *own._replace(adapter=numbers.searchsorted(own.adapter)), LOG.ranks[numbers]
        )
        server = ServerConfig(gpu.max_loras, max_model_len=gpu.max_model_len, cold_start=False)
        outcome = simulate(PROFILE, traffic, server)
        assert outcome.ttft.p99_ms <= 2000
        assert outcome.tpot.mean_ms == pytest.approx(gpu.mean_tpot_ms, rel=0.2)


def test_plan_lies_between_the_bound_and_every_simple_rule(plan):
    assert 1 < plan.lower_bound_gpus <= len(plan.gpus) <= min(filter(None, plan.baselines.values()))


def test_plan_opens_whole_and_is_the_same_each_time(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json") == plan
    assert plan.gpus == make_plan(PROFILE, LOG).gpus


def test_small_case_is_within_one_gpu_of_exhaustive_search():
    log = Mix(5, 60, zipf=0.3, ranks=(8, 64)).log(PROFILE, 120)
    assert 1 < len(make_plan(PROFILE, log).gpus) <= fewest_gpus_exhaustive(PROFILE, log, Slo()) + 1


def test_adapter_too_hot_for_one_gpu_is_split_with_weights():
    plan = make_plan(PROFILE, Mix(1, 100).log(PROFILE, 120))
    assert plan.meets_target and len(plan.gpus) > 2
    assert total_weights(plan) == pytest.approx({"adapter-0000": 1})


def test_more_gpus_leave_more_room_to_grow(plan):
    roomy = make_plan(PROFILE, LOG, gpus=2 * len(plan.gpus))
    assert len(plan.gpus) < len(roomy.gpus) <= 2 * len(plan.gpus)
    assert roomy.growth > plan.growth + 0.5 > 0.45


@pytest.mark.parametrize(
    ("log", "binds"),
    [
        (Mix(8, 90).log(PROFILE, 120), "compute"),
        (Mix(600, 12, ranks=(128,)).log(PROFILE, 120), "slots"),
        (Mix(4, 8).log(PROFILE, 120), "kv_memory"),
    ],
)
def test_too_few_gpus_say_what_binds(log, binds):
    small = PROFILE.with_changes(memory={"kv_tokens_without_slots": 12_000})
    plan = make_plan(small if binds == "kv_memory" else PROFILE, log, gpus=1)
    assert (plan.meets_target, len(plan.gpus), plan.limit.binds) == (False, 1, binds)
    assert plan.growth < 0


@pytest.mark.parametrize(("prompt_tokens", "reason"), [(200_000, "limit"), (90_000, "prefill")])
def test_requests_too_long_for_any_gpu_are_named(prompt_tokens, reason):
    log = Mix(2, 0.1).log(PROFILE, 300)
    plan = make_plan(
        PROFILE, with_lengths(log, prompt_tokens=log.requests.prompt_tokens * 0 + prompt_tokens)
    )
    assert (plan.gpus, plan.limit.binds) == ((), "long_request")
    assert reason in plan.limit.reason


def test_max_model_len_is_lowered_only_where_that_saves_a_gpu():
    light, crowded = (
        make_plan(PROFILE, Mix(adapters, rate, ranks=(128,)).log(PROFILE, 300))
        for adapters, rate in ((4, 2), (36, 4))
    )
    assert [gpu.max_model_len for gpu in light.gpus] == [None]
    (gpu,) = crowded.gpus
    assert gpu.max_model_len < PROFILE.engine.max_model_len and crowded.gpus_at_own_length == 2
    assert not PROFILE.starts(gpu.max_loras, 128, 2 * gpu.max_model_len + 4000)
    assert f"lowers max_model_len to {gpu.max_model_len:,}" in verdict_lines(crowded, PROFILE)[1]


def test_each_group_is_judged_on_its_own_busiest_window():
    arrival_s = np.concatenate([np.linspace(1200, 1790, 900), np.linspace(3000, 3590, 90)])
    adapter, tokens = np.repeat(np.int32([0, 1]), [900, 90]), np.full(990, 50, np.int32)
    log = TrafficLog(
        Requests(arrival_s, adapter, tokens, tokens), ("day", "night"), adapter[:2], 3600
    )
    demand = Demand(replace(log, ranks=np.int32([8, 8])), PROFILE, 600)
    night = (AdapterShare(demand.log.names.index("night")),)
    assert (demand.peak(demand.everything).start_s, demand.peak(night).start_s) == (1200, 3000)
    assert len(demand.requests(night, 3000, 3600).adapter) == 90


def test_fleet_that_its_last_check_refutes_gets_more_gpus(plan, monkeypatch):
    holds, refuted = Verdict.holds.fget, len(plan.gpus)
    refuting = property(lambda self: len(self.fleet) != refuted and holds(self))
    monkeypatch.setattr(Verdict, "holds", refuting)
    retried = make_plan(PROFILE, LOG)
    assert retried.meets_target and len(retried.gpus) == refuted + 1


def test_quiet_gpu_keeps_most_of_its_room_to_grow():
    log = Mix(31, 6, zipf=1.5).log(PROFILE, 600)
    assert make_plan(PROFILE, log).growth > make_plan(PROFILE, log, gpus=1).growth / 2


@pytest.mark.parametrize(
    ("base_model", "is_warned"),
    [("mistralai/Mistral-7B-v0.3", True), ("/models/llama-3.1-8b/", False)],
)
def test_adapters_of_another_model_get_a_warning(base_model, is_warned):
    log = replace(Mix(2, 1).log(PROFILE, 60), base_models=frozenset([base_model]))
    assert any(base_model in warning for warning in make_plan(PROFILE, log).warnings) == is_warned


def test_few_long_prompts_raise_the_lower_bound_and_a_warning():
    log = Mix(4, 1, zipf=0.8, ranks=(8,)).log(PROFILE, 300)
    prompt_tokens = log.requests.prompt_tokens.copy()
    prompt_tokens[0] = 100_000
    log = with_lengths(log, prompt_tokens=prompt_tokens)
    free = PROFILE.with_changes(step={"prefill_pair_ms": 1e-15})
    work, work_if_free = (
        d.peak(d.everything).work for d in (Demand(log, p, 600) for p in (PROFILE, free))
    )
    attention_s = PROFILE.prefill_attention.pair_ms * (100_000 - 2048) ** 2 / 2 / 1e3
    assert (work - work_if_free) * log.span_s == pytest.approx(attention_s, rel=0.01)
    warnings = make_plan(PROFILE, log, Slo(ttft_ms=60_000)).warnings
    assert any("never measured prefill attention" in warning for warning in warnings)
