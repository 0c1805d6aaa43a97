"""The server that is judged is the one that was described."""

import json
import re
import shutil
from pathlib import Path

import pytest
import typer.main
from support.faults import FAULTS, H, L, P, is_refused

from loratwin import InputError
from loratwin.cli import app
from loratwin.core.estimate.serve_line import parse_serve_line

LORA = "--enable-lora --max-loras 8 --max-lora-rank 32"


@pytest.fixture(autouse=True)
def files(loratwin):
    shutil.copytree(FAULTS / "servers", ".", dirs_exist_ok=True)


def check(loratwin, arguments, line=None):
    finished = loratwin([*f"check {arguments} --json".split(), *["--serve", line] * bool(line)])
    return json.loads(finished.out) if finished.code < 2 else finished


def test_flag_of_vllms_name_has_vllms_default_in_a_line_and_outside(loratwin):
    flags, log = "--max-loras 130 --max-lora-rank 32", f"cpu-loras-default.csv.gz {H}"
    given = check(loratwin, f"{log} {flags}")
    assert given == check(loratwin, log, f"vllm serve --enable-lora {flags}")
    assert given["verdict"] == "misses" and given["gpus"][0]["max_cpu_loras"] == 130
    assert check(loratwin, f"{log} {flags.replace('max-loras', 'slots')}")["p99_ttft_ms"] < 500


def test_stored_profile_refuses_a_line_that_differs_and_takes_its_defaults(loratwin):
    log = f"small-log.csv {P}"
    for more in ("--gpu-memory-utilization 0.3", "--enforce-eager", "-tp 2"):
        assert is_refused(check(loratwin, log, f"vllm serve {LORA} {more}"), "stored profile")
    assert check(loratwin, log, f"vllm serve {LORA} --gpu-memory-utilization 0.9")["meets_target"]
    assert loratwin(f"estimate {H} --quantization fp8 --out fp8.json").code == 0
    refused = check(loratwin, "small-log.csv --profile fp8.json", f"vllm serve {LORA}")
    assert is_refused(refused, "--quantization fp8")


def test_images_tag_is_the_version(loratwin):
    line = f"docker run --gpus all vllm/vllm-openai:v0.8.5 --model llama-3.1-8b {LORA}"
    old = check(loratwin, f"docker-tag.csv {L} --vllm-version 0.8.5", f"vllm serve {LORA}")
    assert check(loratwin, f"docker-tag.csv {L}", line) == old
    assert check(loratwin, f"docker-tag.csv {L}", line.replace("v0.8.5", "latest")) != old


@pytest.mark.parametrize("word", ["auto", "-1"])
def test_automatic_length_is_the_longest_that_fits(loratwin, word):
    line = f"vllm serve {LORA} --max-model-len {word}"
    assert check(loratwin, f"small-log.csv {H}", line)["gpus"][0]["max_model_len"] == 131072
    tight = check(loratwin, f"small-log.csv {H}", f"{line} --gpu-memory-utilization 0.35")
    assert tight["gpus"][0]["max_model_len"] == tight["gpus"][0]["kv_tokens"] < 131072


def test_size_of_the_cache_is_applied(loratwin):
    for flags in ("--kv-cache-memory-bytes 2G", "--block-size 32 --num-gpu-blocks-override 512"):
        found = check(
            loratwin, f"small-log.csv {H}", f"vllm serve {LORA} --max-model-len 4k {flags}"
        )
        assert found["gpus"][0]["kv_tokens"] == 16384


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("vllm serve m --cpu-offload-gb 10", "--cpu-offload-gb"),
        ("vllm serve m --no-enable-chunked-prefill", "--no-enable-chunked-prefill"),
        ("vllm serve m --load-format bitsandbytes", "--load-format"),
        ("vllm serve m -O0", "-O0"),
        ("vllm serve m --trust-remote-code $MORE", "$MORE"),
        ("vllm serve m —max-loras 8", "—max-loras"),
        ("vllm serve m -dp 2", "--replicas"),
        ("VLLM_USE_V1=0 vllm serve m", "VLLM_USE_V1"),
        ("docker run -e VLLM_ATTENTION_BACKEND=X vllm/vllm-openai m", "VLLM_ATTENTION_BACKEND"),
        ("docker run --cpus 1 vllm/vllm-openai m", "--cpus"),
        ("docker run vllm/vllm-openai:nightly m", "--vllm-version"),
        ("docker run ours/llm:3 vllm serve m", "--vllm-version"),
    ],
)
def test_word_that_may_matter_is_refused(line, word):
    with pytest.raises(InputError, match=re.escape(word)):
        parse_serve_line(line)


