"""A document with an odd value in it gives a result, or a message that names it.

Damaged bytes seldom leave valid JSON, so these cases change values and keep the syntax.
"""

import json
import math
import os
import random
import shlex
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import pytest
from support.toy import LLAMA

from loratwin.cli.calibrate import _read as read_observations
from loratwin.cli.profile_options import ProfileChoice
from loratwin.cli.traffic_options import TrafficChoice
from loratwin.core.errors import InputError
from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.serve_line import LoraFlags, lora_flags, parse_serve_line
from loratwin.core.profile import load_profile
from loratwin.core.traces import describe_traffic, read_traffic
from loratwin.core.traces.adapters import read_adapters, require_servable
from loratwin.core.twin import ServerConfig
from loratwin.paper.studies.logs import Mix
from loratwin.plan import make_plan
from loratwin.plan.demand import Demand
from loratwin.plan.deploy import deploy_files
from loratwin.plan.earlier import groups_of
from loratwin.plan.folder import open_plan
from loratwin.plan.goal import Goal

CASES = int(os.environ.get("LORATWIN_FUZZ_EXAMPLES", 150)) // 15
PROFILE = load_profile(LLAMA)
INPUTS = Path(__file__).parent / "core" / "traces" / "inputs"
LOG = Mix(4, 2).log(PROFILE, 30)
VALUES = (
    *(None, True, False, 0, -1, 1, 3, 0.5, 1e-300, 1e308, 2**31, 2**63, 10**400),
    *(math.nan, math.inf, "", "x", "8", "inf", "\ud800", "a\nb", "\0", "x" * 5000),
    *([], {}, [0], [[1]], ["x"], {"x": 1}, [None]),
)
BENCHMARK = {
    "completed": 2,
    "total_input_tokens": 30,
    "total_output_tokens": 12,
    "request_rate": 2.0,
    "burstiness": 1.0,
    "max_concurrency": 2,
    "output_throughput": 90.0,
    "mean_ttft_ms": 30.0,
    "median_ttft_ms": 25.0,
    "mean_tpot_ms": 9.0,
}
AIPERF = {
    "request_count": {"avg": 2.0},
    "input_sequence_length": {"avg": 15},
    "output_sequence_length": {"avg": 6},
    "output_token_throughput": {"avg": 90.0},
    "time_to_first_token": {"unit": "ms", "avg": 30.0, "p50": 25.0},
    "inter_token_latency": {"unit": "s", "avg": 0.009},
    "input_config": {"loadgen": {"concurrency": 2, "request_rate": None}},
}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"weights": {"num_bits": 8, "type": "float"}}},
}


def traffic(path):
    return describe_traffic(read_traffic(path, PROFILE, with_latencies=True))


def observations(path):
    config = ServerConfig(0, cold_start=False)
    found = read_observations(path, TrafficChoice([path]), PROFILE, config)
    return [each.simulated(PROFILE) for each in found]


def earlier_plan(path):
    plan, _ = open_plan(path)
    Goal(plan.target, router=plan.router or "scorers", spare=plan.spare, layout=plan.layout)
    groups_of(plan.gpus, Demand(LOG, PROFILE, plan.stretch_s))
    log = path.with_name("log.csv")
    log.write_text("time,adapter,prompt_tokens,output_tokens\n0,a,5,5\n1,b,5,5\n")
    describe_traffic(TrafficChoice([log], rank=8).read(PROFILE, plan))
    return [gpu.config for gpu in plan.gpus], deploy_files(plan, PROFILE)


def lines_of(name):
    return [json.loads(line) for line in (INPUTS / "logs" / name).read_text().splitlines()[:3]]


def shortened(value):
    if isinstance(value, dict):
        return {key: shortened(each) for key, each in value.items()}
    return list(map(shortened, value[:12])) if isinstance(value, list) else value


@cache
def samples():
    """For each: the reader, the file's name and its content. A .jsonl has a line for each item."""
    row = {"prompt_tokens": 9, "output_tokens": 5, "ttft_ms": 30, "e2e_s": 0.1}
    prefix = {"prefix_id": "p", "prefix_tokens": 4, "cached_tokens": 2}
    rate = {"rate": 0.1, "rank": 8, "prompt_tokens": 9, "output_tokens": 5}
    gpu = {"like": "l40s", "name": "mine", "memory_gib": 48, "bandwidth_gb_s": 900, "tflops": 180}
    gpu |= {"multiprocessors": 100, "capability": 8.9, "nvlink_gb_s": 0, "clock_share": 1}
    adapter = json.loads((INPUTS / "adapters" / "search" / "adapter_config.json").read_text())
    plan = make_plan(PROFILE, LOG, spare=1).model_dump(mode="json")
    logs = ("envoy-ai-gateway.jsonl", "aiperf-profile-export.jsonl", "bailian-seconds.jsonl")
    documents = ("litellm-paged.json", "otel-genai-spans.json", "guidellm-benchmarks.json")
    lengths = {"input_lens": [10, 20], "output_lens": [5, 7]}

    def model(name, **more):
        return partial(estimate_profile, "h200-sxm"), "config.json", BUILT_IN[name][1] | more

    return {
        **{name: (traffic, name, lines_of(name)) for name in logs},
        **{
            name: (traffic, name, shortened(json.loads((INPUTS / "logs" / name).read_text())))
            for name in documents
        },
        "prefixes": (traffic, "log.jsonl", [row | prefix | {"time": t} for t in range(3)]),
        "rates": (traffic, "rates.jsonl", [rate | {"adapter": name} for name in "ab"]),
        "latencies": (observations, "log.jsonl", [row | {"time": t} for t in range(41)]),
        "benchmark": (observations, "run.json", BENCHMARK),
        "detailed benchmark": (observations, "run.json", BENCHMARK | lengths),
        "aiperf": (observations, "run.json", AIPERF),
        "adapter": (
            lambda path: require_servable(read_adapters(path.parent, PROFILE)[0]),
            "adapter_config.json",
            adapter | {"rank_pattern": {"q_proj": 8}, "modules_to_save": None, "bias": "none"},
        ),
        "dense model": model("llama-3.1-8b", quantization_config=QUANTIZATION),
        "model with experts": model("gpt-oss-20b"),
        "gpu": (lambda path: estimate_profile(path, "qwen3-8b"), "gpu.json", gpu),
        "plan": (earlier_plan, "plan.json", plan | {"timeline": []}),
    }


