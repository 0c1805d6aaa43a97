"""A plan from a fresh profile of the real CPU server, held against that server."""

import json
import shlex
import subprocess
import sys
from statistics import geometric_mean

import pytest
from support.real_server import micro_server, serving

from loratwin import ServerConfig, Workload, load_profile, simulate

pytestmark = [pytest.mark.vllm, pytest.mark.live_latency]
ADAPTERS = [f"team {number}" for number in range(6)]
# A shared machine's own speed drifts by up to 30% between the profile and the replay.
TPOT_ERROR = 0.35


def loratwin(*words):
    finished = subprocess.run(
        [sys.executable, "-m", "loratwin", *map(str, words), "--json"], stdout=subprocess.PIPE
    )
    return json.loads(finished.stdout)


def traffic_and_target(profile):
    """The rule that sets both from the profile alone, before any request is replayed.

    Each adapter has a request running a fifth of the time. The target lies halfway, in ratio,
    between the twin's p99 TTFT with a slot for every adapter and with one slot.
    """
    count, lengths = len(ADAPTERS), profile.lengths
    lone = simulate(profile, Workload([0.01], [8], lengths), ServerConfig(count))
    rate_per_s = 0.2 / (lone.e2e.mean_ms / 1e3)
    workload = Workload([rate_per_s] * count, [8] * count, lengths, duration_s=600)
    ends = [simulate(profile, workload, ServerConfig(slots)) for slots in (count, 1)]
    return rate_per_s, round(geometric_mean(outcome.ttft.p99_ms for outcome in ends))


def test_twin_predicts_the_verdict_and_tpot_of_the_plan_and_of_one_slot(tmp_path):
    vllm, variables, model, weights = micro_server(tmp_path)
    # A machine's speed drifts, so a stored profile would test the machine and not the twin.
    profiling = ["profile", "--device", "cpu", "--effort", "quick", "--ranks", "8"]
    subprocess.run([sys.executable, "-m", "loratwin", *profiling, "--out", tmp_path], check=True)
    rate_per_s, target_ms = traffic_and_target(load_profile(tmp_path / "profile.json"))
    rates, table, out = tmp_path / "rates.csv", tmp_path / "adapters.csv", tmp_path / "plan"
    rates.write_text("adapter,rate\n" + "".join(f"{n},{rate_per_s:.4f}\n" for n in ADAPTERS))
    table.write_text("adapter,rank,path\n" + "".join(f"{n},8,{weights}\n" for n in ADAPTERS))

    plan = loratwin(
        *("plan", rates, "--adapters", table, "--profile", tmp_path / "profile.json", "--out", out),
        *("--ttft-p99", f"{target_ms}ms", "--tpot", "1s"),
    )
    assert plan["meets_target"] and len(plan["gpus"]) == 1
    # The testbed's model is only a shape, so it has no weights or tokenizer to load.
    _, _, _, *flags = shlex.split((out / "serve.sh").read_text().splitlines()[-1])
    line = [vllm, "serve", model, *flags, "--load-format", "dummy", "--skip-tokenizer-init"]

    results = []
    for slots in (plan["gpus"][0]["max_loras"], 1):
        with serving([*line, "--max-loras", str(slots)], variables, tmp_path / "log") as url:
            results.append(
                loratwin("replay", out, "--url", url, "--slots", slots, "--duration", "40s")
            )
        print(f"{slots} slots, {rate_per_s:.2f} requests/s each, {target_ms} ms: {results[-1]}")
    assert [each["predicted"]["p99_ttft_ms"] <= target_ms for each in results] == [True, False]
    assert [each["meets_target"] for each in results] == [True, False]
    for each in results:
        measured_ms = each["measured"]["mean_tpot_ms"]
        assert each["predicted"]["mean_tpot_ms"] == pytest.approx(measured_ms, rel=TPOT_ERROR)
