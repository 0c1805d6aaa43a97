import bz2
import gzip
import io
import json
import lzma
import os
import threading
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loratwin.core.errors import InputError
from loratwin.core.tables import grid, source
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.read import read_tables
from loratwin.core.tables.table import Column

TEXT = "name,count\ncafé,1\nb,20\n"
ROWS = [{"name": "café", "count": "1"}, {"name": "b", "count": "20"}]
RECORDS = [{"name": "café", "count": 1}, {"name": "b", "count": 20}]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(*paths, **options):
    return read_tables(paths, {"name", "count", "rate"}.__contains__, lambda _: None, **options)


def rows_of(*paths, **options):
    return [cells for table in read(*paths, **options)[0] for _, cells in table.rows()]


@pytest.fixture
def save(tmp_path):
    def write(content, name="table"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


FORMS = {
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "joined gzip": gzip.compress(b"name,count\ncaf\xc3\xa9,1\n") + gzip.compress(b"b,20\n"),
    "zstd parquet": pa.compress(pd.DataFrame(RECORDS).to_parquet(), "zstd", asbytes=True),
    "carriage returns": TEXT.replace("\n", "\r"),
    "utf-16 big-endian": b"\xfe\xff" + TEXT.encode("utf-16-be"),
    "cp1252": TEXT.encode("cp1252"),
    "joined with marks": "\ufeffname,count\ncafé,1\n\n\ufeffname,count\nb,20",
    "title in brackets": "[Export]\n" + TEXT,
    "trailing delimiters": TEXT.replace("\n", ",\n"),
    "workbook": workbook(Log=[["Export"], [], ["Name", "Count"], ["café", 1], [], ["b", 20.0]]),
    "jq": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "pages": "".join(json.dumps({"data": [record], "page": 1}) + "\n" for record in RECORDS),
    "two spellings": JSON_LINES.replace("name", "Name", 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_bytes", [2**20, 64])
def test_every_form_gives_the_same_rows(save, monkeypatch, form, block_bytes):
    monkeypatch.setattr(source, "_BLOCK_BYTES", block_bytes)
    assert rows_of(save(FORMS[form])) == ROWS


def test_line_numbers_do_not_depend_on_where_blocks_end(save, monkeypatch):
    path = save('name,count\r\n"a\r\nb",1\r\n\r\nc,2\r\n')
    for block_bytes in range(1, 12):
        monkeypatch.setattr(source, "_BLOCK_BYTES", block_bytes)
        assert [line for line, _ in read(path)[0][0].rows()] == [2, 5]


def test_encoding_is_stated_unless_it_is_utf8(save):
    assert read(save(TEXT.encode("utf-8-sig")))[1] == []
    assert "is read as utf-16" in read(save(TEXT.encode("utf-16")))[1][0]
    path = save(TEXT.replace("café", "請求").encode("shift_jis"))
    assert rows_of(path, encoding="shift_jis")[0]["name"] == "請求"
    with pytest.raises(InputError, match="--encoding is 'rot13'"):
        read(path, encoding="rot13")


def test_folder_gives_its_files_in_order_with_their_partitions(save, tmp_path):
    save("count\n1\n", "logs/name=caf%C3%A9/part-0.csv")
    save(json.dumps([RECORDS[1]]), "logs/z/later.json")
    for skipped in ("logs/.hidden", "logs/_SUCCESS"):
        save("x", skipped)
    save("", "logs/empty.csv")
    assert rows_of(tmp_path / "logs") == ROWS
    with pytest.raises(InputError, match="Give each file once"):
        read(tmp_path / "logs", tmp_path / "logs/z/later.json")


def test_pipe_and_standard_input_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode()))))
    assert rows_of("-") == ROWS
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(TEXT.encode(),)).start()
    assert rows_of(pipe) == ROWS