def test_words_that_do_not_matter_change_nothing():
    line = (
        "HF_TOKEN=x docker run --name vllm -e VLLM_API_KEY -p 80:80 vllm/vllm-openai --port $P m "
        "--api-key a b --cpu-offload-gb 0 --trust-remote-code --tool-call-parser hermes -pp 1"
    )
    assert parse_serve_line(line) == parse_serve_line("vllm serve m")


def test_served_name_is_the_base_model_and_an_unlisted_adapter_is_refused(loratwin):
    rows = "".join(f"{n},{('chat', 'a')[n % 2]},50,50\n" for n in range(99))
    Path("log.csv").write_text(f"time,model,prompt_tokens,output_tokens\n{rows}")
    line = f"vllm serve {LORA} --served-model-name chat --lora-modules"
    assert [
        each["name"] for each in check(loratwin, f"log.csv {H}", f"{line} a=x")["adapters"]
    ] == ["a"]
    assert is_refused(check(loratwin, f"log.csv {H}", f"{line} b=x"), "does not list 'a'")


def test_memory_assumes_the_same_vllm_for_a_size_as_for_a_type(loratwin):
    asked = "memory --model llama-3.1-8b --slots 8 --rank 16 --json"
    by_size, by_type = (loratwin(f"{asked} {gpu}").json for gpu in ("--gpu-memory 79.19GiB", H))
    assert by_size["kv_tokens"] == by_type["kv_tokens"]


# For every option, a value that differs from the default and from what the plan was made with.
VALUES = {
    "profile": "h100-64gb-qwen-2.5-7b", "gpu_type": "a100-sxm-80gb", "base_model": "qwen3-14b",
    "serve": None, "plan_folder": None, "earlier_folder": None, "out": None, "as_json": None,
    "traffic": None, "replicas": "3", "slots": "2", "max_loras": "2", "cpu_slots": "5",
    "max_rank": "64", "router": "weights", "spare": "1", "scale": "2", "ttft_p99": "1s",
    "tpot": "50ms", "headroom": "50%", "slower": "40%", "stretch": "20s", "prefix_caching": "no",
    "adapters": "ranks.csv", "columns": "output_tokens=other", "time_unit": "ms", "spread": "9",
    "zipf": "3 --spread 6", "rank": "64", "encoding": "utf-16", "time_format": "%Y", "only": "a1",
    "exclude": "a1", "exact_times": "", "shared_prefix": "64", "cached_tokens": "system-prompt",
    "ignore": "adapter", "skip_unusable": None, "tensor_parallel": "2", "quantization": "fp8",
    "kv_dtype": "fp8", "dtype": "float32", "vllm_version": "0.32.0", "max_model_len": "512",
    "max_num_seqs": "2", "max_num_batched_tokens": "128 --max-num-seqs 128",
    "gpu_memory_utilization": "0.8", "async_scheduling": "no", "enforce_eager": "",
    "lora_target_modules": "o_proj", "fully_sharded_loras": "", "specialize_active_lora": "",
    "gpus": "3", "layout": "placement", "name": "mine", "host_memory": "1GiB", "compare": "",
    "verbose": None, "whole_log_rule": "", "state_dtype": "float32", "language_model_only": "",
    "draft_model": "ngram", "draft_tokens": "2", "tokens_per_step": "2", "tiers": "a:tpot=9ms",
    "policy": "priority", "price": "2", "schedule": "1h", "startup": "1min", "today": "nowhere",
    "every_rank": "32", "since": "2min", "until": "5min",
}  # fmt: skip


@pytest.mark.parametrize(
    "start",
    [
        "check log.csv --profile plan/profile.json --replicas 2 --slots 4",
        "check log.csv --plan plan",
        "plan log.csv --from plan --out next",
    ],
)
def test_no_option_is_dropped_beside_a_stored_profile_or_plan(loratwin, start):
    rows = "".join(
        f"{60 * (n // 9)},a{n % 6},{300 + n},50,90,{n // 6 and 294 + n}\n" for n in range(90)
    )
    Path("log.csv").write_text(
        f"time,adapter,prompt_tokens,output_tokens,other,cached_tokens\n{rows}"
    )
    Path("ranks.csv").write_text("adapter,rank\n" + "".join(f"a{n},32\n" for n in range(6)))
    assert loratwin(f"plan log.csv {H} --layout pool --gpus 2 --rank 8").code == 0
    usual = loratwin(f"{start} --json")
    assert usual.code == 0
    for option in typer.main.get_command(app).commands[start.split()[0]].params:
        if (value := VALUES[option.name]) is not None:
            words = option.secondary_opts[0] if value == "no" else f"{option.opts[0]} {value}"
            finished = loratwin(f"{start} {words} --json")
            assert finished.code == 2 or finished.out != usual.out, words
