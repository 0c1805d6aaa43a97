"""Correcting an estimate, against a made-up server whose costs are known and of another form."""

from dataclasses import replace

import numpy as np
import pytest

from loratwin import Replay, ServerConfig, estimate_profile, load_profile, simulate
from loratwin.core.profile import LoadCosts, StepCosts, StepShape
from loratwin.core.profile.costs import Physics
from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate
from loratwin.measure.observation import Timings
from loratwin.measure.observe.probes import Prober

ESTIMATE = estimate_profile("l40s", "llama-3.1-8b", max_model_len=16384)
CONFIG = ServerConfig(16, max_rank=16, cold_start=False)
COSTS = {
    "base_ms": 14.0,
    "decode_token_ms": 0.16,
    "prefill_token_ms": 0.07,
    "context_token_ms": 3e-4,
    "prefill_pair_ms": 6e-6,
    "lora_ms": 3.0,
    "adapter_ms": 0.3,
    "skipped_ms": 0.04,
    "frontend_ms": 9.0,
}
LOAD_MS = 30.0


def made_up(times=1.0):
    step = StepCosts(**{name: times * ms for name, ms in COSTS.items()})
    load = LoadCosts(cpu_ms=times * LOAD_MS)
    return ESTIMATE.model_copy(update={"step": step, "physics": Physics(), "load": load})


class TwinSender:
    """Its speed varies by 1% from one probe to the next."""

    def __init__(self, times, left_s=480.0):
        self.times, self.left_s, self.generator = times, left_s, np.random.default_rng(0)

    def send(self, traffic, for_s):
        truth = made_up(self.times * self.generator.normal(1, 0.01))
        if traffic.concurrency:
            sent = simulate(truth, traffic, CONFIG).requests["arrival_s"] <= for_s
            requests = traffic.requests.take(slice(int(sent.sum())))
            traffic = Replay.of(requests, traffic.ranks, concurrency=traffic.concurrency)
        done = np.sort(simulate(truth, traffic, CONFIG).requests, order="arrival_s")
        timings = Timings(*(done[name] for name in Timings._fields))
        self.left_s -= timings.end_s.max()
        return timings if self.left_s > 0 else None


def calibrated_on(observations):
    return calibrate(Measurements.of_observations(ESTIMATE, observations, "made-up", "A test."))


def costs_of(profile):
    """Each as the difference that it makes between two steps that a server really runs."""

    def step_ms(decode=32, prefill=0, context=3200, adapters=1, pairs=0):
        return profile.step_ms(StepShape(16, 16, decode, prefill, context, adapters, 0, 0, pairs))

    return {
        "step": step_ms(1, adapters=0, context=30),
        "decode token": (step_ms(128) - step_ms(1)) / 127,
        "prefill token": (step_ms(0, 2048) - step_ms(0, 512)) / 1536,
        "context token": (step_ms(context=103_200) - step_ms()) / 100_000,
        "attention": (step_ms(0, 2048, pairs=2e7) - step_ms(0, 2048)) / 2e7,
        "adapter": (step_ms(adapters=16) - step_ms()) / 15,
        "step with LoRA": step_ms(1, context=30),
        "queue": profile.step.skipped_ms,
        "load": float(profile.load.from_cpu_ms(16)),
    }


@pytest.fixture(scope="module", params=[1.0, 2.5])
def probed(request):
    observations = Prober(ESTIMATE, CONFIG, 34).observe(TwinSender(request.param))
    return made_up(request.param), observations, calibrated_on(observations)


def test_probes_recover_each_cost_within_a_tenth(probed):
    truth, _, profile = probed
    true = costs_of(truth)
    print({name: f"{ms / true[name] - 1:+.1%}" for name, ms in costs_of(profile).items()})
    assert costs_of(profile) == pytest.approx(true, rel=0.1)
    assert costs_of(ESTIMATE) != pytest.approx(true, rel=0.3)
    assert profile.held_out_errors["tpot_pct"] < 5 and profile.held_out_errors["throughput_pct"] < 5


def test_profile_says_which_costs_it_observed_and_opens_whole(probed, tmp_path):
    profile = probed[2]
    seen = ("step", "decode_token", "prefill_token", "context_token", "adapter", "cpu_load")
    assert {profile.cost_basis[cost] for cost in seen} == {"observed"}
    assert profile.cost_basis["disk_load"] == "estimated"
    assert profile.load.disk_ms == pytest.approx(ESTIMATE.load.disk_ms, rel=0.01)
    assert "still estimated" in profile.estimate.statement and "corrected" in profile.description
    profile.save(tmp_path / "profile.json")
    assert load_profile(tmp_path / "profile.json") == profile


def test_held_out_runs_do_not_reach_the_fit():
    observations = Prober(ESTIMATE, CONFIG, 34).observe(TwinSender(1, 200))
    few = [each for each in observations if each.name.startswith("run")]
    spoilt = [
        each._replace(figures=dict.fromkeys(each.figures, 1e4)) if each.split == "test" else each
        for each in few
    ]
    honest, other = calibrated_on(few), calibrated_on(spoilt)
    assert (honest.step, honest.physics) == (other.step, other.physics)
    assert honest.held_out_errors["tpot_pct"] < 10 < other.held_out_errors["tpot_pct"]


def test_short_prompts_leave_attention_estimated():
    observations = Prober(ESTIMATE, CONFIG, 34).observe(TwinSender(1))
    profile = calibrated_on([each for each in observations if each.name.startswith("decode")])
    assert profile.cost_basis["prefill_attention"] == "estimated"
    assert profile.step.prefill_pair_ms == pytest.approx(ESTIMATE.step.prefill_pair_ms, rel=0.5)
    assert "No run was held out" in profile.estimate.statement


def test_server_without_adapters_is_probed_on_the_base_model():
    config = replace(CONFIG, slots=0)
    observations = Prober(ESTIMATE, config, 0).observe(TwinSender(1))
    assert all(len(each.traffic.ranks) == 0 for each in observations)
    assert calibrated_on(observations).cost_basis["adapter"] == "estimated"
