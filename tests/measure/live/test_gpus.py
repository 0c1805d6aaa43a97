import pytest
from workflow.fake_gpu import use_fake_gpus

from loratwin.measure.live import gpus, visible_gpus


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    use_fake_gpus(monkeypatch, tmp_path, gpus=[{"memory_mib": 81920}] * 2)


def test_no_gpu_is_visible_without_a_driver(tmp_path, monkeypatch):
    use_fake_gpus(monkeypatch, tmp_path, driver=None)
    assert visible_gpus() == []


def test_gpu_that_does_not_answer_hides_no_other(tmp_path, monkeypatch):
    use_fake_gpus(monkeypatch, tmp_path, gpus=[None, {}])
    assert [gpu.number for gpu in visible_gpus()] == [1]


def test_gpu_without_memory_of_its_own_has_the_hosts(tmp_path, monkeypatch):
    use_fake_gpus(monkeypatch, tmp_path, gpus=[{"memory_mib": None}])
    (gpu,) = visible_gpus()
    assert (gpu.memory_gib, gpus.free_gib(gpu)) == (gpus.usable_devices(0)[0].memory_gib, None)


@pytest.mark.parametrize(
    ("allowed", "numbers"), [("1,0", [1, 0]), ("GPU-1", [1]), ("", []), ("-1", []), ("0,7,1", [0])]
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
