"""A plan's verdicts, held against the real CPU server. `benchmarks/real_server.py` times it."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.real_plan import ADAPTERS

pytestmark = [pytest.mark.vllm, pytest.mark.alone]


@pytest.fixture(scope="module")
def one_slot(real):
    with real.served(1) as url:
        yield url


def test_planned_slots_meet_the_target_as_predicted(real):
    assert real.plan["meets_target"] and len(real.plan["gpus"]) == 1
    slots = real.plan["gpus"][0]["max_loras"]
    with real.served(slots) as url:
        found = real.replayed(url, slots, "30s")
    assert found["predicted"]["p99_ttft_ms"] <= real.target_ms and found["meets_target"], found


def test_one_slot_misses_the_target_as_predicted(real, one_slot):
    found = real.replayed(one_slot, 1, "40s")
    assert found["predicted"]["p99_ttft_ms"] > real.target_ms and not found["meets_target"], found


def test_metrics_leave_out_an_adapter_whose_requests_all_wait(one_slot):
    """The scorers' LoRA affinity rests on this."""

    def send(adapter, tokens):
        body = {"model": adapter, "prompt": [1, 2], "max_tokens": tokens, "ignore_eos": True}
        request = urllib.request.Request(
            f"{one_slot}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return urllib.request.urlopen(request).read()

    def metrics_once(name):
        for _ in range(600):
            text = urllib.request.urlopen(f"{one_slot}/metrics").read().decode()
            samples = {each.name: each.samples for each in text_string_to_metric_families(text)}
            if samples[name][0].value == 1:
                return samples
            time.sleep(0.05)
        pytest.fail(f"{name} never was 1")

    with ThreadPoolExecutor() as pool:
        pool.submit(send, ADAPTERS[0], 600)
        metrics_once("vllm:num_requests_running")
        pool.submit(send, ADAPTERS[1], 1)
        reports = metrics_once("vllm:num_requests_waiting")["vllm:lora_requests_info"]
    newest = max(reports, key=lambda sample: sample.value).labels
    assert newest["running_lora_adapters"] == newest["waiting_lora_adapters"] == ADAPTERS[0]
