"""Gateways' logs, nested keys and rates over time."""

import json

import numpy as np
import pytest

from loratwin.core.errors import InputError
from loratwin.core.traces import describe_traffic

GATEWAY = """time,model,prompt_tokens,output_tokens,user
0,hosted_vllm/billing,5,5,x
1,gpt-4o,unknown,,x
2,search,5,5,y
3,claude-x,5,5,y
4,billing,5,5,y
"""


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def counts(log):
    return dict(zip(log.names, np.bincount(log.requests.adapter).tolist(), strict=True))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"only": ["bill*", "SEARCH"]}, "not matched by --only"),
        ({"exclude": ["gpt-*,claude-*"]}, "matched by --except"),
    ],
)
def test_other_providers_rows_are_counted_and_left_out(read, options, reason):
    log = read(GATEWAY, **options)
    assert (counts(log), log.left_out) == ({"billing": 2, "search": 1}, {reason: 2})
    assert describe_traffic(log)["Ignored"] == "user"


def test_pattern_that_leaves_nothing_says_so(read):
    with pytest.raises(InputError, match="left out: 5 not matched by --only"):
        read(GATEWAY, only=["nothing"])


@pytest.mark.parametrize("key", ["lora_id", "loraAdapter", "Served LoRA name", "peft_adapter"])
def test_adapters_column_wins_over_the_models(read, key):
    content = f"time,model,{key},prompt_tokens,output_tokens\n0,m,a,5,5\n1,m,,5,5\n2,gpt,,5,5\n"
    assert read(content, only=["m"]).requests.adapter.tolist() == [0, -1]
    assert "'gpt', 'm' are all planned as one" in describe_traffic(read(content))["Assumed"]


def test_names_that_differ_only_in_letter_case_are_pointed_out(read):
    log = read("time,model,prompt_tokens,output_tokens\n0,a,5,5\n1,A,5,5\n")
    assert "'A' and 'a', are two adapters" in describe_traffic(log)["Assumed"]


def test_name_of_only_failed_rows_is_said_and_not_placed(read):
    log = read("time,model,prompt_tokens,output_tokens,status\n0,a,5,5,\n1,a,5,5,200\n2,x,,,404\n")
    assert log.names == ("a",)
    assert "No usable row names 'x'" in describe_traffic(log)["Assumed"]


@pytest.mark.parametrize(
    ("key", "fine", "failed"),
    [
        ("errors", [0, 0.0, False, None, "None", []], [1, "boom", ["x"]]),
        ("error", [None, {}], [{"type": "timeout"}]),
        ("success", [True, None], [False]),
        ("status", ["success", 200, "OK"], ["failure", 429, "503 Unavailable", "timed out"]),
    ],
)
def test_failures_are_told_from_their_absence(read, key, fine, failed):
    row = {"prompt_tokens": 5, "output_tokens": 5}
    log = read(
        lines(row | {"time": t, key: mark} for t, mark in enumerate(fine + failed)), as_served=True
    )
    assert (len(log.requests.adapter), sum(log.left_out.values())) == (len(fine), len(failed))


def test_openai_responses_of_both_apis_mix(read):
    chat = {"usage": {"prompt_tokens": 5, "completion_tokens": 6}, "choices": [{"index": 0}]}
    responses = {"usage": {"input_tokens": 7, "output_tokens": 8}}
    bodies = [chat | {"model": " a ", "created": 0}, responses | {"model": "a", "created": 2}]
    for content in (lines(bodies), lines({"response": {"body": body}} for body in bodies)):
        log = read(content)
        assert (counts(log), log.requests.prompt_tokens.tolist()) == ({"a": 2}, [5, 7])


def test_mapping_reaches_nested_keys(read):
    records = ({"at": {"s": t}, "n": {"in": {"all": 3 + t}, "out": 4}} for t in range(2))
    mapping = {"time": "at.s", "prompt_tokens": "n.in.all", "output_tokens": "n.out"}
    assert read(lines(records), columns=mapping).requests.prompt_tokens.tolist() == [3, 4]


def test_otlp_export_gives_its_model_calls(read):
    def span(second, code=0, **values):
        pairs = [{"key": f"gen_ai.{k}", "value": {"anyValue": v}} for k, v in values.items()]
        start = str((1773532800 + second) * 10**9)
        return {
            "name": "x",
            "startTimeUnixNano": start,
            "attributes": pairs,
            "status": {"code": code},
        }

    call = {"request.model": "a", "usage.input_tokens": "7", "usage.output_tokens": "8"}
    batches = ([span(0, **call), span(1)], [span(2, 2, **call), span(3, **call)])
    log = read(lines({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]} for spans in batches))
    assert (counts(log), log.requests.arrival_s.tolist()) == ({"a": 3}, [0, 2, 3])
    assert log.left_out == {"without a model or tokens": 1}


def test_guidellm_failures_are_counted(read):
    done, bad = (
        [{"request_start_time": t, "prompt_tokens": 5, "output_tokens": 5} for t in times]
        for times in ((0, 1), (2,))
    )
    requests = {"successful": done, "errored": bad, "incomplete": []}
    log = read(json.dumps({"benchmarks": [{"start_time": 0, "requests": requests}]}))
    assert len(log.requests.adapter) == 3 and "1 that failed" in " ".join(log.notes)


def prometheus(name, **samples):
    result = [
        {"metric": {"__name__": name, "model_name": model}, "values": values}
        for model, values in samples.items()
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def test_prometheus_range_gives_rates_and_no_traffic_in_its_holes(read):
    steady, gappy = ([[1773532800 + 30 * t, "2"] for t in ts] for ts in (range(8), (0, 1, 7)))
    log = read(prometheus("requests:rate1m", a=steady, b=gappy))
    assert (counts(log), log.span_s) == ({"a": 480, "b": 180}, 240)
    with pytest.raises(InputError, match="a counter"):
        read(prometheus("requests_total", a=steady))


def test_schedule_of_rates_holds_each_until_it_changes(read):
    log = read("time,adapter,rate_per_min\n0,a,60\n0,b,30\n100,a,120\n400,a,0\n")
    assert counts(log) == {"a": 700, "b": 250}


def test_request_log_may_have_a_column_called_rate_if_the_user_says_so(read):
    regular = "time,adapter,rate,prompt_tokens,output_tokens\n0,a,3,5,5\n60,a,3,5,5\n"
    assert counts(read(regular, columns={"rate": "-"})) == {"a": 2}
