"""A log is understood as all the traffic that it shows."""

import json

import numpy as np
import pandas as pd
import pytest
from support.faults import FAULTS
from support.toy import LLAMA

from loratwin import InputError, load_profile, read_traffic

PROFILE = load_profile(LLAMA)
COUNT = 600


def base_rows():
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "time": 1_790_000_000 + np.arange(COUNT) * 0.51,
            "adapter": ["short", "long"] * (COUNT // 2),
            "prompt_tokens": draw.integers(100, 900, COUNT) + np.arange(COUNT) % 2 * 5000,
            "output_tokens": draw.integers(50, 150, COUNT),
        }
    )


@pytest.fixture
def read(tmp_path):
    def of(rows, **flags):
        rows.to_csv(tmp_path / "log.csv", index=False)
        return read_traffic(tmp_path / "log.csv", PROFILE, **flags)

    return of


def fault(name, **flags):
    return read_traffic(FAULTS / "traffic" / name, PROFILE, **flags)


def test_rows_without_tokens_get_the_lengths_of_their_adapters_others(read):
    rows = base_rows()
    rows.loc[rows.index % 3 > 0, ["prompt_tokens", "output_tokens"]] = np.nan
    log = read(rows)
    is_long = log.requests.adapter == log.names.index("long")
    assert len(is_long) == COUNT and not log.left_out
    assert ((log.requests.prompt_tokens > 5000) == is_long).all()
    streamed, whole = (fault(f"streamed-{n}.csv.gz").requests for n in ("no-usage", "whole"))
    for drawn, true in zip(streamed[2:], whole[2:], strict=True):
        assert drawn.sum() == pytest.approx(true.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("column", "good", "bad", "is_demand"),
    [
        *(("status", "200", bad, True) for bad in ("429", "503", "504", "408", "499", "timeout")),
        *(("status", "ok", bad, False) for bad in ("400", "401", "404", "413", "invalid_request")),
        ("error", "No error", "RateLimitError: over 400 requests a minute", True),
        ("error", "", "ContextWindowExceededError", False),
        ("success", "true", "false", True),
    ],
)
def test_failure_is_demand_unless_no_server_would_serve_it(read, column, good, bad, is_demand):
    rows = base_rows().assign(**{column: good})
    rows.loc[100:399, ["output_tokens", column]] = 0, bad
    log = read(rows)
    assert len(log.requests.adapter) == COUNT - 300 * (not is_demand)
    assert log.requests.output_tokens.min() >= 50
    assert (log.requests.output_tokens[:100] == rows.output_tokens[:100]).all()


@pytest.mark.parametrize("sign", ["request_id", "attempt", "the same prompt"])
def test_request_that_was_retried_counts_once_at_its_first_attempt(read, sign):
    rows = base_rows().assign(status=200, request_id=[f"r{n}" for n in range(COUNT)], attempt=1)
    hit = rows[200:400]
    tries = [
        hit.assign(time=hit.time + 2.1 * n, attempt=n + 1, status=429, output_tokens=0)
        for n in range(2)
    ]
    last = hit.assign(time=hit.time + 7, attempt=3)
    if sign != "the same prompt":
        tries = [each.assign(prompt_tokens=0) for each in tries]
    every = pd.concat([rows.drop(hit.index), *tries, last])
    log = read(every.drop(columns=list({"request_id", "attempt"} - {sign})))
    assert len(log.requests.adapter) == pytest.approx(COUNT, abs=10 * (sign == "the same prompt"))
    assert (
        np.isin((rows.time - rows.time[0]).round(3), log.requests.arrival_s.round(3)).mean() > 0.97
    )