def test_workbook_gives_every_sheet_with_the_columns_and_names_the_others(save):
    header, at = ["name", "count"], datetime(2026, 1, 2, 3, 4, 5)
    path = save(workbook(Notes=[["x"]], Mon=[header, [at, 1]], Tue=[header, ["b"]]))
    assert rows_of(path) == [{"name": str(at), "count": "1"}, {"name": "b", "count": ""}]
    assert "'Notes'" in " ".join(read(path)[1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "c\n", "line 4: 1 cell under 2 columns"),
        (TEXT + 'c,"3\n', "line 4: a quote is broken"),
        ('count,name\n1,"a\n2,b\n3,c"\n', "line 2: a quote opens here"),
        ("name,count,\na,1,200\n", "line 2: 3 cells under 2 columns"),
        ("name,Name\na,b\n", "the column 'name' twice"),
        ("# export\n" + JSON_LINES, "text before its JSON"),
        (JSON_LINES + "5\n", "line 3: this is no JSON object"),
        ('{"name": ["a", "b"], "count": [1]}', "count has 1 values"),
        (TEXT.encode() + b"x,1\n" * 100 + b"\xe9,1\n", "not all in one encoding"),
        (TEXT.encode("utf-16-le"), "UTF-16 without its mark"),
        (FORMS["zstd"][:-5], "Cannot read"),
        (FORMS["workbook"][:-50], "damaged workbook"),
    ],
    ids=lambda value: repr(value[:24] if isinstance(value, str) else value[:4]),  # a zip has a date
)
def test_broken_file_is_refused_with_its_cause(save, content, message):
    with pytest.raises(InputError, match=message):
        read(save(content))


@pytest.mark.parametrize(
    "content",
    ['name,count\n"a\nb\nc",1\n\n\nb,2\n', JSON_LINES + "\n", pd.DataFrame(RECORDS).to_parquet()],
    ids=["csv", "json lines", "parquet"],
)
def test_limit_counts_rows_over_all_files_before_any_is_parsed(save, content):
    paths, stages = [save(content, name) for name in "ab"], []
    assert len(rows_of(*paths, max_rows=4)) == 4
    with pytest.raises(InputError, match="over the limit of 3 rows"):
        read(*paths, max_rows=3, report=stages.append)
    assert not any(stage.startswith("Reading") for stage in stages)


def test_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 2**20)
    for path in (save(gzip.compress(b"x" * 2**22)), "/dev/zero"):
        with pytest.raises(InputError, match="a line of over 1 MiB"):
            read(path)


def numbers_of(path):
    (table,), _ = read(path)
    count, rate = (Column.of({table: [key]}) for key in ("count", "rate"))
    numbers = NumberReader([count, rate])
    return numbers.whole(count, 0, 10**7).tolist(), numbers.real(rate, 1e7).tolist()


@pytest.mark.parametrize(
    ("content", "counts", "rates"),
    [
        ("count;rate\n1.200;1.500\n7;0,5\n", [1200, 7], [1500, 0.5]),
        ("count;rate\n1.200;1.500\n7;0.5\n", [1200, 7], [1.5, 0.5]),
        ("count;rate\n1 200;1,500\n1.000.000;1.234,5\n", [1200, 10**6], [1.5, 1234.5]),
        ('count,rate\n"1,000","1,500"\n"2,000",0.5\n', [1000, 2000], [1500, 0.5]),
        ("count,rate\n16.000,1.500\n8.000,0.500\n", [16, 8], [1.5, 0.5]),
        ("count,rate\n1.6E+01,1.500\n8.0,2\n", [16, 8], [1.5, 2]),
        ('[{"count": "1,200", "rate": 1.125}, {"count": 7, "rate": 2}]', [1200, 7], [1.125, 2]),
    ],
)
def test_file_settles_its_own_decimal_mark(save, content, counts, rates):
    assert numbers_of(save(content)) == (counts, rates)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("count;rate\n1;1.500\n", "line 2: rate is '1.500', which reads two ways"),
        ('count,rate\n1,"1,500"\n', "reads two ways"),
        ('[{"count": 1.024, "rate": 1}]', "Give a whole number"),
        ("count,rate\n1_0,1\n", "count is '1_0'"),
    ],
)
def test_number_that_reads_two_ways_is_refused(save, content, message):
    with pytest.raises(InputError, match=message):
        numbers_of(save(content))


CELLS = st.sampled_from(["a", "b c", " d", "e ", "1", "", "name", "é", "---", "\t", "\ufeff", "NA"])
ODD_LINES = st.sampled_from(["", "name,count", "a", "a,1,2", '"a,b",1', "a\rb,1", "a\0,1"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.one_of(*[st.tuples(CELLS, CELLS).map(",".join)] * 4, ODD_LINES), max_size=8),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([16, 2**20]),
)
def test_plain_blocks_read_as_they_do_row_by_row(tmp_path_factory, lines, ending, block_bytes):
    path = tmp_path_factory.getbasetemp() / "plain.csv"
    path.write_bytes(ending.join(["name,count", "z,0", *lines, ""]).encode())

    def found():
        try:
            return [list(table.rows()) for table in read(path)[0]]
        except InputError as error:
            return str(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_BLOCK_BYTES", block_bytes)
        in_blocks = found()
        patch.setattr(grid, "_plain_columns", lambda *_: None)
        assert in_blocks == found()
