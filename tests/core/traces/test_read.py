import gzip
import io
import json

import pandas as pd
import pytest

from loratwin.core.errors import InputError
from loratwin.core.traces import describe_traffic

LOG = """time,adapter,prompt_tokens,output_tokens,rank
10.5,b,1200,7,32
10,a,5,6,8
12,,9,3,
12,NA,4,2,8
"""
CLEAN = ([0, 0.5, 2, 2], ["a", "b", None, "NA"], [5, 1200, 9, 4], [6, 7, 3, 2])
FRAME = pd.read_csv(io.StringIO(LOG), keep_default_na=False, na_values=[""])


def columns_of(log):
    arrival_s, adapter, prompt, output = (column.tolist() for column in log.requests)
    names = [log.names[number] if number >= 0 else None for number in adapter]
    return [round(seconds, 4) for seconds in arrival_s], names, prompt, output


def with_times(*times):
    return FRAME.assign(time=times).to_csv(index=False)


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        gzip.compress(LOG.encode(), mtime=0),
        ("Export,,\n\n" + LOG.replace("prompt_tokens", "Prompt Tokens") + ",,,,\n\n"),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace(",", "\t").encode("utf-16"),
        LOG.replace(",", ";").replace("10.5", "10,5").replace("1200", "1.200"),
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_json(orient="records", indent=2),
        json.dumps({"data": json.loads(FRAME.to_json(orient="records"))}),
        FRAME.to_parquet(),
        gzip.compress(FRAME.to_parquet(), mtime=0),
        FRAME.assign(time=pd.to_datetime(FRAME.time, unit="s", utc=True)).to_parquet(),
        with_times(*(FRAME.time + 1.7e9)),
        with_times(*((FRAME.time + 1.7e9) * 1000).astype(int)),
        with_times(*(f"13/05/2024 00:00:{seconds}" for seconds in FRAME.time)),
        with_times(
            "2024-05-12 02:00:00.5+02:00",
            "2024-05-12 00:00:00+00:00",
            "2024-05-12T00:00:02Z",
            "2024-05-11 19:00:02-05:00",
        ),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_every_form_of_a_log_gives_the_same_requests(read, content):
    log = read(content)
    assert columns_of(log) == CLEAN
    assert dict(zip(log.names, log.ranks, strict=True)) == {"NA": 8, "a": 8, "b": 32}
    assert not log.left_out


@pytest.mark.parametrize(
    ("content", "source"),
    [
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n"
            "2023-01-02 03:04:05.1000000,7,8\n2023-01-02 03:04:07.1000000,9,1\n",
            "Azure",
        ),
        (
            '{"timestamp": 0, "input_length": 7, "output_length": 8, "hash_ids": [1]}\n'
            '{"timestamp": 2000, "input_length": 9, "output_length": 1, "hash_ids": []}\n',
            "Mooncake",
        ),
        ("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,7,8\n2.0,9,1\n", "Vidur"),
        (
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "5,x,7,8,15,API log\n7,y,9,1,10,API log\n",
            "BurstGPT",
        ),
        (
            "request_id,startTime,model,prompt_tokens,completion_tokens,status,cache_hit\n"
            "1,2025-01-01T00:00:00Z,x,7,8,success,False\n2,2025-01-01T00:00:01Z,x,5,5,404,\n"
            "3,2025-01-01T00:00:01Z,x,5,5,success,True\n4,2025-01-01T00:00:02Z,y,9,1,success,\n",
            "LiteLLM",
        ),
        (
            '{"duration": 3, "input_lens": [7, 4, 9], "output_lens": [8, 4, 1], '
            '"start_times": [100.5, 101, 102.5], "errors": ["", "Bad Request", ""]}',
            "vllm bench",
        ),
    ],
    ids=lambda text: text[:10],
)
def test_public_formats_are_recognised_by_their_columns(read, content, source):
    log = read(content)
    arrival_s, _, prompt, output = columns_of(log)
    assert (arrival_s, prompt, output) == ([0, 2], [7, 9], [8, 1])
    assert source in describe_traffic(log)["Read"]


