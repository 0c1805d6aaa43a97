"""Whatever a reader is given, it returns a result or raises `InputError`."""

import gzip
import io
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from measure.published.made_up import MODEL, write_checkout
from support.toy import LLAMA

from loratwin.cli.cases import Common, read_cases
from loratwin.core.errors import InputError
from loratwin.core.estimate import estimate_profile
from loratwin.core.profile import load_profile
from loratwin.core.traces import describe_traffic, read_traffic
from loratwin.core.traces.adapters import read_adapters
from loratwin.core.twin.mechanisms.catalogue import mechanism
from loratwin.core.units import parse_bytes, parse_ms, parse_share
from loratwin.core.workload import Scenario
from loratwin.measure import Measurements
from loratwin.measure.published import import_published

fuzzing = settings(
    max_examples=int(os.environ.get("LORATWIN_FUZZ_EXAMPLES", 150)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
PROFILE = load_profile(LLAMA)
MEASURED = Path(__file__).parents[1] / "resources" / "cpu-micro-llama"
LOG = b"time,adapter,prompt_tokens,output_tokens,rank\n1.5,a,10,20,8\n4,b,30,40,16\n9,a,5,6,8\n"
FRAME = pd.read_csv(io.BytesIO(LOG))
TOKENS = (
    *(b"", b",", b";", b"\n", b"\r", b'"', b"\0", b"\xff", b"-1", b"0", b"1e999", b"9" * 30),
    *(
        b"nan",
        b"null",
        b"true",
        b"[]",
        b"{}",
        b"[[1]]",
        b"2024-13-45",
        b"1/2/2024 3:04",
        b"\\ud800",
    ),
)


def traffic(path):
    return describe_traffic(read_traffic(path, PROFILE))


SAMPLES = {
    "csv": (traffic, LOG),
    "dates": (traffic, FRAME.assign(time=pd.to_datetime(FRAME.time, unit="s")).to_csv().encode()),
    "json lines": (traffic, FRAME.to_json(orient="records", lines=True).encode()),
    "parallel lists": (traffic, json.dumps(FRAME.to_dict("list")).encode()),
    "parquet": (traffic, FRAME.to_parquet()),
    "gzip": (traffic, gzip.compress(LOG, mtime=0)),
    "rates over time": (traffic, b"time,adapter,rate\n0,a,0.5\n60,a,1\n60,b,0.1\n"),
    "named months": (
        traffic,
        b"time;prompt_tokens;output_tokens\n4/Mar/2026:23:59:58 +0000;1.000;2\n"
        b"Mar 5, 2026 1:00:03,5 AM CET;3;4\n",
    ),
    "envelope": (
        traffic,
        b'{"data":[{"ts":1,"usage":{"input_tokens":2,"output_tokens":3}},'
        b'{"ts":2,"tags":[{"key":"usage.input_tokens","value":2}],"output_tokens":3}]}',
    ),
    "rates": (traffic, b"adapter,rate,rank,prompt_tokens\na,0.5,8,100\nb,0.01,16,\n"),
    "adapters": (lambda path: read_adapters(path, PROFILE), b"adapter,rank,path\na,8,x\nb,16,\n"),
    "cases": (
        lambda path: read_cases(path, Common(60, 0, {})),
        f"profile,rates,ranks,adapters,slots\n{LLAMA},0.1 0.2,8 16,4,2\n".encode(),
    ),
    "profile": (lambda path: load_profile(path).lengths, PROFILE.model_dump_json().encode()),
}


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(st.sampled_from(TOKENS) | st.binary(max_size=3))
        content = content[:start] + patch + content[start + draw(st.integers(0, 6)) :]
    return content


@pytest.mark.parametrize("name", SAMPLES)
@fuzzing
@given(data=st.data())
def test_damaged_file_gives_a_result_or_a_message(name, data, tmp_path):
    read, content = SAMPLES[name]
    (tmp_path / "file").write_bytes(data.draw(damaged(content)))
    try:
        assert read(tmp_path / "file") is not None
    except InputError as error:
        assert str(tmp_path) in str(error)


@pytest.fixture(scope="module")
def published_files(tmp_path_factory):
    checkout = write_checkout(tmp_path_factory.mktemp("published"))
    return checkout, sorted(p for p in checkout.rglob("*") if p.is_file() and MODEL in p.parts)


@settings(fuzzing, max_examples=fuzzing.max_examples // 3)
@given(data=st.data())
def test_damaged_published_log_gives_measurements_or_a_message(published_files, data):
    checkout, paths = published_files
    path = paths[data.draw(st.integers(0, len(paths) - 1))]
    whole = path.read_bytes()
    path.write_bytes(data.draw(damaged(whole)))
    try:
        assert len(import_published(checkout)) == 2
    except InputError as error:
        assert str(checkout) in str(error)
    finally:
        path.write_bytes(whole)


@fuzzing
@given(data=st.data())
def test_damaged_measurements_are_read_or_named(data, tmp_path):
    folder = shutil.copytree(MEASURED, tmp_path / "measured", dirs_exist_ok=True)
    path = folder / data.draw(st.sampled_from(sorted(p.name for p in folder.iterdir())))
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    try:
        assert (Measurements.load(folder).steps.step_ms > 0).all()
    except InputError as error:
        assert str(path) in str(error)


@fuzzing
@given(st.text() | st.text("0123456789.,e-+% msinGiBh:=pol", max_size=12))
def test_any_flag_gives_a_value_or_a_message(text):
    for parse in (parse_ms, parse_bytes, parse_share):
        with suppress(InputError):
            assert parse("--flag", text) >= 0
    with suppress(InputError):
        assert max(Scenario.parse(text, "8").rates_per_s) > 0
    with suppress(InputError):
        assert mechanism(f"ageing:max_wait_s={text}").max_wait_s >= 0


@fuzzing
@given(
    st.sampled_from(("hidden_size", "head_dim", "model_type", "architectures", "vocab_size")),
    st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.integers()),
)
def test_any_model_config_gives_an_estimate_or_a_message(key, value):
    sizes = dict.fromkeys(("hidden_size", "num_attention_heads", "num_hidden_layers"), 8)
    config = sizes | {"model_type": "llama", "vocab_size": 100, key: value}
    with suppress(InputError):
        assert estimate_profile("h100-sxm", config, max_model_len=100).memory
