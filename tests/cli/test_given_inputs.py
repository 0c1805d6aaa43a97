"""The traffic, the adapters and the benchmarks that are planned are those that were given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.faults import FAULTS, H, L, P, Q, is_refused

from loratwin import ServerConfig, load_plan, load_profile
from loratwin.measure.live.client import Client, calls_of
from loratwin.measure.observe.summaries import read_summaries
from loratwin.plan.requests_file import load_requests


@pytest.fixture(autouse=True)
def files(loratwin):
    for kind in ("traffic", "adapters", "benchmarks"):
        shutil.copytree(FAULTS / kind, ".", dirs_exist_ok=True)


def test_plan_from_cached_tokens_holds_for_the_true_conversations(loratwin):
    plan = loratwin(f"plan chat-cached-tokens.csv.gz {L} --slower 0% --json").json
    assert loratwin("check chat-true-prefixes.csv.gz --plan plan").code == 0
    chosen = f"plan chat-cached-tokens.csv.gz {L} --slower 0% --json --cached-tokens system-prompt"
    assert len(loratwin(chosen).json["gpus"]) < len(plan["gpus"])
    assert loratwin("check chat-cached-tokens.csv.gz --plan plan").code == 1


def test_replay_sends_the_prefixes_that_were_simulated(loratwin):
    assert loratwin(f"plan replay-prefixes.csv.gz {H}").code == 0
    plan = load_plan("plan/plan.json")
    traffic = load_requests(plan, Path("plan/requests.parquet"), 0, 20)
    client, calls = Client("", 1), calls_of(traffic, [*plan.gpus[0].adapters, "base"])
    first, second = (json.loads(client._body(call))["prompt"] for call in calls[:2])
    assert first[:6000] == second[:6000] and first[6000:6006] != second[6000:6006]
    assert [len(first), len(second)] == traffic.requests.prompt_tokens[:2].tolist()


@pytest.mark.parametrize("column", ["pod", "where"])
def test_each_pod_is_calibrated_as_a_server_of_its_own(loratwin, column):
    pd.read_csv("three-pods.csv.gz").rename(columns={"pod": column}).to_csv("3.csv", index=False)
    finished = loratwin(f"calibrate 3.csv {H} --slots 16 --out three")
    if column == "where":
        assert is_refused(finished, "--columns instance=where")
        return
    assert loratwin(f"calibrate one-pod.csv.gz {H} --slots 16 --out one").code == finished.code == 0
    plans = (
        loratwin(f"plan pods-next.csv.gz --profile {name}/profile.json --json").json
        for name in ("one", "three")
    )
    assert [len(plan["gpus"]) for plan in plans] == [2, 2]


def test_users_own_status_column_is_kept(loratwin):
    rows = loratwin("simulate --cases cases-own-status.csv --json").json
    assert [(row["given_status"], row["status"]) for row in rows] == [("mine", "ok"), ("NA", "ok")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"rates-a.csv --adapters unknown-tensor {Q}", ["unembed_tokens"]),
        (f"rates-mlp.csv --adapters mlp-only {Q} --lora-target-modules qkv_proj", ["no effect"]),
        (f"relative-paths/l.csv --adapters relative-paths/ad.csv {H}", ["a000", "use_dora"]),
    ],
)
def test_adapter_that_vllm_would_refuse_or_ignore_is_refused(loratwin, arguments, words):
    assert is_refused(loratwin(f"plan {arguments}"), *words)


def save_adapter(tensors):
    header = json.dumps({name: {"shape": size} for name, size in tensors.items()}).encode()
    Path("own/a").mkdir(parents=True)
    Path("own/a/adapter_config.json").write_text('{"r": 8}')
    Path("own/a/adapter_model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    ("tensor", "size", "word"),
    [
        ("model.layers.0.self_attn.qkv_proj.lora_A.weight", [8, 4096], "refuses"),
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", [4096], "refuses"),
        ("model.layers.40.self_attn.q_proj.lora_A.weight", [8, 4096], "32 layers"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", [8, 2048], "width"),
        ("model.layers.0.mlp.experts.0.up_proj.lora_A.weight", [8, 4096], "refuses"),
        ("base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", [8, 4096], "no effect"),
    ],
)
def test_tensors_are_held_against_the_model(loratwin, tensor, size, word):
    save_adapter({f"base_model.model.{tensor}": size})
    assert is_refused(loratwin(f"plan rates-a.csv --adapters own {H}"), word)


def test_rank_is_that_of_the_tensors_if_the_config_says_less(loratwin):
    save_adapter({"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": [64, 4096]})
    assert loratwin(f"plan rates-a.csv --adapters own {H} --json").json["adapters"][0]["rank"] == 64


def test_adapter_of_the_embeddings_gets_its_flag_and_its_memory(loratwin):
    flag = "--enable-lora-embedding-modules"
    with_flag = loratwin(f"plan rates-a.csv --adapters embeddings {H} --json").json["gpus"][0]
    assert (
        flag in Path("plan/serve.sh").read_text()
        and flag in Path("plan/kubernetes.yaml").read_text()
    )
    assert loratwin(f"estimate {H} --out bare.json").code == 0
    slots, bare = with_flag["max_loras"], load_profile("bare.json")
    lost_bytes = (bare.kv_tokens(slots, 16) - with_flag["kv_tokens"]) * bare.kv_bytes_per_token
    assert lost_bytes == pytest.approx(slots * 16 * 2 * 2 * (128256 + 4096), abs=64 * 2**17)
    assert load_profile("plan/profile.json").kv_tokens(100, 16) < bare.kv_tokens(100, 16) - 6000
    assert loratwin("check rates-a.csv --adapters embeddings --plan plan").code == 0
    check = f"check rates-a.csv --adapters embeddings {H} --serve".split()
    assert is_refused(loratwin([*check, "vllm serve --enable-lora"]), flag)
    assert loratwin([*check, f"vllm serve --enable-lora {flag}"]).code == 0
    assert loratwin(f"plan rates-a.csv --adapters embeddings {H} --vllm-version 0.32.0").code == 0
    assert flag not in Path("plan/serve.sh").read_text()


def test_paths_start_at_the_tables_folder_or_at_home_and_hub_ids_stay(loratwin):
    Path("relative-paths/loras/a000/adapter_config.json").write_text('{"r": 64}')
    plan = loratwin(f"plan relative-paths/l.csv --adapters relative-paths/ad.csv {H} --json").json
    assert [(each["path"], each["rank"]) for each in plan["adapters"]] == [
        (str(Path("relative-paths/loras/a000").absolute()), 64),
        (str(Path.home() / "loras/b"), 16),
        ("org/hub-lora", 16),
    ]


def test_aiperf_is_read_as_its_profiling_phase(loratwin):
    (summary,) = read_summaries(Path("aiperf/profile_export_aiperf.json"))
    assert (summary.completed, summary.request_rate, summary.models) == (120, 10, ["a", "b", "c"])
    assert loratwin(f"calibrate aiperf {H} --slots 4").code == 0
    for path in ("aiperf", "aiperf/profile_export.jsonl"):
        out = loratwin(f"plan {path} {H}").out
        assert "120 requests" in out and "10 of a benchmark's warm-up" in out


def test_ramp_is_replayed_as_a_ramp():
    (summary,) = read_summaries(Path("vllm-ramp.json"))
    run = summary.observation("ramp", ServerConfig(0), 0)
    gaps_s = np.diff(run.traffic.requests.arrival_s)
    assert (
        gaps_s.sum() == pytest.approx(7.3, rel=0.25) and gaps_s[:30].sum() > 2 * gaps_s[-30:].sum()
    )
    assert "output_tok_s" not in run.figures


def test_guidellms_other_reports_are_skipped(loratwin):
    rows = [
        {"request_start_time": 1.79e9 + n, "prompt_tokens": 99, "output_tokens": 9}
        for n in range(50)
    ]
    Path("guide").mkdir()
    Path("guide/benchmarks.json").write_text(
        json.dumps({"benchmarks": [{"requests": {"successful": rows}}]})
    )
    for name in ("csv", "html", "yaml"):
        Path(f"guide/benchmarks.{name}").write_text("Run Info,Benchmark\n1,2\n")
    assert "50 requests" in loratwin(f"plan guide {H}").out


def test_recommend_keeps_the_latency_target_unless_the_papers_rule_is_asked_for(loratwin):
    asked = f"recommend {P} --rates 0.4,0.05,0.0125 --ranks 8,16,16 --json"
    assert loratwin(asked).json["p99_ttft_ms"] < 2000
    assert loratwin(f"{asked} --paper-rule --slower 0%").json["adapters"] == 160
