import pytest

from loratwin.measure.live import gpus, visible_gpus


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-aa, 81920, H100'\necho '1, GPU-bb, 81920, H100'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus.tempfile, "tempdir", str(tmp_path))


def test_no_gpu_is_visible_without_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == []


@pytest.mark.parametrize(
    ("allowed", "numbers"), [("1,0", [1, 0]), ("GPU-b", [1]), ("", []), ("-1", []), ("0,7,1", [0])]
)
def test_cuda_visible_devices_is_honoured(two_gpus, monkeypatch, allowed, numbers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert [(gpu.number, gpu.memory_gib) for gpu in visible_gpus()] == [(n, 80) for n in numbers]


def test_jobs_get_different_gpus_or_wait(two_gpus, monkeypatch):
    def give_up(_):
        raise TimeoutError

    both = visible_gpus()
    monkeypatch.setattr(gpus, "time", type("Clock", (), {"sleep": give_up}))
    with gpus.claimed(both, 1) as first:
        with pytest.raises(TimeoutError), gpus.claimed(both, 2):
            pass
        with gpus.claimed(both, 1) as second:
            assert first.devices + second.devices == both
