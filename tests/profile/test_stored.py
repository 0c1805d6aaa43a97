import json

import pytest
from support.toy import LLAMA, QWEN, toy_profile

from loratwin.errors import InputError
from loratwin.profile import load_profile, shipped_names


def test_both_testbeds_ship_with_their_held_out_errors():
    assert {LLAMA, QWEN} <= set(shipped_names())
    assert all("throughput_pct" in load_profile(name).held_out_errors for name in shipped_names())


def test_saved_profile_opens_whole_even_with_a_bom(tmp_path):
    path = tmp_path / "toy.json"
    toy_profile().save(path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert load_profile(path) == toy_profile()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade loratwin"),
        ({"colour": "red"}, "colour: unknown key"),
        ({"step": {"base_ms": float("nan")}}, "step.base_ms"),
        ({"step": {"base_ms": 1, "slot_ms": -1}}, "step.slot_ms"),
    ],
)
def test_bad_profile_is_refused_by_key(tmp_path, change, message):
    path = tmp_path / "toy.json"
    path.write_text(json.dumps(toy_profile().model_dump() | change))
    with pytest.raises(InputError, match=message):
        load_profile(path)
