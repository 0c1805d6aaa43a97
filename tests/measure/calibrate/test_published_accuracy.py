import pandas as pd
import pytest

from loratwin.core.profile import load_profile
from loratwin.measure.calibrate import held_out_errors, validate

TARGETS_PCT = {
    "throughput_pct": 1.5,
    "starved_throughput_pct": 4,
    "tpot_pct": 6,
    "ttft_pct": 20,
    "kv_capacity_pct": 1,
    "wrong_verdict_pct": 1,
}


def test_shipped_profiles_meet_the_targets_and_state_their_true_errors(published):
    runs = {name: validate(load_profile(name), published[name], ("test",)) for name in published}
    for name, validation in runs.items():
        stated = load_profile(name).held_out_errors
        assert held_out_errors(validation) == pytest.approx(stated, rel=0.1, abs=0.1)
    errors = held_out_errors(pd.concat(runs.values(), ignore_index=True))
    assert {key: errors[key] for key in TARGETS_PCT if errors[key] > TARGETS_PCT[key]} == {}
