import numpy as np
import pytest
from support.toy import LLAMA, toy_profile

from loratwin import InputError, Replay, ServerConfig, estimate_profile, load_profile, simulate
from loratwin.core.profile import CalibratedRange
from loratwin.core.profile.margin import margin_of

ESTIMATE = estimate_profile("h100-sxm", "llama-3.1-8b")


def slower(profile, has_lora=True):
    return margin_of(profile, has_lora).slower


@pytest.mark.parametrize("profile", [ESTIMATE, load_profile(LLAMA)], ids=lambda each: each.name)
def test_slowed_server_takes_that_much_longer_for_everything(profile):
    generator, count = np.random.default_rng(0), 60
    lengths = generator.integers(2, 3000, count), generator.integers(2, 50, count)
    traffic = Replay([0] * count, generator.integers(12, size=count), *lengths, [16] * 12)
    before, after = (
        simulate(each, traffic, ServerConfig(4, 6)) for each in (profile, profile.slowed(0.3))
    )
    assert before.disk_loads > 0 and after.kv_tokens == before.kv_tokens
    assert after.requests["e2e_ms"] == pytest.approx(1.3 * before.requests["e2e_ms"], rel=1e-4)


def test_margin_is_wider_where_no_like_run_exists():
    assert slower(estimate_profile("h100-pcie", "llama-3.1-8b")) > slower(ESTIMATE) > 0.1
    split = estimate_profile("h100-sxm", "llama-3.1-8b", tensor_parallel=2)
    assert slower(split) > slower(split, has_lora=False) == slower(ESTIMATE)
    assert "LoRA with tensor parallelism" in margin_of(split, True).basis


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({"tpot_pct": 4, "throughput_pct": 1}, 0.08),
        ({"tpot_pct": 4, "throughput_pct": 30}, 0.6),
        ({"tpot_pct": 0.1}, 0.05),
        ({}, 0.25),
    ],
)
def test_measured_profile_has_twice_its_held_out_error(errors, expected):
    assert slower(toy_profile().model_copy(update={"held_out_errors": errors})) == expected


def test_calibrating_narrows_the_margin_only_for_what_it_checked():
    def calibrated(adapters, errors):
        known = CalibratedRange(max_adapters=adapters, max_slots=8, max_rank=8, max_rate_per_s=9)
        return ESTIMATE.model_copy(update={"calibrated": known, "held_out_errors": errors})

    assert slower(calibrated(8, {"tpot_pct": 3})) == 0.06
    assert slower(calibrated(0, {"tpot_pct": 3}), has_lora=False) == 0.06
    assert slower(calibrated(0, {"tpot_pct": 3})) == slower(calibrated(8, {})) == slower(ESTIMATE)


@pytest.mark.parametrize("share", [-0.1, 11, float("nan")])
def test_impossible_margin_is_refused(share):
    with pytest.raises(InputError, match="--slower"):
        margin_of(ESTIMATE, True, share)
