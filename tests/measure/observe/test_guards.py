"""`loratwin profile --url` against made-up servers on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from loratwin import InputError, estimate_profile, load_profile
from loratwin.measure.live.client import Call, Client
from loratwin.measure.live.endpoint import Endpoint
from loratwin.measure.live.vllm_process import ServerFault, free_port
from loratwin.measure.observe import running_server as running
from loratwin.measure.observe.running_server import RunningServer

KEY = "secret-of-the-test"
MODELS = [{"id": "base", "max_model_len": 4096}, *({"id": n, "parent": "base"} for n in "abc")]
METRICS = """\
process_start_time_seconds {started}
vllm:generation_tokens_total{{engine="0"}} {tokens}
vllm:num_requests_running{{engine="0"}} {running}
vllm:lora_requests_info{{max_lora="2",running_lora_adapters="a,b"}} 1.7e9
vllm:cache_config_info{{block_size="16",num_gpu_blocks="9000",enable_prefix_caching="False",\
cache_dtype="auto",gpu_memory_utilization="0.9",num_gpu_blocks_override="None"}} 1.0
"""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, text, status=200):
        state = self.server.state
        state.paths.append(self.path)
        if state.key and self.headers["Authorization"] != f"Bearer {state.key}":
            status = 401
        self.send_response(state.status or status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        state = self.server.state
        state.started += state.is_balanced
        pages = {
            "/v1/models": json.dumps({"data": MODELS}),
            "/version": '{"version": "0.32.0"}',
            "/metrics": METRICS.format(**vars(state)),
        } | state.pages
        self.answer(pages.get(self.path, ""), 200 if self.path in pages else 404)

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        time.sleep(0.01)
        self.answer("data: {}\n\n")
        time.sleep(0.004 * (count - 1))
        with self.server.lock:
            self.server.state.tokens += count
        self.wfile.write(b'data: {"completion_tokens": %d}\n\ndata: [DONE]\n\n' % count)


class Server(ThreadingHTTPServer):
    request_queue_size, lock = 512, threading.Lock()

    def handle_error(self, *_):
        pass  # a client that was stopped


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(running, "_LOOK_EVERY_S", 0)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.state = SimpleNamespace(
            url=f"http://127.0.0.1:{server.server_port}", paths=[], pages={}, status=0, key="",
            started=1, tokens=0, running=0, is_balanced=False,
        )  # fmt: skip
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.state
        server.shutdown()


def profiling(mock, out, *words):
    flags = f"profile --url {mock.url}/v1 --gpu-type h100-sxm --model llama-3.1-8b --out {out}"
    return subprocess.Popen(
        [sys.executable, "-m", "loratwin", *flags.split(), *words],
        env=os.environ | {"VLLM_API_KEY": KEY},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_profile_has_what_the_server_tells_and_never_the_key(mock, tmp_path):
    mock.key = KEY
    process = profiling(mock, tmp_path, "--duration", "20s")
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "at most 20 s" in out.splitlines()[1] and "16 is assumed" in err
    profile = load_profile(tmp_path / "profile.json")
    engine = profile.engine
    assert (engine.vllm_version, engine.max_model_len, engine.prefix_caching) == (
        "0.32.0",
        4096,
        False,
    )
    assert (profile.kv_tokens(2, 16), profile.calibrated.max_slots) == (144_000, 2)
    assert profile.kv_tokens(64, 16) < 144_000
    assert "slot misses" in (tmp_path / "observations.csv").read_text()
    assert KEY not in out + err + "".join(path.read_text() for path in tmp_path.iterdir())


def test_tokens_a_step_are_those_of_the_servers_own_traffic(mock):
    def speculating(accepted):
        counts = f"vllm:spec_decode_num_accepted_tokens_total {accepted}\n"
        mock.pages["/metrics"] = METRICS.format(**vars(mock)) + counts
        return RunningServer(Endpoint(mock.url), allows_traffic=False)

    estimate = estimate_profile("h100-sxm", "llama-3.1-8b", draft_model="ngram", draft_tokens=3)
    with pytest.raises(InputError, match="shows no speculative"):
        RunningServer(Endpoint(mock.url), False).own_tokens_per_step(estimate)
    with pytest.raises(InputError, match="Send it some first"):
        speculating(0).own_tokens_per_step(estimate)
    assert speculating(0).own_tokens_per_step(estimate.with_tokens_per_step(2)) == 2
    mock.tokens = 9000
    assert speculating(3000).own_tokens_per_step(estimate) == 1.5
    with pytest.raises(InputError, match="--draft-model"):
        speculating(3000).own_tokens_per_step(estimate.without_speculation())


def test_plan_sends_no_request(mock, tmp_path):
    out, _ = profiling(mock, tmp_path / "out", "--plan").communicate()
    assert "at most 8 min" in out and "/v1/completions" not in mock.paths
    assert not (tmp_path / "out").exists()


def test_ctrl_c_stops_it_and_writes_nothing(mock, tmp_path):
    process = profiling(mock, tmp_path / "out")
    while mock.tokens < 100:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode and "Traceback" not in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"key": KEY}, "Set VLLM_API_KEY"),
        ({"status": 302}, "redirects"),
        ({"status": 404}, "does not answer as vLLM"),
        ({"pages": {"/v1/models": "<html>"}}, "does not answer as vLLM"),
        ({"pages": {"/metrics": "<html> { oh"}}, "does not answer as vLLM"),
        ({"pages": {"/metrics": "up 1\n"}}, "--disable-log-stats"),
        ({"is_balanced": True}, "several replicas"),
        ({"running": 3}, "--allow-traffic"),
    ],
)
def test_unfit_server_gets_one_message_with_its_url(mock, state, message):
    vars(mock).update(state)
    with pytest.raises(InputError, match=message) as refusal:
        RunningServer(Endpoint(mock.url), allows_traffic=False)
    assert mock.url in str(refusal.value)
    assert not {"/elsewhere", "/v1/completions"} & set(mock.paths)


def test_server_that_is_down_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=f"No vLLM answers at {url}"):
        RunningServer(Endpoint(url), allows_traffic=False)


def test_requests_follow_no_redirect(mock):
    mock.status = 307
    with pytest.raises(ServerFault, match="307"):
        Client(mock.url, 10).send([Call("a", 1, 1)])
    assert mock.paths == ["/v1/completions"]


@pytest.mark.parametrize(
    ("counted", "message"), [(5000, "other traffic"), (500, "several replicas")]
)
def test_tokens_that_do_not_add_up_stop_the_probes(mock, counted, message):
    server = RunningServer(Endpoint(mock.url), allows_traffic=False)
    mock.tokens = counted
    with pytest.raises(InputError, match=message):
        server.account_for(1000)


def test_other_traffic_may_be_allowed(mock):
    mock.running = 3
    assert RunningServer(Endpoint(mock.url), allows_traffic=True).has_other_traffic


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1", "127.0.0.1:8000", "http://[", "http://h:x"]
)
def test_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="--url") as refusal:
        Endpoint(url)
    assert KEY not in str(refusal.value)
