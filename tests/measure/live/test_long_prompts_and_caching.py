import json

import pytest

from loratwin.measure.live import ProfilingSettings, collect, plan_starts, start_plan
from loratwin.measure.live.launch import long_model_len
from loratwin.measure.live.models import MICRO


@pytest.fixture
def long_fake(fake, monkeypatch):
    effort = start_plan.effort_of(fake.settings())._replace(long_context_tokens=8192)
    monkeypatch.setitem(start_plan._EFFORTS, ("cpu", "quick"), effort)
    return fake


def test_long_prompts_are_measured_but_the_profile_keeps_the_usual_limit(long_fake):
    long_fake.measure()
    measured = collect(long_fake.settings(), long_fake.work)
    assert measured.steps.prefill_pairs.max() == 8128**2 / 2
    assert measured.testbed.engine.max_model_len == 1024 and measured.testbed.engine.prefix_caching
    assert measured.testbed.server_args[:2] == ("--max-model-len", "1024")


def test_start_without_room_for_long_prompts_is_measured_without_them(long_fake):
    long_fake.measure("no memory for long")
    measured = collect(long_fake.settings(), long_fake.work)
    assert long_fake.starts == 2
    assert list(measured.capacity.starts) == [True]
    assert measured.steps.prefill_tokens.max() <= 1024


@pytest.mark.parametrize(
    ("config", "server_args", "first_limit"),
    [
        ({}, [], 16384),
        ({"max_position_embeddings": 8192}, [], 8192),
        ({"max_position_embeddings": 2048}, [], None),
        ({"sliding_window": 4096}, [], None),
        ({"sliding_window": 4096, "use_sliding_window": False}, [], 16384),
        ({}, ["--max_model_len=2000"], None),
    ],
)
def test_only_the_first_start_gets_a_longer_limit(tmp_path, config, server_args, first_limit):
    (tmp_path / "config.json").write_text(json.dumps(MICRO | config))
    settings = ProfilingSettings(model=str(tmp_path), server_args=server_args, effort="thorough")
    limits = [long_model_len(settings, start) for start in plan_starts(settings)]
    assert limits == [first_limit] + [None] * 5


@pytest.mark.parametrize(
    ("words", "is_on"),
    [(["--enable-prefix-caching"], True), (["--no-enable-prefix-caching"], False)],
)
def test_cache_is_off_while_measuring_and_the_users_in_the_profile(fake, words, is_on):
    fake.measure(server_args=words)
    testbed = collect(fake.settings(server_args=words), fake.work).testbed
    given = [word for word in (fake.home / "arguments").read_text().split() if "-caching" in word]
    assert given[-1] == "--no-enable-prefix-caching"
    assert testbed.engine.prefix_caching == is_on
    assert [word for word in testbed.server_args if "-caching" in word] == words
