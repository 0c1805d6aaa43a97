import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.toy import LLAMA, QWEN, toy_profile

from loratwin.core.errors import InputError
from loratwin.core.profile import load_profile, shipped_names
from loratwin.core.profile.engine import caches_prefixes

RELEASED = Path(__file__).parents[2] / "released" / "5a4ea1d" / "profile.json"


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


@pytest.mark.parametrize(
    ("device_gib", "server_args", "fits"),
    [
        (38, (), True),
        (24, (), False),
        (24, ("--kv-cache-dtype", "auto"), False),
        (24, ("--kv-cache-dtype", "fp8_e4m3"), True),
        (24, ("--kv_cache_dtype=fp8",), True),
        (16, ("--kv-cache-dtype", "fp8"), False),
    ],
)
def test_kv_cache_must_fit_the_device(tmp_path, device_gib, server_args, fits):
    path = tmp_path / "mine.json"
    changes = {"device_memory_gib": device_gib, "server_args": server_args}
    load_profile(LLAMA).model_copy(update=changes).save(path)  # 37.5 GiB of KV cache in 16 bits
    refusal = pytest.raises(InputError, match=r"mine.json: memory.kv_tokens_without_slots .* Corr")
    with nullcontext() if fits else refusal:
        load_profile(path)


@pytest.mark.parametrize(
    ("server_args", "is_on"),
    [
        ([], False),
        (["--no-enable-prefix-caching"], False),
        (["--no-enable-prefix-caching", "--enable-prefix-caching"], True),
    ],
)
def test_format_1_is_saved_in_the_newest_format(tmp_path, server_args, is_on):
    path = tmp_path / "old.json"
    path.write_text(json.dumps(json.loads(RELEASED.read_text()) | {"server_args": server_args}))
    profile = load_profile(path)
    assert (profile.engine.prefix_caching, profile.prefill_attention.is_measured) == (is_on, False)
    profile.save(path)
    assert json.loads(path.read_text())["format_version"] == 3
    assert load_profile(path) == profile


def test_profile_needs_no_calibration(tmp_path):
    path = tmp_path / "estimated.json"
    measured_keys = {"calibrated", "held_out_errors", "request_lengths"}
    path.write_text(toy_profile().model_dump_json(exclude=measured_keys))
    assert load_profile(path) == toy_profile().model_copy(update={"calibrated": None})


@pytest.mark.parametrize(
    ("words", "is_on"),
    [
        ("--enable-prompt-embeds --enable-lora", True),
        ("--no_enable_prefix_caching", False),
        ("--no-enable-prefix", False),
        ("--no-enable-prefix-caching --enable-prefix-caching", True),
    ],
)
def test_prefix_caching_follows_the_last_flag(words, is_on):
    assert caches_prefixes(words.split()) == is_on
