from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin import Replay, ServerConfig, Slo, load_profile, make_plan, read_traffic, simulate
from loratwin.plan import trial
from loratwin.plan.fleet import Servers
from loratwin.plan.goal import Goal

PROFILE = load_profile(LLAMA)


@pytest.fixture(scope="module")
def two_phases():
    """Five hot adapters, and then less work that is spread over 200."""
    return read_traffic(Path(__file__).with_name("two-phase.csv.gz"), PROFILE, rank=16)


@pytest.mark.parametrize("load", [1, 1.2])
def test_printed_flags_meet_the_target_in_every_stretch_of_the_log(two_phases, load):
    plan, logged = make_plan(PROFILE, two_phases), two_phases.requests
    (gpu,) = plan.gpus
    traffic = Replay(logged.arrival_s / load, *logged[1:], two_phases.ranks)
    server = ServerConfig(gpu.max_loras, max_model_len=gpu.max_model_len, cold_start=False)
    requests = simulate(PROFILE, traffic, server).requests
    stretch = requests["arrival_s"] * load // 600
    assert plan.meets_target and len(set(stretch)) > 1
    for number in set(stretch):
        assert np.quantile(requests["ttft_ms"][stretch == number], 0.99) <= 2000


def test_plan_whose_headroom_does_not_hold_misses_and_says_so(two_phases):
    plan = make_plan(PROFILE, two_phases, Slo(headroom=4), gpus=1)
    assert not plan.meets_target and plan.growth < 0
    assert "not with the headroom" in plan.limit.reason


def test_long_log_is_run_in_parts_that_agree_with_one_run(two_phases, monkeypatch):
    problem = Goal(Slo(), stretch_s=60).problem(PROFILE, two_phases)
    servers, group = (
        Servers(PROFILE, ServerConfig(100, cold_start=False)),
        problem.demand.everything,
    )
    whole = next(problem.trial(group, problem.stress).on_whole_log(servers))
    monkeypatch.setattr(trial, "PART_REQUESTS", len(two_phases.requests.arrival_s) // 3)
    parts = next(problem.trial(group, problem.stress).on_whole_log(servers))
    assert parts.finished.arrival_s == pytest.approx(whole.finished.arrival_s)
    assert parts.slo_ratio == pytest.approx(whole.slo_ratio, rel=0.05)
    assert (parts.finished.ttft_ms != whole.finished.ttft_ms).any()


def test_log_of_several_months_is_planned(two_phases):
    requests = two_phases.requests.take(slice(None, None, 20))
    times = 90 * 86_400 / two_phases.span_s
    slow = requests._replace(arrival_s=times * requests.arrival_s)
    assert make_plan(PROFILE, replace(two_phases, requests=slow, span_s=90 * 86_400)).meets_target
