"""`loratwin calibrate` on the records of a made-up server that is slower than its estimate."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from loratwin import Replay, ServerConfig, estimate_profile, load_profile, simulate
from loratwin.core.traces import read_traffic
from loratwin.measure.calibrate.parts import OF_THE_HOST, PARTS, with_factors
from loratwin.measure.observe.logs import observations_of

SERVER = "--gpu-type h100-sxm --model llama-3.1-8b"
ESTIMATE = estimate_profile("h100-sxm", "llama-3.1-8b")
TRUTH = with_factors(ESTIMATE, {name: 1 if name in OF_THE_HOST else 1.5 for name in PARTS})
CONFIG = ServerConfig(8, cold_start=False)


def traffic(arrival_s, seed=0, concurrency=None):
    generator, count = np.random.default_rng(seed), len(arrival_s)
    columns = (generator.integers(*ends, count) for ends in ((0, 8), (50, 900), (20, 200)))
    return Replay(arrival_s, *columns, [16] * 8, concurrency=concurrency)


def rows_of(replay):
    done = pd.DataFrame(simulate(TRUTH, replay, CONFIG).requests)
    done["output_tokens"] = (1 + (done.e2e_ms - done.ttft_ms) / done.tpot_ms).round().astype(int)
    done = done.sort_values(["arrival_s"], kind="stable").reset_index(drop=True)
    done["prompt_tokens"] = replay.requests.prompt_tokens
    done["adapter"] = "a" + done.adapter.astype(str)
    return done.rename(columns={"arrival_s": "time"})


def rising():
    return traffic(120 * np.sqrt(np.sort(np.random.default_rng(1).random(1500))))


def tpot_error(path, config=CONFIG, replay=None):
    replay = replay or traffic(np.arange(600) / 30, seed=9)
    ours, true = (
        simulate(each, replay, config).tpot.mean_ms for each in (load_profile(path), TRUTH)
    )
    return abs(ours / true - 1)


def test_log_corrects_the_estimate_and_plans_say_so(loratwin):
    rows_of(rising()).to_csv("log.csv", index=False)
    found = loratwin(f"calibrate log.csv {SERVER} --max-loras 8 --kv-tokens 300032 --json").json
    assert found["estimate_errors"]["tpot_pct"] > 25 and found["held_out_errors"]["tpot_pct"] < 5
    assert (found["cost_basis"]["step"], found["cost_basis"]["disk_load"]) == (
        "observed",
        "estimated",
    )
    assert tpot_error("calibrated/profile.json") < 0.05
    assert load_profile("calibrated/profile.json").kv_tokens(8, 16) == 300_032
    plan = loratwin("plan log.csv --profile calibrated/profile.json --json").json
    assert "held-out runs" in plan["basis"] and plan["slower"] <= 0.1
    refused = loratwin(f"estimate {SERVER} --out calibrated/profile.json")
    assert refused.code == 2


def test_guidellm_results_are_read_as_a_log(loratwin):
    names = {
        "time": "request_start_time",
        "ttft_ms": "time_to_first_token_ms",
        "tpot_ms": "inter_token_latency_ms",
    }
    rows = rows_of(rising()).drop(columns=["e2e_ms"]).rename(columns=names)
    requests = {"successful": json.loads(rows.to_json(orient="records"))}
    Path("benchmarks.json").write_text(json.dumps({"benchmarks": [{"requests": requests}]}))
    assert loratwin(f"calibrate benchmarks.json {SERVER} --slots 8").code == 0
    assert tpot_error("calibrated/profile.json") < 0.05


def test_closed_loop_is_told_from_random_arrivals(tmp_path):
    for replay, clients in ((traffic(np.zeros(1200), concurrency=24), {24}), (rising(), {None})):
        rows_of(replay).to_csv(tmp_path / "log.csv", index=False)
        log = read_traffic(tmp_path / "log.csv", ESTIMATE, with_latencies=True)
        found = observations_of(log, CONFIG, "log")
        assert {each.traffic.concurrency for each in found} == clients


def base_run(clients):
    return Replay([0] * 200, [-1] * 200, [500] * 200, [100] * 200, [], concurrency=clients)


def as_vllm_bench(clients):
    outcome = simulate(TRUTH, base_run(clients), ServerConfig(0))
    return {
        "completed": 200,
        "total_input_tokens": 100_000,
        "total_output_tokens": 20_000,
        "request_rate": "inf",
        "max_concurrency": clients,
        "output_throughput": outcome.output_tok_s,
        "mean_ttft_ms": outcome.ttft.mean_ms,
        "median_ttft_ms": outcome.ttft.p50_ms,
        "mean_tpot_ms": outcome.tpot.mean_ms,
    }


def as_aiperf(clients):
    ours = as_vllm_bench(clients)
    ttft = {"unit": "ms", "avg": ours["mean_ttft_ms"], "p50": ours["median_ttft_ms"]}
    return {
        "request_count": {"avg": 200.0},
        "input_sequence_length": {"avg": 500},
        "output_sequence_length": {"avg": 100},
        "output_token_throughput": {"avg": ours["output_throughput"]},
        "time_to_first_token": ttft,
        "inter_token_latency": {"unit": "s", "avg": ours["mean_tpot_ms"] / 1e3},
        "input_config": {"loadgen": {"concurrency": clients}},
    }


@pytest.mark.parametrize(
    ("layout", "encoding"), [(as_vllm_bench, "utf-8"), (as_aiperf, "utf-8-sig")]
)
def test_folder_of_summaries_corrects_the_estimate(loratwin, layout, encoding):
    Path("runs").mkdir()
    for clients in (1, 8, 32, 96):
        Path(f"runs/{clients}.json").write_text(json.dumps(layout(clients), indent=2), encoding)
    found = loratwin(f"calibrate runs {SERVER} --json").json
    assert (
        found["held_out_errors"]["throughput_pct"] < 5 < found["estimate_errors"]["throughput_pct"]
    )
    assert tpot_error("calibrated/profile.json", ServerConfig(0), base_run(16)) < 0.05


def test_one_result_gives_a_profile_that_says_it_is_unchecked(loratwin):
    Path("run.json").write_text(json.dumps(as_vllm_bench(8)))
    for _ in range(2):
        finished = loratwin(f"calibrate run.json {SERVER}")
        assert finished.code == 0 and "UNCHECKED" in finished.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"bare.csv {SERVER} --slots 8", "no measured latencies"),
        (f"log.csv {SERVER}", "--max-loras"),
        ("log.csv --model llama-3.1-8b", "--gpu-type"),
        (f"log.csv {SERVER} --slots 8 --kv-tokens 9000000", "more than"),
        (f"log.csv {SERVER} --slots 8 --kv-tokens 128", "no room"),
        (f"log.csv {SERVER} --slots 8 --out mine", "profile.json"),
        (f"cut.json {SERVER}", "cut.json is no valid JSON"),
        (f"bare.json {SERVER}", "no TTFT"),
        (f"failed.json {SERVER}", "completed"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(loratwin, words, message):
    rows = rows_of(traffic(np.arange(100.0)))
    rows.to_csv("log.csv", index=False)
    rows.drop(columns=["ttft_ms", "tpot_ms", "e2e_ms"]).to_csv("bare.csv", index=False)
    Path("cut.json").write_text(json.dumps(as_vllm_bench(1))[:-20])
    Path("failed.json").write_text(json.dumps(as_vllm_bench(1) | {"completed": 0}))
    Path("bare.json").write_text(json.dumps(dict(list(as_vllm_bench(1).items())[:5])))
    Path("mine").mkdir()
    Path("mine/profile.json").write_text("mine")
    finished = loratwin(f"calibrate {words}")
    assert (finished.code, finished.err.count("Error"), Path("calibrated").exists()) == (
        2,
        1,
        False,
    )
    assert message in finished.err and Path("mine/profile.json").read_text() == "mine"
