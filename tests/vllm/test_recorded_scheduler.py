"""What can be checked against vLLM without installing it."""

import json
from itertools import islice

import pytest
from support.vllm_cases import (
    LIMITS,
    MODES,
    SEEDS,
    binds,
    hits_after_preemption,
    loses_hits_to_eviction,
    seeded_caching_case,
    seeded_case,
    seeded_priority_case,
    trace_path,
    twin_steps,
)

from loratwin.core.profile.versions import CHECKED_VERSIONS, scheduler_behaviour
from loratwin.measure.environments import PROFILING_VERSION


def recorded(mode):
    return [json.loads(line) for line in trace_path(mode).read_text().splitlines()]


@pytest.mark.parametrize("mode", MODES)
def test_twin_takes_the_steps_recorded_from_vllm(mode):
    for trace in recorded(mode):
        assert twin_steps(trace["case"]) == trace["steps"]


@pytest.mark.parametrize("mode", MODES)
def test_recorded_traces_bind_every_limit_and_preempt(mode):
    traces = recorded(mode)
    assert all(any(binds(trace["case"], limit) for trace in traces) for limit in LIMITS)
    assert any(step[1] for trace in traces for step in trace["steps"])


@pytest.mark.parametrize("key", ["reserve_whole_sequence", "finishing_holds_slot"])
@pytest.mark.parametrize("mode", ["0.32.0-async", "0.35.0-async"])
def test_recorded_traces_rule_out_the_other_behaviour(mode, key):
    other = {key: not scheduler_behaviour(MODES[mode][0])[key]}
    assert any(twin_steps(trace["case"], **other) != trace["steps"] for trace in recorded(mode))


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("mode", ["0.8.5-sync", "0.35.0-async"])
def test_live_workloads_bind_each_limit_at_least_ten_times(mode, limit):
    binding = (seed for seed in SEEDS if binds(seeded_case(mode, seed), limit))
    assert len(list(islice(binding, 10))) == 10


@pytest.mark.parametrize("mode", MODES)
def test_recorded_traces_with_caching_evict_and_resume_from_the_cache(mode):
    cached = [trace for trace in recorded(mode) if "block_hashes" in trace["case"]]
    assert any(loses_hits_to_eviction(trace["case"]) for trace in cached)
    assert any(hits_after_preemption(trace["steps"]) for trace in cached)


@pytest.mark.parametrize("mode", ["0.8.5-sync", "0.35.0-async"])
def test_eviction_costs_hits_in_many_live_workloads(mode):
    losing = (seed for seed in SEEDS if loses_hits_to_eviction(seeded_caching_case(mode, seed)))
    assert len(list(islice(losing, 40))) == 40


def test_every_version_called_checked_is_compared():
    assert {version for version, _ in MODES.values()} == set(CHECKED_VERSIONS)
    assert PROFILING_VERSION in CHECKED_VERSIONS


@pytest.mark.parametrize("mode", ["0.32.0-sync", "0.36.0-async"])
def test_priorities_change_the_steps_and_the_victims_of_many_live_workloads(mode):
    def victims(case):
        return [step[1] for step in twin_steps(case) if step[1]]

    cases = (seeded_priority_case(mode, seed) for seed in SEEDS)
    changed = (case for case in cases if victims(case) != victims(case | {"priorities": None}))
    assert len(list(islice(changed, 20))) == 20
