import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin import load_profile
from loratwin.paper.studies.logs import Mix

CHECK = f"check log.csv --rank 16 --profile {LLAMA}"


@pytest.fixture
def rows(loratwin):
    log = Mix(40, 10).log(load_profile(LLAMA), 120)
    rows = pd.DataFrame(log.requests._asdict()).rename(columns={"arrival_s": "time"})
    rows = rows[["time", "adapter", "prompt_tokens", "output_tokens"]]
    rows["adapter"] = [log.names[number] for number in rows.adapter]
    rows.to_csv("log.csv", index=False)
    return rows


def checked(loratwin, flags, *words):
    finished = loratwin([*f"{flags} --json".split(), *words])
    assert finished.code < 2, finished.err
    found = json.loads(finished.out)
    assert finished.code == (not found["meets_target"])
    assert found == json.loads(Path("check/check.json").read_text())
    return found


@pytest.mark.charts
def test_enough_slots_meet_the_target(loratwin, rows):
    found = checked(loratwin, f"{CHECK} --slots 40")
    assert found["meets_target"] and found["limit"] is None and found["measured"] is None
    assert found["p50_ttft_ms"] < found["p99_ttft_ms"] < 2000 and found["growth"] > 0
    assert found["worst_adapter"] in set(rows.adapter) and found["worst_window"]["requests"] > 300
    page = Path("check/report.html").read_text()
    assert "LoRA serving check" in page and page.count("<svg") == 4


@pytest.mark.parametrize(
    ("flags", "binds", "flag"),
    [("--slots 4", "slots", "--max-loras"), ("--slots 40 --scale 6", "compute", "--replicas")],
)
def test_miss_says_what_binds_and_the_change_that_mends_it(loratwin, rows, flags, binds, flag):
    found = checked(loratwin, f"{CHECK} {flags}")
    change = found["best_change"]
    assert (found["meets_target"], found["limit"]["binds"]) == (False, binds)
    assert change["flag"].startswith(flag) and change["meets_target"]
    after = checked(loratwin, f"{CHECK} {flags} {change['flag']}")
    assert after["meets_target"] and after["p99_ttft_ms"] == change["p99_ttft_ms"]


def test_far_too_few_slots_get_more_slots_and_not_more_replicas(loratwin):
    examples = Path(__file__).parents[2] / "examples"
    words = [examples / "requests.csv.gz", "--adapters", examples / "adapters.csv"]
    found = checked(loratwin, f"check --profile {LLAMA} --replicas 3 --slots 8", *words)
    assert found["best_change"]["flag"].startswith("--max-loras")
    assert found["best_change"]["flag"] in found["limit"]["advice"]


def test_target_below_an_idle_servers_latency_is_not_blamed_on_replicas(loratwin, rows):
    limit = checked(loratwin, f"{CHECK} --slots 40 --ttft-p99 5ms")["limit"]
    assert "Even alone" in limit["reason"] and "replicas" not in limit["advice"]


@pytest.mark.parametrize("layout", ["placement", "pool"])
def test_spare_of_a_plan_is_checked_too(loratwin, rows, layout):
    plan = loratwin(f"plan log.csv --profile {LLAMA} --spare 1 --layout {layout} --json").json
    found = checked(loratwin, "check log.csv --plan plan")
    assert found["meets_target"] and found["growth"] == pytest.approx(plan["growth"], abs=0.1)
    more = f"check log.csv --plan plan --scale {1.2 * (1 + plan['growth'])}"
    assert "after the loss" in checked(loratwin, more)["limit"]["reason"]
    bare = checked(loratwin, f"{more} --spare 0")
    assert bare["meets_target"]
    assert bare["stretch"]["rate_per_s"] == pytest.approx(
        bare["scale"] * plan["stretch"]["rate_per_s"]
    )


def test_server_that_will_not_start_misses(loratwin, rows):
    found = checked(loratwin, f"{CHECK} --slots 400 --max-lora-rank 256")
    assert found["limit"]["binds"] == "kv_memory" and "will not start" in found["limit"]["reason"]


