import json

import pytest
from support.toy import toy_profile

from loratwin.core.profile import load_profile
from loratwin.core.profile.versions import CHECKED_VERSIONS, scheduler_behaviour, version_warning


@pytest.mark.parametrize(
    ("version", "nearest"),
    [
        *zip(CHECKED_VERSIONS, CHECKED_VERSIONS, strict=True),
        ("0.8.5.post1", "0.8.5"),
        ("0.10.2", "0.8.5"),
        ("0.33.0", "0.32.0"),
        ("0.34.0rc1", "0.35.0"),
        ("0.36.0+cu130", "0.36.0"),
    ],
)
def test_version_between_checked_ones_follows_the_nearest_without_a_warning(version, nearest):
    assert scheduler_behaviour(version) == scheduler_behaviour(nearest)
    assert version_warning(version) is None


@pytest.mark.parametrize(
    ("version", "nearest"), [("0.7.3", "0.8.5"), ("1.0.0", "0.36.0"), ("dev", "0.36.0")]
)
def test_version_beyond_the_checked_ones_follows_the_nearest_and_says_so(version, nearest):
    assert scheduler_behaviour(version) == scheduler_behaviour(nearest)
    assert f"It follows {nearest}" in version_warning(version)


def test_profile_gets_its_versions_behaviour_unless_it_states_its_own(tmp_path):
    fields = toy_profile(vllm_version="0.35.0", reserve_whole_sequence=False).model_dump()
    del fields["engine"]["finishing_holds_slot"]
    (tmp_path / "toy.json").write_text(json.dumps(fields))
    engine = load_profile(tmp_path / "toy.json").engine
    assert (engine.reserve_whole_sequence, engine.finishing_holds_slot) == (False, True)


def test_loading_an_unchecked_version_warns_once(tmp_path, capsys):
    toy_profile(vllm_version="0.41.7").save(tmp_path / "toy.json")
    for _ in range(2):
        load_profile(tmp_path / "toy.json")
    assert capsys.readouterr().err.count("vLLM 0.41.7") == 1
