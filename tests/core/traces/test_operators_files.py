"""The right result for each file under `inputs/`. All are made up, and each stands for a kind."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin.core.errors import InputError
from loratwin.core.profile import load_profile
from loratwin.core.traces import describe_traffic, read_traffic

INPUTS = Path(__file__).parent / "inputs"
PROFILE = load_profile(LLAMA)
THREE = ("billing", "search", "triage")


def read_input(name, **options):
    return read_traffic(INPUTS / "logs" / name, PROFILE, **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unquoted-thousands.csv", "line 2: 5 cells under 4 columns"),
        ("rates-decimal-comma.csv", "line 2: 3 cells under 2 columns"),
        ("stray-quote.csv", "line 2: a quote is broken"),
    ],
)
def test_broken_row_is_refused_with_its_line(name, message):
    with pytest.raises(InputError, match=message):
        read_input(name)


@pytest.mark.parametrize(
    ("name", "requests", "last_s", "names"),
    [
        ("model-and-lora.csv", 3, 2, ("a", "b", "c")),
        ("nullnames.csv", 5, 180, ("a",)),
        ("date-compact.csv", 3, 65, ("a",)),
        ("date-dots.csv", 2, 5, ("a",)),
        ("date-nginx.csv", 2, 5, ("a",)),
        ("errors-zero.csv", 3, 2, ("a", "b")),
        ("concat.csv", 3, 2, ("a", "b")),
        ("nested.jsonl", 2, 1, ("a",)),
    ],
)
def test_small_log_gives_its_requests(name, requests, last_s, names):
    log = read_input(name)
    arrival_s = log.requests.arrival_s
    assert (len(arrival_s), arrival_s[-1], log.names, log.left_out) == (requests, last_s, names, {})


@pytest.mark.parametrize(
    ("name", "source", "names"),
    [
        ("otel-genai-spans.json", "OpenTelemetry", THREE),
        ("litellm-paged.json", "LiteLLM", THREE),
        ("aiperf-profile-export.jsonl", "AIPerf", ()),
        ("guidellm-benchmarks.json", "GuideLLM", ()),
        ("bailian-seconds.jsonl", "Qwen-Bailian", ()),
    ],
)
def test_layout_gives_the_requests_of_the_plain_log(name, source, names):
    plain, log = read_input("plain-log.csv"), read_input(name)
    assert (source in log.source, log.names, log.left_out) == (True, names, {})
    expected = plain.requests if names else plain.requests._replace(adapter=np.full(120, -1))
    np.testing.assert_allclose(log.requests, expected, atol=1e-3)


def test_gateway_log_counts_its_failures():
    log = read_input("envoy-ai-gateway.jsonl")
    assert (len(log.requests.adapter), log.names) == (120, THREE)
    said = describe_traffic(log)
    assert said["Read"].startswith("an Envoy AI Gateway log")
    assert "4 that failed" in said["Assumed"] and said["Ignored"] == "method, duration"
    assert "adapter from gen_ai.request.model" in said["Columns"]


def test_litellm_names_match_the_adapters_table():
    log = read_input("litellm-paged.json", adapters=INPUTS / "logs" / "litellm-adapters.csv")
    assert (log.names, log.ranks.tolist()) == (THREE, [8, 8, 8])


def test_key_that_first_appears_late_is_read():
    assert len(read_input("late-adapter-key.jsonl.gz").names) == 50


def test_accent_that_first_appears_late_settles_the_encoding():
    log = read_input("cp1252-late.csv.gz")
    assert any("é" in name for name in log.names)
    assert "read as windows-1252" in describe_traffic(log)["Assumed"]


def test_decimal_commas_make_a_point_a_thousands_mark():
    requests = read_input("rates-german.csv").requests
    means = [requests.prompt_tokens[requests.adapter == number].mean() for number in (0, 1)]
    assert means == pytest.approx([1500, 2000], rel=0.12)


def test_words_for_nothing_mean_the_base_model_unless_listed(tmp_path):
    said = describe_traffic(read_input("nullnames.csv"))["Assumed"]
    assert "'NA', 'null', 'None', '-' are taken to be the base model" in said
    (tmp_path / "adapters.csv").write_text("adapter,rank\na,8\nNA,8\n")
    assert read_input("nullnames.csv", adapters=tmp_path / "adapters.csv").names == ("NA", "a")


def test_rates_over_time_hold_until_the_next_row():
    log = read_input("rate-timeseries.csv")
    assert np.bincount((log.requests.arrival_s // 60).astype(int)).tolist() == [300, 540, 420]
    assert (log.span_s, log.is_drawn) == (180, False)


def test_epoch_times_in_whole_minutes_are_spread():
    spread = read_input("example-epoch-minutes.csv.gz")
    exact = read_input("example-epoch-minutes.csv.gz", exact_times=True)
    busiest_seconds = [
        np.bincount(log.requests.arrival_s.astype(int)).max() for log in (spread, exact)
    ]
    assert busiest_seconds[0] < busiest_seconds[1] / 30
    assert "whole minutes" in spread.notes[0]


def test_every_adapter_that_vllm_rejects_is_named():
    with pytest.raises(InputError) as refusal:
        read_input("plain-log.csv", adapters=INPUTS / "adapters")
    causes = ('"use_dora": true', '"modules_to_save": ["lm_head"]', '"peft_type": "VERA"')
    for part in (*THREE, *causes):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "rejected", "accepted"),
    [
        ("bias", "all", "none"),
        ("lora_bias", True, False),
        ("init_lora_weights", "pissa_niter_4", "gaussian"),
        ("alora_invocation_tokens", [5], None),
        ("peft_type", "IA3", "LORA"),
        ("modules_to_save", ["embed_tokens"], ["score"]),
    ],
)
@pytest.mark.parametrize("is_in_table", [False, True])
def test_adapter_is_refused_by_key_and_value(tmp_path, key, rejected, accepted, is_in_table):
    config = tmp_path / "billing" / "adapter_config.json"
    config.parent.mkdir()
    (tmp_path / "list.csv").write_text(f"adapter,rank,path\nbilling,8,{config.parent}\n")
    options = {"adapters": tmp_path / "list.csv" if is_in_table else tmp_path, "rank": 8}
    config.write_text(json.dumps({"r": 8, key: accepted}))
    assert read_input("plain-log.csv", **options).names == THREE
    config.write_text(json.dumps({"r": 8, key: rejected}))
    with pytest.raises(InputError, match=f"'billing'.*\"{key}\": "):
        read_input("plain-log.csv", **options)
    assert read_input("plain-log.csv", **options, exclude=["billing"]).names == THREE[1:]
