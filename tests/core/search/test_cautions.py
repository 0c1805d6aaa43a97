import numpy as np
import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.search.cautions import outside_calibration, unmeasured_attention

PROFILE = load_profile(LLAMA)


@pytest.mark.parametrize(
    ("long_prompts", "warns"),
    [([], False), ([2100], False), ([3000] * 200, True), ([100_000], True)],
)
def test_tail_of_long_prompts_is_pointed_out_whatever_the_mean(long_prompts, warns):
    prompt_tokens = np.array([200] * 10_000 + long_prompts, np.int32)
    assert bool(unmeasured_attention(PROFILE, prompt_tokens)) == warns


def test_profile_that_measured_attention_has_nothing_to_say():
    measured = PROFILE.with_changes(step={"prefill_pair_ms": 1e-6})
    assert unmeasured_attention(measured, np.array([100_000])) == []


def test_uncalibrated_profile_claims_no_range():
    (warning,) = outside_calibration(PROFILE.model_copy(update={"calibrated": None}), 1, 1, 8, 1)
    assert "not calibrated" in warning