def test_other_columns_can_be_mapped(read):
    renamed = LOG.replace("time", "When").replace("adapter", "tenant")
    assert columns_of(read(renamed, columns={"time": "when", "adapter": "Tenant"})) == CLEAN


def test_trace_without_adapters_is_spread_by_zipfs_law(read):
    rows = "".join(f"{second},5,5\n" for second in range(6000))
    log = read("time,prompt_tokens,output_tokens\n" + rows, spread=3, zipf=1)
    shares = pd.Series(log.requests.adapter).value_counts(normalize=True).sort_index()
    assert shares.tolist() == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.02)


def test_table_of_rates_gives_its_rates_and_mean_lengths(read):
    log = read("adapter,rate_per_min,rank,prompt_tokens\nhot,1200,8,500\nidle,0,64,\n")
    assert (log.names, log.ranks.tolist()) == (("hot", "idle"), [8, 64])
    assert len(log.requests.arrival_s) / log.span_s == pytest.approx(20, rel=0.01)
    assert log.requests.prompt_tokens.mean() == pytest.approx(500, rel=0.05)


def test_folder_gives_ranks_places_and_adapters_without_traffic(read, tmp_path):
    configs = {"a": {"r": 4, "rank_pattern": {"q": 64}}, "org/new": {"r": 16}, "a/old": {"r": 1}}
    for name, config in configs.items():
        (tmp_path / "all" / name).mkdir(parents=True)
        (tmp_path / "all" / name / "adapter_config.json").write_text(json.dumps(config))
    log = read(LOG, adapters=tmp_path / "all")
    assert dict(zip(log.names, log.ranks, strict=True)) == {
        "NA": 8,
        "a": 64,
        "b": 32,
        "org/new": 16,
    }
    assert log.paths["org/new"] == tmp_path / "all" / "org" / "new"


def test_base_models_name_needs_no_slot(read):
    log = read(LOG.replace("12,,", "12,Llama-3.1-8B-Instruct,"))
    assert columns_of(log) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (LOG.replace("time", "when"), "no column for time"),
        (LOG.replace("5,6,8", "-5,6,8"), "line 3: prompt_tokens is '-5'"),
        (LOG.replace("12,NA", "\nnoon,NA"), "line 6: time is 'noon'"),
        (LOG.replace("7,32", "7,"), "no rank for 1 of the adapters, such as 'b'"),
        (LOG.replace("NA", '"two\nlines"'), "control character"),
        (with_times(5, 5, 5, 5), "spans 0 s"),
        (with_times(0, 1.7e9, 1.7e9, 1.7e9), "from line 2 to 3"),
        (with_times(*(f"0{day}/02/2024 10:00" for day in range(1, 5))), "either way round"),
        (gzip.compress(LOG.encode(), mtime=0)[:-12], "Cannot read"),
        (FRAME.to_parquet()[:-20], "damaged Parquet"),
        ('{"time": 1}\n{"time": \n', "line 2: not valid JSON"),
        ("adapter,rate\na,1\na,2\n", "line 3: the adapter is listed twice"),
        ("adapter,rate\na,1\nb,2\nTotal,3\n", "line 4: this row is the total"),
        ("adapter,rate\na,nan\n", "line 2: the rate is empty"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(("seconds", "most_at_once"), [("", 1), (":01", 100)])
def test_dates_without_seconds_are_spread_within_their_minute(read, seconds, most_at_once):
    times = ["3/3/2026 9:04"] * 100 + [f"3/3/2026 9:05{seconds}"] * 100
    log = read("time,prompt_tokens,output_tokens\n" + "".join(f"{t},5,5\n" for t in times))
    arrival_s = pd.Series(log.requests.arrival_s)
    assert arrival_s.value_counts().max() == most_at_once
    assert arrival_s[99] < 60 < arrival_s[110] <= arrival_s.max() < 120
    assert ("whole minutes" in log.notes[0]) == (most_at_once == 1)