def changed(document, generator):
    """With one value replaced or removed, at any depth."""
    document = parent = deepcopy(document)
    while True:
        key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list) and generator.random() < 0.9):
            break
        parent = parent[key]
    if generator.random() < 0.1:
        del parent[key]
    else:
        parent[key] = generator.choice(VALUES)
    return document


def read_as(name, document, folder):
    read, file_name, _ = samples()[name]
    text = "\n".join(map(json.dumps, document if file_name.endswith("l") else [document]))
    (folder / file_name).write_text(text)
    return read(folder / file_name)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_value_gives_a_result_or_a_message_that_names_the_file(tmp_path):
    generator = random.Random(0)
    for name, (_, _, document) in samples().items():
        read_as(name, document, tmp_path)
        for _ in range(CASES):
            try:
                read_as(name, changed(document, generator), tmp_path)
            except InputError as error:
                assert str(tmp_path) in str(error)


def with_value(document, keys, value):
    document = parent = deepcopy(document)
    *outer, last = (int(key) if key.isdecimal() else key for key in keys.split("."))
    for key in outer:
        parent = parent[key]
    parent[last] = value
    return document


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("benchmark", "total_input_tokens", 1e308, "tokens each"),
        ("benchmark", "request_rate", 1e-300, "request_rate is too low"),
        ("benchmark", "burstiness", 1e-300, "burstiness"),
        ("benchmark", "mean_tpot_ms", 1e-300, "mean_tpot_ms"),
        ("benchmark", "mean_ttft_ms", -1, "mean_ttft_ms"),
        ("detailed benchmark", "output_lens", [5], "differ in length"),
        ("aiperf", "input_sequence_length.avg", 10**400, "cannot be replayed"),
        ("gpu", "clock_share", 1e-300, "clock_share"),
        ("plan", "gpus.0.weights", [1], "gpus.0: weights must have one number for each"),
        ("plan", "gpus.0.weights.0", -1, "gpus.0.weights.0"),
        ("plan", "gpus.0.adapters.0", "new", "adapters lacks 'new'"),
        ("plan", "gpus.0.max_loras", 500, "max_cpu_loras is under max_loras"),
        ("plan", "gpus.0.max_lora_rank", 2**31, "max_lora_rank"),
        ("plan", "adapters.0.rank", 2**63, "adapters.0.rank"),
        ("plan", "adapters.0.name", "", "adapters.0.name"),
        ("plan", "model", "\ud800", "model"),
        ("plan", "router", "x", "Unknown router"),
        ("plan", "spare", 2, "only a pool"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_impossible_value_is_named_with_its_file(name, keys, value, message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        read_as(name, with_value(samples()[name][2], keys, value), tmp_path)
    assert str(tmp_path) in str(refusal.value)


def test_pool_whose_servers_differ_is_refused(tmp_path):
    pool = with_value(samples()["plan"][2], "layout", "pool")
    with pytest.raises(InputError, match="must all have the same flags"):
        read_as("plan", with_value(pool, "gpus.1.max_lora_rank", 256), tmp_path)


def test_count_within_quotes_is_read_as_a_number(tmp_path):
    quoted = with_value(AIPERF, "request_count.avg", "2")
    assert read_as("aiperf", quoted, tmp_path) == read_as("aiperf", AIPERF, tmp_path)


@pytest.mark.parametrize("ending", ["# it's no longer --max-loras 2", "--api-key 'a #b' --port $P"])
def test_serve_line_skips_comments(ending):
    line = parse_serve_line(f"vllm serve m --max-loras 8 {ending}\n --enable-lora")
    assert line.slots == 8


SERVE_LINE = shlex.split(
    "vllm serve llama-3.1-8b --enable-lora --max-loras 8 --max-cpu-loras 20 --max-lora-rank 32 "
    "--max-model-len 8K --max-num-seqs 64 --max-num-batched-tokens 2048 -tp 1 --dtype auto "
    """--gpu-memory-utilization 0.9 --lora-modules a=x '{"name": "b", "path": "y"}'"""
)
WORDS = (
    *("", "0", "-1", "1.5", "nan", "inf", "1e9", "9" * 30, "9" * 5000, "$N", "'", "\\", "=", "--"),
    *("-", "-q", "--max", "&&", "#", "{", "{}", "[1]", '{"name":1}', "vllm", "serve", "\udcff"),
)


def serve(generator):
    words = list(map(shlex.quote, SERVE_LINE))
    for _ in range(generator.randint(1, 2)):
        place = generator.randrange(len(words))
        words[place : place + generator.randint(0, 1)] = [generator.choice(WORDS)]
    choice = ProfileChoice(None, "h100-sxm", "llama-3.1-8b", {})
    *_, line = choice.load_served(" ".join(words))
    return ServerConfig(*lora_flags(line, LoraFlags(None, None, None)))


def test_odd_word_in_a_serve_line_gives_a_server_or_a_message_that_names_a_flag():
    generator = random.Random(0)
    for _ in range(10 * CASES):
        try:
            serve(generator)
        except InputError as error:
            assert "--" in str(error)
