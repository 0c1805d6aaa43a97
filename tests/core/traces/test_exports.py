"""What databases, spreadsheets and dashboards write around the same few requests."""

import gzip
import io
import json
from datetime import date, time

import openpyxl
import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin.core.errors import InputError
from loratwin.core.profile import load_profile
from loratwin.core.traces import read_traffic

HEADER = "time,adapter,prompt_tokens,output_tokens"
LOG = f"{HEADER}\n1,a,5,5\n8,b,5,5\n"
LENGTHS = {"prompt_tokens": 5, "output_tokens": 5}
A, B = {"time": 1, "adapter": "a", **LENGTHS}, {"time": 8, "adapter": "b", **LENGTHS}


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def workbook(*rows):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(stream)
    return stream.getvalue()


def log_at(first, second, name="time"):
    return f"{HEADER.replace('time', name)}\n{first},a,5,5\n{second},b,5,5\n"


EXPORTS = {
    "psql": LOG.replace(",", " | ").replace("\n", "\n-----+---+---+---\n", 1) + "(2 rows)\n",
    "sqlcmd": LOG.replace("\n", "\n----,---,---,---\n", 1) + "\n(2 rows affected)\n",
    "markdown": f"|{HEADER.replace(',', '|')}|\n|:---|---|---|---|\n|1|a|5|5|\n|8|b|5|5|\n",
    "elasticsearch": json.dumps({"hits": {"hits": [{"_source": A}, {"_source": B}]}}),
    "elasticdump": lines({"_id": "x", "_source": A}, {"_id": "y", "_source": B}),
    "mongoexport": lines(
        A | {"time": {"$date": "2026-03-14T10:00:01Z"}, "prompt_tokens": {"$numberLong": "5"}},
        B | {"time": {"$date": "2026-03-14T10:00:08Z"}},
    ),
    "pandas": pd.DataFrame([A, B]).to_json(),
    "oracle": log_at("14-MAR-26 11.59.58.000000 AM", "14-MAR-26 12.00.05.000000 PM"),
    "unit in brackets": log_at(1000, 8000, "Time (ms)"),
    "unit in camel case": log_at(1000, 8000, "timestampMs"),
    "adapter as an object": lines(A | {"adapter": {"name": "a", "id": 1}}, B),
    "adapter spelled two ways": lines(A, {"time": 8, "lora_name": "b", **LENGTHS}),
    "flag beside the name": lines(
        {"time": 1, "lora": True, "lora_name": "a", **LENGTHS},
        {"time": 8, "lora": True, "lora_name": "b", **LENGTHS},
    ),
    "counts of one": lines(A | {"requests": 1}, B | {"requests": 1}),
    "workbook with date and time apart": workbook(
        ["date", *HEADER.split(",")],
        [date(2026, 3, 14), time(23, 59, 58), "a", 5, 5],
        [date(2026, 3, 15), time(0, 0, 5), "b", 5, 5],
    ),
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_export_gives_its_two_requests(read, kind):
    log = read(EXPORTS[kind])
    assert (log.requests.arrival_s.tolist(), log.names, log.left_out) == ([0, 7], ("a", "b"), {})


@pytest.mark.parametrize("word", ["(blank)", "[NULL]", "ᴺᵁᴸᴸ", "<none>", "False", "[]"])
def test_word_for_nothing_is_the_base_model(read, word):
    assert read(f"{LOG}9,{word},5,5\n").requests.adapter.tolist() == [0, 1, -1]


@pytest.mark.parametrize("name", ["#REF!", ["a", "b"], {"id": 1}])
def test_what_is_no_name_is_refused(read, name):
    with pytest.raises(InputError, match=r"line 2: .* Give one name"):
        read(lines(A, B | {"adapter": name}))


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("response_code", 200, 0),
        ("status", "completed", "rate_limited"),
        ("success", "WAHR", "FALSCH"),
        ("failed", "FAUX", "VRAI"),
    ],
)
def test_failure_is_recognised(read, key, good, bad):
    log = read(lines(A | {key: good}, B | {key: good}, B | {key: bad}))
    assert "include 1 that failed" in " ".join(log.notes)


@pytest.mark.parametrize("unset", ["0001-01-01T00:00:00Z", "0000-00-00 00:00:00"])
def test_unset_date_is_no_time(read, unset):
    log = read(log_at("2026-03-14 10:00:01", "2026-03-14 10:00:08") + f"{unset},a,5,5\n")
    assert log.left_out == {"without a time": 1}


def test_row_that_sums_requests_is_refused(read):
    content = lines(A | {"num_model_requests": 1}, B | {"num_model_requests": 20})
    with pytest.raises(InputError, match="line 2: num_model_requests is '20', so this row sums"):
        read(content)
    assert len(read(content, columns={"count": "-"}).requests.adapter) == 2


def test_folder_never_gives_a_request_twice(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for name in ("log.csv", "_temporary/log.csv"):
        (tmp_path / name).write_text(LOG)
    (tmp_path / "next.csv").write_text(LOG.replace("8,", "9,"))
    (tmp_path / "README.md").write_text("# Logs\n")
    assert len(read_traffic(tmp_path, load_profile(LLAMA)).requests.adapter) == 4
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(LOG.encode()))
    with pytest.raises(InputError, match=r"log\.csv\.gz has the same rows as .*log\.csv"):
        read_traffic(tmp_path, load_profile(LLAMA))


@pytest.mark.parametrize("offset_s", [0, 7])
def test_rates_of_two_servers_are_summed(read, offset_s):
    samples = "".join(f"{t},a,x,1\n{t + offset_s},a,y,2\n" for t in range(0, 600, 60))
    log = read(f"time,adapter,pod,rate\n{samples}")
    assert len(log.requests.adapter) == 1800
    assert "An adapter's rates are summed over pod." in log.notes


@pytest.mark.parametrize(
    ("name", "rate"), [("Rate (req/min)", 60), ("Load [req/h]", 3600), ("calls per day", 86_400)]
)
def test_rates_name_gives_their_period(read, name, rate):
    log = read(f"adapter,{name}\na,{rate}\n", columns={"rate": name})
    assert len(log.requests.adapter) / log.span_s == pytest.approx(1, rel=0.01)


def test_prometheus_gauge_is_no_rate(read):
    metric = {"__name__": "vllm:num_requests_running", "model_name": "a"}
    with pytest.raises(InputError, match="num_requests_running', which is no rate"):
        read(json.dumps({"result": [{"metric": metric, "values": [[0, "5"], [60, "5"]]}]}))
