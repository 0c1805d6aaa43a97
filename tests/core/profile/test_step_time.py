import numpy as np
import pytest
from support.toy import LLAMA

from loratwin.core.profile import StepShape, load_profile
from loratwin.core.profile.step_time import prefill_pairs

UNMEASURED = load_profile(LLAMA)
MEASURED = UNMEASURED.with_changes(step={"prefill_pair_ms": 1e-6})


def attention_ms(profile, prompt_tokens):
    shape = StepShape(0, 0, 0, prompt_tokens)
    pairs = profile.prompt_pairs(prompt_tokens)
    return profile.step_ms(shape._replace(prefill_pairs=pairs)) - profile.step_ms(shape)


def test_measured_attention_counts_from_the_first_token():
    assert attention_ms(MEASURED, 2000) == pytest.approx(2)


def test_unmeasured_attention_comes_from_the_shape_beyond_short_contexts():
    assert attention_ms(UNMEASURED, 2000) == 0
    # Llama-3.1-8B does a token's arithmetic in 26,624 pairs.
    as_tokens = 100_000**2 / 2 / 26_624
    expected_ms = as_tokens * UNMEASURED.step.prefill_token_ms
    assert attention_ms(UNMEASURED, 102_048) == pytest.approx(expected_ms)


def test_pairs_of_the_longest_prompts_do_not_overflow():
    assert MEASURED.prompt_pairs(np.array([2**20], np.int32)) == [2**39]


@pytest.mark.parametrize("profile", [UNMEASURED, MEASURED], ids=["unmeasured", "measured"])
@pytest.mark.parametrize("slots", [0, 1, 64])
@pytest.mark.parametrize("chunk", [64, 512, 2048])
def test_no_chunking_beats_the_lower_bound(profile, slots, chunk):
    prompt = 65_536
    done = np.arange(0, prompt, chunk)
    pairs = prefill_pairs(done, chunk, profile.prefill_attention.free_tokens)
    steps = StepShape(slots, 8, 0, chunk, adapters=min(slots, 1), prefill_pairs=pairs)
    whole = StepShape(slots, 8, 0, prompt, prefill_pairs=profile.prompt_pairs(prompt))
    share = profile.least_ms(whole) / profile.step_ms(steps).sum()
    assert (0.8 if chunk == 2048 else 0) < share <= 1
