import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def memory(loratwin):
    def run(flags="", **changes):
        Path("config.json").write_text(json.dumps(CONFIG | changes))
        return loratwin(
            f"memory --model . --gpu-memory 63.43GiB --slots 64 --rank 16 --json {flags}"
        )

    return run


def test_most_slots_is_the_last_that_starts(loratwin):
    ask = f"memory --profile {LLAMA} --rank 32 --json --slots"
    most = loratwin(f"{ask} 1").json["max_slots"]
    assert [loratwin(f"{ask} {slots}").json["starts"] for slots in (most, most + 1)] == [
        True,
        False,
    ]


def test_estimate_from_the_shape_agrees_with_the_calibrated_profile(memory):
    figures = memory("--max-num-seqs 2048 --vllm-version 0.8.5").json
    assert figures["kv_tokens"] == pytest.approx(load_profile(LLAMA).kv_tokens(64, 16), rel=0.01)
    assert figures["is_estimate"]


def test_slot_is_the_sum_over_the_linear_layers(memory):
    values = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert memory("--vllm-version 0.35.0").json["slot_mib"] == 32 * values * 16 * 2 / 2**20


def test_smaller_kv_values_and_more_gpus_hold_more_tokens(memory):
    plain = memory().json["kv_tokens"]
    assert memory("--kv-dtype fp8").json["kv_tokens"] == pytest.approx(2 * plain, abs=32)
    assert 2.3 * plain < memory("--tensor-parallel 2").json["kv_tokens"] < 3 * plain


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("", {"model_type": "mixtral", "num_local_experts": 8}, "num_experts_per_tok"),
        ("", {"model_type": "falcon"}, "no LoRA for the family"),
        ("", {"quantization_config": {"bits": 4}}, "quantised"),
        ("--tensor-parallel 3", {}, "does not divide"),
        ("--gpu-memory 80", {}, "with its unit"),
        (f"--profile {LLAMA}", {}, "--profile alone"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(memory, flags, changes, message):
    finished = memory(flags, **changes)
    assert finished.code == 2 and message in finished.err


class Hub(BaseHTTPRequestHandler):
    """Has one model, which is gated."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        is_known = self.path == "/owner/model/resolve/main/config.json"
        is_allowed = is_known and self.headers["Authorization"] == "Bearer saved"
        body = json.dumps(CONFIG).encode()
        is_absent = self.path.endswith("/hf_quant_config.json")
        self.send_response(200 if is_allowed else 404 if is_absent else 401)
        if is_absent:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"abc"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    """Runs in a new process, since huggingface_hub reads its variables as it is imported."""
    (tmp_path / "hf").mkdir()
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def run(model, **variables):
            server.asked = []
            endpoint = f"http://127.0.0.1:{server.server_port}"
            variables |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf")}
            flags = f"memory --model {model} --gpu-memory 63.43GiB --slots 64 --rank 16 --json"
            command = [sys.executable, "-m", "loratwin", *flags.split()]
            done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True)
            return done, server.asked

        yield run
        server.shutdown()


def test_hub_id_is_fetched_with_the_saved_login_and_then_works_offline(memory, hub, tmp_path):
    refused, _ = hub("owner/model")
    assert refused.returncode == 2 and b"Traceback" not in refused.stderr
    assert b"Cannot fetch owner/model" in refused.stderr

    (tmp_path / "hf" / "token").write_text("saved")
    fetched, _ = hub("owner/model")
    assert json.loads(fetched.stdout) == memory().json
    cached, asked = hub("owner/model", HF_HUB_OFFLINE="1")
    assert (cached.stdout, asked) == (fetched.stdout, [])


@pytest.mark.parametrize("model", ["hf/absent", "absent/config.json", "absent"])
def test_mistyped_path_does_not_go_to_the_hub(hub, model):
    done, asked = hub(model)
    assert (done.returncode, asked) == (2, [])
