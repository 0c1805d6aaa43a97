import pytest
from support.fake_session import FakeSession
from workflow.fake_gpu import use_fake_gpus

from loratwin.core.profile import load_profile
from loratwin.measure import Measurements
from loratwin.measure.calibrate.validation import describe_errors


def test_profile_prints_its_plan_and_writes_both_results(loratwin, tmp_path, monkeypatch):
    fake = FakeSession(tmp_path / "fake", monkeypatch)
    done = loratwin(f"profile --out out --device cpu --effort quick --vllm {fake.vllm} -- --seed 7")
    assert done.code == 0, done.err
    assert "Estimated time" in done.out
    assert "Held-out errors of measured" in done.err
    assert "--seed 7" in (fake.home / "arguments").read_text()
    assert load_profile("out/profile.json").server_args[-2:] == ("--seed", "7")
    assert list(Measurements.load("out/measurements").runs.seed) == [200, 201]


def test_plan_needs_no_gpu_and_writes_nothing(loratwin, tmp_path):
    assert "slots128-rank16" in loratwin("profile --out out --plan").out
    assert not (tmp_path / "out").exists()


def test_help_offers_a_hub_id_only_with_a_url(loratwin):
    text = " ".join(loratwin("profile --help").out.split())
    assert text.count("Hub id") == 1 and "With --url, also a Hub id" in text


def test_check_prints_what_it_saw_and_installs_nothing(loratwin, tmp_path, monkeypatch):
    use_fake_gpus(monkeypatch, tmp_path)
    done = loratwin("profile --check")
    assert done.code == 0, done.err
    assert "GPU: Fake GPU has compute capability 9.0." in done.out
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize("arguments", ["--check", "--out out"])
def test_node_too_small_for_the_last_start_is_refused_at_once(
    loratwin, tmp_path, monkeypatch, arguments
):
    use_fake_gpus(monkeypatch, tmp_path, host_gib=32)
    monkeypatch.setenv("LORATWIN_CACHE", str(tmp_path / "cache"))
    done = loratwin(f"profile --effort thorough {arguments}")
    assert done.code == 2
    assert "slots256-rank32 needs" in done.err
    assert not (tmp_path / "cache").exists()


def test_measuring_needs_a_folder_for_the_results(loratwin):
    done = loratwin("profile")
    assert (done.code, done.out) == (2, "")
    assert "Give --out" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs 1 NVIDIA GPU and sees 0"),
        ("--model nothing", "Unknown model"),
        ("--ranks 8,big", "ranks"),
        ("--device tpu", "device"),
        ("--device cpu --vllm nowhere", "not an executable"),
        ("-- --port 1", "sets --port itself"),
    ],
)
def test_bad_input_gets_one_line(loratwin, tmp_path, monkeypatch, arguments, message):
    use_fake_gpus(monkeypatch, tmp_path, gpus=[])
    done = loratwin(f"profile --out out {arguments}")
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert message in done.err


@pytest.mark.parametrize(
    ("errors", "warning"),
    [({"throughput_pct": 9}, "POOR"), ({}, "UNCHECKED"), ({"throughput_pct": 1}, None)],
)
def test_poor_or_missing_errors_are_announced(errors, warning):
    profile = load_profile("h100-64gb-qwen-2.5-7b").model_copy(update={"held_out_errors": errors})
    text = describe_errors(profile)
    assert warning in text if warning else "WARNING" not in text
