"""A plan's own files start two real CPU servers and the real LiteLLM proxy before them."""

import json
import os
import re
import secrets
import threading
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from support.ports import free_ports
from support.real_server import answers, micro_server, running

from loratwin import Slo, estimate_profile, make_plan, read_traffic, save_plan
from loratwin.measure import Measurements
from loratwin.measure.calibrate.calibration import fit_profile
from loratwin.plan.deploy import deploy_files

pytestmark = pytest.mark.litellm
ROOT = Path(__file__).parents[2]
LITELLM = ROOT / ".venv-litellm" / "bin" / "litellm"
NAMES = ["busy one", "1e3", "it's, a=b", "café"]
REQUESTS = 80
KEY = f"sk-{secrets.token_hex(32)}"


def write_tokenizer(folder, words):
    """LiteLLM passes on prompts only as text."""
    vocabulary = {f"w{number}": number for number in range(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def port_that_answers(url, name):
    body = {"model": name, "prompt": "w1 w2 w3", "max_tokens": 2, "ignore_eos": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as answer:
        assert json.load(answer)["usage"]["completion_tokens"] == 2
        return int(re.search(r":(\d+)", answer.headers["x-litellm-model-api-base"])[1])


@pytest.mark.parametrize("layout", ["placement", "pool"])
def test_requests_through_the_proxy_reach_the_planned_servers(tmp_path, layout):
    _, variables, model, weights = micro_server(tmp_path)
    rates, table = tmp_path / "rates.csv", tmp_path / "adapters.csv"
    rows = [f'"{name}",{0.5 if name == NAMES[0] else 0.02}\n' for name in NAMES]
    rates.write_text("adapter,rate\n" + "".join(rows))
    table.write_text("adapter,rank,path\n" + "".join(f'"{n}",8,{weights}\n' for n in NAMES))
    profile = fit_profile(Measurements.load(ROOT / "resources" / "cpu-micro-llama"))
    profile = profile.with_changes(model={"name": str(model)})
    log = read_traffic(rates, profile, table)
    plan = make_plan(profile, log, Slo(60_000, 1000), gpus=2, layout=layout, router="weights")
    out = save_plan(plan, profile, log, tmp_path / "plan")
    assert len(plan.gpus) == 2

    port, served = free_ports(3), tmp_path / "served.log"
    config, proxy = out / "litellm.yaml", f"http://127.0.0.1:{port + 2}"
    config.write_text(re.sub(r":800(\d)/", lambda n: f":{port + int(n[1])}/", config.read_text()))
    # The testbed's model is only a shape, so it has no weights to load.
    write_tokenizer(model, profile.model.vocab_size)
    variables |= {
        "FIRST_PORT": str(port),
        "SERVE_ARGS": "--load-format dummy",
    }
    with (
        running(
            ["sh", out / "serve.sh"],
            variables,
            served,
            lambda: served.read_text().count("models are warm") == 2,
        ),
        running(
            [LITELLM, "--config", config, "--host", "127.0.0.1", "--port", str(port + 2)],
            os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY},
            tmp_path / "proxy.log",
            lambda: answers(f"{proxy}/health/liveliness"),
        ),
    ):
        names = [log.names[number] for number in log.requests.adapter[:REQUESTS]] + NAMES
        answered = Counter((name, port_that_answers(proxy, name) - port) for name in names)

    planned = {
        (name, number): weight
        for number, gpu in enumerate(plan.gpus)
        for name, weight in zip(gpu.adapters, gpu.weights, strict=True)
    }
    print(answered, planned)
    assert answered.keys() <= planned.keys()
    for number in range(2):
        share = answered[NAMES[0], number] / names.count(NAMES[0])
        assert share == pytest.approx(planned[NAMES[0], number], abs=0.25)


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((body["model"], self.headers["X-Vllm-Priority"]))
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
        choices = [{"index": 0, "text": "w", "finish_reason": "length"}]
        answer = {"id": "1", "object": "text_completion", "created": 1, "model": body["model"]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer | {"choices": choices, "usage": usage}).encode())


def test_router_of_the_manifests_reads_all_its_parts_and_sends_each_priority(tmp_path):
    rows = [f"t{n},0.001,{'free' if n % 2 else 'paid'}\n" for n in range(700)]
    (tmp_path / "rates.csv").write_text("".join(["adapter,rate,tier\n", *rows]))
    profile = estimate_profile("h100-sxm", "llama-3.1-8b")
    plan = make_plan(
        profile, read_traffic(tmp_path / "rates.csv", profile), tiers={"paid": Slo(900)}
    )
    gpus = [gpu.model_copy(update={"by_priority": True}) for gpu in plan.gpus]
    manifests = deploy_files(plan.model_copy(update={"gpus": gpus}), profile)["kubernetes.yaml"]
    maps = [each["data"] for each in yaml.safe_load_all(manifests) if each["kind"] == "ConfigMap"]
    assert len(maps) > 1
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.seen, port = [], free_ports(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for ((name, text),) in map(dict.items, maps):
            (tmp_path / name).write_text(
                re.sub(r"//[\w-]+:8000", f"//127.0.0.1:{server.server_port}", text)
            )
        proxy = f"http://127.0.0.1:{port}"
        with running(
            [
                LITELLM,
                "--config",
                tmp_path / "config.yaml",
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ],
            os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY},
            tmp_path / "proxy.log",
            lambda: answers(f"{proxy}/health/liveliness"),
        ):
            for name in ("t0", "t1", "t98", "t99"):  # the last two are in the last part
                port_that_answers(proxy, name)
        server.shutdown()
    assert server.seen == [("t0", "-1"), ("t1", "0"), ("t98", "-1"), ("t99", "0")]
