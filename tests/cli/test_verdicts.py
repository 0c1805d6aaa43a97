"""The three verdicts, and the margin that they rest on."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.toy import LLAMA

import loratwin as api

FAULTS = Path(__file__).parents[1] / "faults"
ESTIMATE = "--gpu-type l40s --model llama-3.1-8b --max-model-len 4096"
CHECK = f"check log.csv --rank 16 --slots 6 {ESTIMATE}"
PLAN = f"plan log.csv --rank 16 {ESTIMATE}"


@pytest.fixture
def answer(loratwin):
    count, generator = 1500, np.random.default_rng(0)
    columns = {"time": generator.exponential(0.1, count).cumsum()}
    columns |= {"adapter": [f"a{n % 6}" for n in range(count)], "prompt_tokens": 300}
    pd.DataFrame(columns | {"output_tokens": 100}).to_csv("log.csv", index=False)

    def run(words):
        finished = loratwin(f"{words} --json")
        assert finished.code < 2, finished.err
        found = json.loads(finished.out)
        assert found["meets_target"] == (found["verdict"] == "meets") == (finished.code == 0)
        return found

    return run


def tpot_flag(answer, times):
    """A target that many times the TPOT that one server has with the headroom, as estimated."""
    return f"--tpot {times * answer(f'{CHECK} --slower 0%')['worst_window']['mean_tpot_ms']:.2f}ms"


@pytest.mark.parametrize(("times", "verdict"), [(2, "meets"), (1.1, "unsure"), (0.9, "misses")])
def test_check_gives_one_of_three_verdicts(answer, times, verdict):
    found = answer(f"{CHECK} {tpot_flag(answer, times)}")
    assert found["verdict"] == verdict and found["slower"] > 0.1 and not found["warnings"]
    if verdict == "misses":
        assert found["slower_tolerated"] is None
    else:
        assert (found["slower_tolerated"] >= found["slower"]) == (verdict == "meets")


def test_slower_tolerated_is_where_the_verdict_turns(answer):
    words = f"{CHECK} {tpot_flag(answer, 1.5)}"
    most_pct = round(100 * answer(words)["slower_tolerated"])
    verdicts = [answer(f"{words} --slower {pct}%")["verdict"] for pct in (most_pct, most_pct + 1)]
    assert verdicts == ["meets", "unsure"]


def test_margin_moves_the_verdict_and_not_the_predicted_latencies(answer):
    plain, cautious = (answer(f"{CHECK} --slower {share}") for share in ("0%", "40%"))
    assert plain["mean_tpot_ms"] == cautious["mean_tpot_ms"]
    assert cautious["with_headroom"]["mean_tpot_ms"] > 1.4 * plain["with_headroom"]["mean_tpot_ms"]


def test_unsure_answer_names_a_command_that_would_settle_it(loratwin, answer):
    finished = loratwin(f"{CHECK} {tpot_flag(answer, 1.1)}")
    assert "Unsure: 1 GPU meets the target as profiled" in finished.out and not finished.err
    (line,) = (line for line in finished.out.splitlines() if "loratwin profile" in line)
    words = shlex.split(line.partition(": loratwin ")[2])
    assert words[:5] == ["profile", "--url", "URL", "--gpu-type", "l40s"]
    assert "--max-model-len 4096" in words[words.index("--serve") + 1]


def test_plan_buys_the_margin_and_says_what_would_do_without(answer):
    target = tpot_flag(answer, 1.1)
    plan, bold = answer(f"{PLAN} {target}"), answer(f"{PLAN} {target} --slower 0% --out bold")
    assert plan["verdict"] == "meets" and plan["slower_tolerated"] >= plan["slower"]
    assert len(plan["gpus"]) > plan["gpus_as_estimated"] == len(bold["gpus"]) == 1
    assert answer(f"{PLAN} {target} --gpus 1 --out one")["verdict"] == "unsure"
    assert answer("check log.csv --plan plan")["slower"] == plan["slower"]
    assert answer("check log.csv --plan bold")["verdict"] == "meets"
    assert answer(f"check log.csv --plan bold {ESTIMATE}")["verdict"] == "unsure"


def test_plan_that_no_fleet_can_meet_with_the_margin_is_unsure(answer):
    plan = answer(f"{PLAN} {tpot_flag(answer, 1.1)} --slower 100%")
    assert (plan["verdict"], len(plan["gpus"]), plan["gpus_as_estimated"]) == ("unsure", 1, 1)


def test_python_has_the_same_margin(answer):
    profile = api.estimate_profile("l40s", "llama-3.1-8b", max_model_len=4096)
    log = api.read_traffic("log.csv", profile, rank=16)
    assert api.make_plan(profile, log).slower == answer(PLAN)["slower"]
    assert api.make_plan(profile, log, slower=0.3).slower == 0.3


def test_recommend_carries_fewer_adapters_on_a_slower_server(answer):
    words = f"recommend --profile {LLAMA} --rates 0.4,0.05 --ranks 16 --ttft-p99 2s"
    usual, slow = answer(words), answer(f"{words} --slower 100%")
    assert usual["slower"] == 0.08 and slow["adapters"] < usual["adapters"]
    assert slow["verdict"] == "meets" and slow["slower_tolerated"] >= 1


def test_load_at_which_a_real_b200_queued_for_seconds_does_not_pass(loratwin, answer):
    flags = "--rank 16 --gpu-type b200-sxm --model llama-3.1-8b --vllm-version 0.31.0"
    flags += " --max-num-seqs 256 --slots 1 --max-lora-rank 64"
    assert not answer(f"check {FAULTS / 'servers/b200.csv.gz'} {flags}")["meets_target"]


def test_sites_own_weights_reach_the_plan_its_gateway_and_its_check(answer):
    rule = "scorers:queue=2,kv_cache=2,prefix=3,lora=2"
    assert answer(f"{PLAN} --layout pool --router {rule}")["router"] == rule
    (profile,) = yaml.safe_load(Path("plan/gateway.yaml").read_text())["schedulingProfiles"]
    assert [each.get("weight") for each in profile["plugins"]] == [None, 2, 2, 3, 2]
    assert answer("check log.csv --plan plan")["router"] == rule


@pytest.mark.parametrize("flag", ["--slower 30", "--slower -5%", "--router scorers:cue=1"])
def test_bad_margin_or_weight_gets_one_message(loratwin, answer, flag):
    finished = loratwin(f"{CHECK} {flag}")
    assert finished.code == 2 and finished.err.count("\n") == 1


def test_server_without_lora_needs_no_rank(loratwin, answer):
    rows = pd.read_csv("log.csv").drop(columns="adapter")
    rows.assign(model="llama-3.1-8b").to_csv("log.csv", index=False)
    assert answer(f"check log.csv --slots 0 {ESTIMATE}")["adapters"] == []
    assert loratwin(f"memory --slots 0 {ESTIMATE} --json").json["slots_gib"] == 0
    assert "Give --rank" in loratwin(f"memory --slots 1 {ESTIMATE}").err