def test_like_requests_are_no_retries_where_all_are_alike(read):
    rows = base_rows().assign(prompt_tokens=300, status=[200, 429, 429] * (COUNT // 3))
    assert len(read(rows).requests.adapter) == COUNT


def test_over_a_twentieth_of_unusable_rows_needs_the_users_word(read):
    rows = base_rows()
    rows.loc[:20, "time"] = np.nan
    assert read(rows).left_out == {"without a time": 21}
    rows.loc[:40, "time"] = np.nan
    with pytest.raises(InputError, match=r"41 of 600 rows.*--skip-unusable"):
        read(rows)
    assert read(rows, skip_unusable=True).left_out == {"without a time": 41}


def test_mean_lengths_and_rates_for_each_second_are_read():
    requests = fault("rates-avg-lengths.csv").requests
    assert [column.mean() for column in requests[2:]] == pytest.approx([4000, 600], rel=0.05)
    log = fault("rates-each-second.csv.gz")
    assert len(log.requests.adapter) / log.span_s == pytest.approx(60, rel=0.01)


@pytest.mark.parametrize(
    ("name", "value"),
    [("peak_rps", 5), ("num_reqs", 3), ("sample_rate", 0.1), ("kv_cached_len", 64), ("n", 4)],
)
def test_column_that_bears_on_a_log_is_refused_until_it_is_ignored(read, name, value):
    rows = base_rows().assign(**{name: value})
    with pytest.raises(InputError, match=f"--ignore {name} "):
        read(rows)
    assert len(read(rows, ignore=[name]).requests.adapter) == COUNT


def test_columns_that_repeat_what_is_read_or_are_of_no_load_pass(read):
    rows = base_rows().assign(max_tokens=4096, error_rate=0.1, tokens_per_second=50, n=1, cost=3)
    rows = rows.assign(total_tokens=rows.prompt_tokens + rows.output_tokens, rate_limit_rpm=60)
    assert len(read(rows).requests.adapter) == COUNT
    with pytest.raises(InputError, match="total_tokens is more"):
        read(rows.assign(total_tokens=rows.total_tokens + 2000))


@pytest.mark.parametrize(
    ("name", "value"), [("p95_input_len", 4000), ("tokens_out", 600), ("unit", "req/min")]
)
def test_column_that_bears_on_a_table_of_rates_is_refused(read, name, value):
    with pytest.raises(InputError, match=repr(name)):
        read(pd.DataFrame({"adapter": ["a", "b"], "rate": 2, name: value}))


def test_log_with_a_rate_is_refused_if_it_has_marks_of_both(read):
    with pytest.raises(InputError, match="rate=-"):
        read(base_rows().assign(rate=20, ttft_ms=80))


def test_tokens_that_an_api_counts_apart_are_added(read, tmp_path):
    requests = fault("messages-usage.jsonl.gz").requests
    assert requests.prompt_tokens[0] == 9311 and set(requests.prefixes.shared_tokens) == {6000}
    rows = base_rows()
    apart = read(rows.assign(reasoning_tokens=1000)).requests
    assert (apart.output_tokens == rows.output_tokens + 1000).all()
    usage = {"prompt_tokens": 900, "cache_read_input_tokens": 800, "completion_tokens": 9}
    lines = (json.dumps({"time": n, "usage": usage}) for n in range(9))
    (tmp_path / "within.jsonl").write_text("\n".join(lines))
    assert set(read_traffic(tmp_path / "within.jsonl", PROFILE).requests.prompt_tokens) == {900}


def test_trace_of_blis_has_adapters_and_latencies():
    log = fault("blis-trace.csv", with_latencies=True)
    assert log.names[0].startswith("task-") and log.requests.arrival_s[1] == pytest.approx(0.025094)
    assert (log.measured.ttft_ms[0], log.measured.tpot_ms[0]) == pytest.approx((90, 360 / 17))


def test_base_model_is_known_by_the_name_that_was_typed():
    log = fault("base-model-as-typed.csv")
    assert len(log.names) == 3 and log.request_counts()[0] > 0


def test_cached_tokens_are_linked_into_the_conversations_that_they_came_from():
    found, true = (fault(f"chat-{n}.csv.gz") for n in ("cached-tokens", "true-prefixes"))
    assert found.system_prompt_tokens is not None and true.system_prompt_tokens is None
    strands = pd.DataFrame({"found": found.requests.prefixes.strand})
    strands = strands.assign(true=true.requests.prefixes.strand).query("found > 0")
    assert len(strands) > 0.9 * len(true.requests.adapter)
    assert (strands.groupby("found").true.nunique() == 1).mean() > 0.6
    assert fault("replay-prefixes.csv.gz").system_prompt_tokens is None


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["поддержка", "юрист"]),
        ("gbk", ["客服", "法律助手"]),
        ("cp1252", ["münchen", "café"]),
        ("utf-16", ["客服", "münchen"]),
    ],
)
def test_names_survive_the_encoding(tmp_path, encoding, names):
    rows = base_rows().assign(adapter=names * (COUNT // 2))
    rows.to_csv(tmp_path / "log.csv", index=False, encoding=encoding)
    assert set(read_traffic(tmp_path / "log.csv", PROFILE).names) == set(names)
