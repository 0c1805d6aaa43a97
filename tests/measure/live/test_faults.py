import signal
import socket
import subprocess
import sys
import time

import pytest
from support import fake_session
from support.fake_session import START

from loratwin.core.errors import InputError
from loratwin.measure.live import collect, vllm_process
from loratwin.measure.live.journal import read_result


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("waited for two minutes")


@pytest.mark.parametrize(
    ("fault", "limits", "message"),
    [
        ("never up", {"start_timeout_s": 3}, "not up after 3 s.*Still loading"),
        ("gpu in use", {}, "ended with status 1.*Free memory on device"),
        ("broken stream", {}, "stream ended short"),
        ("refuses", {}, "answered 500"),
    ],
)
def test_failure_is_explained_and_leaves_nothing_running(fake, fault, limits, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        fake.measure(fault, **limits)
    assert not fake.survivors
    assert not (fake.work / f"{START}.json").exists()


def test_rerun_after_a_death_measures_only_what_is_missing(fake):
    with pytest.raises(InputError, match="The engine fell over"):
        fake.measure("dies")
    assert not fake.survivors
    kept = [*fake.work.rglob("run0.json"), *fake.work.rglob("decode.json")]
    written = [path.stat().st_mtime_ns for path in kept]
    fake.measure()
    fake.measure(name="renamed", start_timeout_s=99)
    assert len(kept) == 2
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert fake.starts == 2
    assert list(collect(fake.settings(), fake.work).runs.split) == ["fit", "test"]


def test_refusal_for_memory_is_a_result_until_the_settings_change(fake):
    fake.measure("no memory")
    fake.measure("no memory")
    result = read_result(fake.work / f"{START}.json")
    assert fake.starts == 1
    assert result["capacity"] == [{"slots": 2, "max_rank": 32, "starts": False, "kv_tokens": None}]
    assert [run["status"] for run in result["runs"]] == ["no_memory"]
    with pytest.raises(InputError, match="ran out of memory"):
        collect(fake.settings(), fake.work)
    with pytest.raises(InputError, match="other settings"):
        collect(fake.settings(server_args=["--seed=1"]), fake.work)
    fake.measure("no memory", server_args=["--seed=1"])
    assert fake.starts == 2


def test_memory_running_out_mid_run_keeps_the_earlier_runs(fake):
    fake.measure("memory mid-run")
    runs = collect(fake.settings(), fake.work).runs
    assert list(runs.status == "no_memory") == [False, True]


def test_taken_port_is_given_up_for_another(fake, monkeypatch):
    with socket.create_server((vllm_process.HOST, 0)) as other:
        ports = iter([other.getsockname()[1], vllm_process.free_port()])
        monkeypatch.setattr(vllm_process, "free_port", lambda: next(ports))
        fake.measure()
    assert fake.starts == 2
    assert not fake.survivors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_server_and_its_children_end_with_the_profiler(fake, number):
    with subprocess.Popen(
        [sys.executable, fake_session.__file__, fake.home],
        stderr=subprocess.DEVNULL,
        # A shell's background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as profiler:
        wait_for(lambda: (fake.home / "hanging").exists() or profiler.poll() is not None)
        assert len(fake.survivors) == 2
        profiler.send_signal(number)
    if number == signal.SIGKILL:
        wait_for(lambda: not fake.survivors)
    assert not fake.survivors
