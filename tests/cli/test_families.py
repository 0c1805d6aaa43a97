"""The commands on window models, hybrids and servers that speculate."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support.faults import FAULTS, H, is_refused

from loratwin import load_profile

NGRAM = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
HYBRID = "--gpu-type h100-sxm --model qwen3.5-9b"
LINE = "vllm serve --enable-lora --max-loras 8 --max-lora-rank 32 --speculative-config"


@pytest.fixture(autouse=True)
def files(loratwin):
    shutil.copytree(FAULTS / "servers", ".", dirs_exist_ok=True)
    Path("light.csv").write_text("adapter,rank,rate\na,16,0.2\nb,16,0.1\n")


def test_later_requests_do_not_change_a_window_models_verdict(loratwin):
    server = "--gpu-type l40s --model window-model.json --max-model-len 16384 --slots 8 --rank 16"
    short, long = (json.loads(loratwin(f"check window-{n}.csv {server} --json").out) for n in "ab")
    assert short["verdict"] == long["verdict"]
    assert short["gpus"][0]["kv_tokens"] == long["gpus"][0]["kv_tokens"]
    assert short["timeline"][0]["p99_ttft_ms"] == pytest.approx(
        long["timeline"][0]["p99_ttft_ms"], rel=0.2
    )


def test_plan_deploys_its_draft_and_says_that_it_helps(loratwin):
    drafts = "--draft-model mtp --draft-tokens 3"
    assert is_refused(loratwin(f"plan light.csv {HYBRID} {drafts}"), "--tokens-per-step")
    finished = loratwin(f"plan light.csv {HYBRID} {drafts} --tokens-per-step 2.8")
    assert finished.code == 0 and "helps at this load" in finished.out
    plan = json.loads(Path("plan/plan.json").read_text())
    assert plan["without_speculation"]["mean_tpot_ms"] > 1.4 * plan["mean_tpot_ms"]
    texts = [
        path.read_text()
        for path in Path("plan").glob("*.yaml")
        if "--speculative" in path.read_text()
    ]
    containers = (
        each["spec"]["template"]["spec"]["containers"][0]
        for each in yaml.safe_load_all(texts[0])
        if each["kind"] == "Deployment"
    )
    args = next(containers)["args"]
    assert json.loads(args[args.index("--speculative-config") + 1])["method"] == "mtp"
    assert "--speculative-config" in Path("plan/serve.sh").read_text()
    worse = loratwin("check light.csv --plan plan --tokens-per-step 1.05")
    assert "does not help at this load" in worse.out


def test_adapters_table_gives_each_its_own_gain_and_a_check_keeps_it(loratwin):
    Path("adapters.csv").write_text("adapter,rank,tokens_per_step\na,16,4\nb,16,\n")
    server = f"{HYBRID} --draft-model mtp --draft-tokens 3 --tokens-per-step 1.5 --json"
    usual = loratwin(f"plan light.csv {server} --out usual").json
    own = loratwin(f"plan light.csv --adapters adapters.csv {server}").json
    assert [each["tokens_per_step"] for each in own["adapters"]] == [4, None]
    assert own["mean_tpot_ms"] < 0.7 * usual["mean_tpot_ms"]
    assert (
        loratwin("check light.csv --plan plan --json").json["mean_tpot_ms"] == own["mean_tpot_ms"]
    )
    Path("adapters.csv").write_text("adapter,rank,tokens_per_step\na,16,4.5\n")
    assert is_refused(loratwin(f"plan light.csv --adapters adapters.csv {server}"), "1 to 4")


def check(loratwin, config, *more):
    return loratwin(["check", "light.csv", *H.split(), "--serve", f"{LINE} '{config}'", *more])


def test_serve_line_speculates_as_the_flags_do(loratwin):
    by_line = check(loratwin, NGRAM, "--tokens-per-step", 1.5, "--json").json
    flags = "--max-loras 8 --max-lora-rank 32 --draft-model ngram --draft-tokens 3"
    assert loratwin(f"check light.csv {H} {flags} --tokens-per-step 1.5 --json").json == by_line


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ("ngram", "JSON"),
        ('{"method": "medusa", "model": "m", "num_speculative_tokens": 2}', "medusa"),
        ('{"method": "ngram"}', "num_speculative_tokens"),
        ('{"method": "ngram", "num_speculative_tokens": "two"}', "--draft-tokens"),
        ('{"method": "mtp", "num_speculative_tokens": 1, "parallel_drafting": true}', "parallel"),
    ],
)
def test_speculative_config_that_is_not_modelled_is_refused(loratwin, config, word):
    assert is_refused(check(loratwin, config, "--tokens-per-step", 1.5), word)


def calibrate(loratwin, *more, **counts):
    result = {"completed": 40, "total_input_tokens": 8000, "total_output_tokens": 4040}
    result |= {"request_rate": 2, "mean_tpot_ms": 5.5, "mean_ttft_ms": 30}
    Path("bench.json").write_text(json.dumps(result | counts))
    return loratwin(["calibrate", "bench.json", *H.split(), *more])


def test_calibrate_counts_the_steps_without_a_draft_too(loratwin):
    line = ("--serve", f"{LINE} '{NGRAM}'", "--json")
    assert is_refused(calibrate(loratwin, *line), "--metrics", "--tokens-per-step")
    counts = {"spec_decode_accepted_tokens": 1500, "spec_decode_acceptance_length": 3.1}
    assert is_refused(calibrate(loratwin, **counts), "shows speculative decoding")
    assert calibrate(loratwin, *line, **counts).json["tokens_per_step"] == 1.6
    assert NGRAM in load_profile("calibrated/profile.json").server_args
    Path("metrics.txt").write_text(
        "vllm:generation_tokens_total 10100\nvllm:time_to_first_token_seconds_count 100\n"
        "vllm:spec_decode_num_accepted_tokens_total 2000\n"
    )
    assert calibrate(loratwin, *line, "--metrics", "metrics.txt").json["tokens_per_step"] == 1.25
    assert is_refused(calibrate(loratwin, *line, "--metrics", "light.csv"), "light.csv")


def test_estimate_says_where_vllm_has_no_lora(loratwin):
    config = json.loads(Path("exaone.json").read_text()) | {"model_type": "mimo_v2_flash"}
    Path("other.json").write_text(json.dumps(config))
    assert loratwin("estimate --gpu-type h100-nvl --model exaone.json").code == 0
    assert "no LoRA" in loratwin("estimate --gpu-type l40s --model other.json").err
    assert is_refused(loratwin("plan light.csv --gpu-type l40s --model other.json"), "no LoRA")
