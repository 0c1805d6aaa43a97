"""The real CPU server of vLLM, with a model that is only a shape."""

import os
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from loratwin.measure.environments import cpu_server_unavailable
from loratwin.measure.live import ProfilingSettings, launch
from loratwin.measure.live.vllm_process import free_port


def micro_server(folder):
    """The executable, its variables, the model's folder and that of an adapter of rank 8."""
    if reason := cpu_server_unavailable():
        pytest.skip(reason)
    settings = ProfilingSettings(model="micro", device="cpu", ranks=(8,))
    vllm = launch.find_vllm(settings)
    variables = launch.server_environment(settings, vllm, [])
    model = launch.prepare_model(settings, folder)
    adapters = launch.prepare_adapters(settings, folder, model, vllm, variables)
    return vllm, variables, model, adapters / "rank8"


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


@contextmanager
def running(words, variables, log, is_ready):
    with log.open("w") as stream:
        process = subprocess.Popen(
            words, env=variables, stdout=stream, stderr=stream, start_new_session=True
        )
    try:
        deadline_s = time.monotonic() + 900
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline_s, log.read_text()[-3000:]
            time.sleep(1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serving(words, variables, log):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running([*words, "--port", str(port)], variables, log, lambda: answers(f"{url}/health")):
        yield url
