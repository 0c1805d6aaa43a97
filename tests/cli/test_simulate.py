import csv
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy import LLAMA, QWEN

ONE = f"simulate --profile {LLAMA} --rates 0.4,0.05,0.0125 --ranks 8,16,16 --duration 600"
CASES = f"""profile,rates,ranks,adapters,slots,seed,note
{LLAMA},0.4 0.05 0.0125,8 16 16,32,16,3,=first
{QWEN},3.2 1.6,8,64,32,,é
{LLAMA},0.1,32,256,256,0,
"""


def results(loratwin, content, jobs=1):
    Path("cases.csv").write_bytes(content)
    finished = loratwin(f"simulate --cases cases.csv --out out.csv --duration 600 --jobs {jobs}")
    assert finished.code == 0, finished.err
    return list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8").splitlines()))


def test_readable_output_says_that_it_is_simulated(loratwin):
    finished = loratwin(f"{ONE} --adapters 32 --slots 16")
    assert finished.out.startswith("Simulated: 32 adapters in 16 slots")
    assert "TTFT" in finished.out


def test_refusal_to_start_is_a_result_with_null_latencies(loratwin):
    figures = loratwin(f"{ONE} --adapters 384 --slots 384 --json").json
    assert (figures["status"], figures["mean_ttft_ms"]) == ("no_memory", None)


def test_table_keeps_its_rows_in_order_and_agrees_with_the_flags(loratwin):
    rows = results(loratwin, CASES.encode(), jobs=2)
    assert [row["status"] for row in rows] == ["ok", "starved", "no_memory"]
    assert [row["note"] for row in rows] == ["'=first", "é", ""]
    figures = loratwin(f"{ONE} --adapters 32 --slots 16 --seed 3 --json").json
    for name in ("kv_tokens", "offered_tok_s", "total_tok_s", "mean_tpot_ms", "p99_ttft_ms"):
        assert float(rows[0][name]) == pytest.approx(figures[name])


@pytest.mark.parametrize(
    "content",
    [
        CASES.replace("\n", "\r\n").encode("utf-8-sig"),
        CASES.replace(",", ";").encode("cp1252"),
        CASES.replace(",", "\t").encode("utf-16"),
        ("My cases,,\n\n" + CASES.replace("slots", " Slots ") + ",,,\n\n").encode(),
        CASES.replace(",32,16,", ",32.0,16.0,").encode(),
    ],
    ids=["bom-crlf", "semicolons", "utf-16", "title-and-blanks", "floats"],
)
def test_table_as_people_save_it_gives_the_clean_result(loratwin, content):
    assert results(loratwin, content) == results(loratwin, CASES.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CASES.replace("3.2 1.6", "-3"), "cases.csv, line 3: rates has -3"),
        (CASES.replace(",", ";").replace("3.2 1.6", "3,2"), "line 3: rates is '3,2'"),
        (CASES.replace("64,32", "64,many"), "line 3: slots is 'many'"),
        (CASES.replace("8 16 16", "8,16,16"), "line 2: 9 cells under 7 columns"),
        (CASES.replace("slots", "g"), "no column 'slots'"),
        ("", "cases.csv is empty"),
    ],
)
def test_bad_table_is_refused_by_line_and_leaves_the_old_output(loratwin, content, message):
    Path("cases.csv").write_text(content, encoding="utf-8")
    Path("out.csv").write_text("old")
    finished = loratwin("simulate --cases cases.csv --out out.csv")
    assert (finished.code, Path("out.csv").read_text()) == (2, "old")
    assert message in finished.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--adapters 8 --slots 16", "slots is 16"),
        ("--adapters 8 --slots 8 --rates nan", "rates has nan"),
        ("--adapters 8 --slots 8 --profile a100", LLAMA),
        ("--adapters 99999999999 --slots 8", "adapters is 99999999999"),
        ("--adapters 99999 --slots 8 --rates 1000", "over the limit"),
        ("--adapters 8", "Give --slots"),
    ],
)
def test_bad_flags_get_one_message(loratwin, flags, message):
    finished = loratwin(f"{ONE} {flags}")
    assert (finished.code, finished.out, finished.err.count("\n")) == (2, "", 1)
    assert message in finished.err


def test_help_imports_nothing_heavy():
    code = "import sys, loratwin.cli; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_mechanism_changes_the_run_and_is_labelled_a_what_if(loratwin):
    crowded = f"{ONE} --adapters 128 --slots 32"
    assert loratwin(f"{crowded} --json").json["reloads"] > 0
    assert loratwin(f"{crowded} --json --mechanism eviction:policy=lfu").json["reloads"] == 0
    assert "What-if" in loratwin(f"{crowded} --mechanism pool").out


def test_cases_are_read_in_the_encoding_given(loratwin):
    table = f"profile,rates,ranks,adapters,slots,note\n{LLAMA},1,8,2,2,модель\n"
    Path("cases.csv").write_text(table, "koi8-r")
    rows = loratwin("simulate --cases cases.csv --encoding koi8-r --duration 10 --json").json
    assert rows[0]["note"] == "модель"