@pytest.mark.parametrize("layout", ["placement", "pool"])
def test_plan_is_checked_with_its_own_profile_ranks_and_target(loratwin, rows, layout):
    plan = loratwin(
        f"plan log.csv --rank 32 --profile {LLAMA} --gpus 2 --ttft-p99 1s --layout {layout} --json"
    ).json
    found = checked(loratwin, "check log.csv --plan plan")
    for key in ("meets_target", "target", "layout", "p99_ttft_ms", "mean_tpot_ms", "adapters"):
        assert found[key] == plan[key]
    assert not checked(loratwin, "check log.csv --plan plan --scale 10")["meets_target"]


def test_placement_is_checked_on_a_log_that_leaves_a_server_idle(loratwin, rows):
    plan = loratwin(f"plan log.csv --profile {LLAMA} --gpus 2 --json").json
    rows[rows.adapter == plan["gpus"][1]["adapters"][0]].to_csv("one.csv", index=False)
    found = checked(loratwin, "check one.csv --plan plan")
    assert found["meets_target"] and len(found["gpus"]) == 2
    rows.assign(adapter="stranger").to_csv("new.csv", index=False)
    assert list(checked(loratwin, "check new.csv --plan plan")["placed_adapters"]) == ["stranger"]
    finished = loratwin("check new.csv --plan plan --rank 64")
    assert finished.code == 2 and "can load the new 'stranger'" in finished.err


def test_pasted_line_equals_its_flags(loratwin, rows):
    line = """CUDA_VISIBLE_DEVICES=0 vllm serve qwen2.5-7b --port 8001 --enable-lora \\
        --max_loras=12 --max-cpu-loras 40 --max-model-len 8K > vllm.log 2>&1 &"""
    base = "check log.csv --rank 16 --gpu-type l40s"
    pasted = checked(loratwin, base, "--serve", line)
    flags = checked(loratwin, f"{base} --base-model qwen2.5-7b --slots 12 --max-model-len 8192")
    assert pasted["gpus"] == flags["gpus"] and pasted["p99_ttft_ms"] == flags["p99_ttft_ms"]


def test_requests_over_the_context_are_named_as_refused(loratwin, rows):
    rows.loc[5, "prompt_tokens"] = 9000
    rows.to_csv("log.csv", index=False)
    limit = checked(loratwin, f"{CHECK} --slots 40 --max-model-len 8192")["limit"]
    assert limit["binds"] == "long_request" and "refuses 1 request " in limit["reason"]


@pytest.mark.parametrize("columns", [("ttft_ms", "tpot_ms"), ("ttft_s", "e2e_s")])
def test_measured_latencies_stand_beside_the_simulated(loratwin, rows, columns):
    values = {"ttft_ms": 250, "tpot_ms": 90, "ttft_s": 0.25}
    values["e2e_s"] = 0.25 + 0.09 * (rows.output_tokens - 1)
    rows.assign(**{name: values[name] for name in columns}).to_csv("log.csv", index=False)
    measured = checked(loratwin, f"{CHECK} --slots 40")["measured"]
    assert measured == {"p50_ttft_ms": 250, "p99_ttft_ms": 250, "mean_tpot_ms": 90}
    finished = loratwin(f"{CHECK} --slots 40")
    assert "250 ms" in finished.out and "The log disagrees" in finished.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Say what to check"),
        ("--slots 0", "LoRA is off"),
        ("--slots 8 --max-lora-rank 8", "would not load it"),
        ("--slots 8 --max-lora-rank 20", "vLLM takes"),
        ("--slots 8 --cpu-slots 2", "--max-cpu-loras"),
        ("--slots 8 --spare 1", "leaves no server"),
        ("--serve 'vllm serve m -q awq'", "cannot change a stored profile"),
        ("--slots 8 --replicas 0", "--replicas is 0"),
        ("--slots 8 --scale 0", "--scale is 0"),
        ("--serve 'python app.py'", "no `vllm serve`"),
        ("--serve 'vllm serve m -pp 2'", "does not model"),
        ("--serve 'vllm serve m --max-loras many'", "--max-loras"),
        ("--serve 'vllm serve a; vllm serve b'", "several servers"),
    ],
)
def test_bad_flags_get_one_message_and_write_nothing(loratwin, rows, flags, message):
    finished = loratwin(shlex.split(f"{CHECK} {flags}"))
    assert (finished.code, Path("check").exists()) == (2, False)
    assert message in finished.err and "Traceback" not in finished.err
