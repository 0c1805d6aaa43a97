"""Tiers, the day's schedule, and what-ifs, as a platform's operator meets them."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.days import PAID, write_day
from support.faults import H

from loratwin.plan.fleet import Route, Servers
from loratwin.plan.schedule import without_idle
from loratwin.plan.timetable import Timetable

PEAK = {"hours": (14, 14.5), "rate_per_s": 19}
SCHEDULE = f"{H} --layout pool --schedule 1h"


@pytest.fixture
def answer(loratwin):
    def run(command):
        finished = loratwin([*shlex.split(command), "--json"])
        assert finished.code in (0, 1), finished.err
        found = json.loads(finished.out)
        assert finished.code == (not found["meets_target"])
        return found

    return run


@pytest.fixture(scope="module")
def peak(tmp_path_factory):
    return write_day(tmp_path_factory.mktemp("logs") / "peak.csv", **PEAK)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    return write_day(tmp_path_factory.mktemp("logs") / "day.csv", 8, 5)


@pytest.mark.charts
def test_each_tier_meets_its_own_target_on_fewer_gpus_than_the_strictest_needs(answer, peak):
    strict = answer(f"plan {peak} {H} --ttft-p99 1s --tpot 25ms --out strict")
    plan = answer(f"plan {peak} {H} --ttft-p99 10s {PAID}")
    paid, free = plan["tiers"]
    assert strict["meets_target"] and plan["meets_target"] and strict["tiers"] == []
    assert len(plan["gpus"]) < len(strict["gpus"])
    assert (paid["name"], paid["adapters"], free["name"], free["adapters"]) == (
        "paid",
        5,
        "free",
        15,
    )
    assert paid["judged_mean_tpot_ms"] <= 25 < free["judged_mean_tpot_ms"] <= 100
    assert paid["requests"] + free["requests"] == len(pd.read_csv(peak))
    assert paid["worst_adapters"][0] in Path("plan/report.html").read_text().partition("Slowest")[2]

    check = answer(f"check {peak} --plan plan --tier paid:tpot=12ms")
    assert [tier["meets_target"] for tier in check["tiers"]] == [False, True]
    assert check["worst_window"]["tier"] == "paid" and not check["meets_target"]
    assert check["limit"]["binds"] == "compute"  # no request waits too long


def test_table_of_tiers_needs_no_ranks_and_wins_over_the_log(answer, peak):
    Path("tiers.csv").write_text("Adapter;Tier\ntenant-01;GOLD\ntenant-00; gold.\n")
    plan = answer(f"plan {peak} {H} --adapters tiers.csv --tier Gold:tpot=50ms")
    assert [(t["name"], t["adapters"]) for t in plan["tiers"]] == [("gold", 2), ("free, paid", 18)]
    assert plan["tiers"][0]["target"] == {"ttft_p99_ms": 2000, "tpot_ms": 50, "headroom": 0.2}


def test_adapter_that_changes_its_tier_within_the_log_gets_the_stricter(answer, peak):
    table = pd.read_csv(peak)
    table.loc[table.index[table.adapter == "tenant-01"][-1], "tier"] = "paid"
    table.to_csv("log.csv", index=False)
    assert answer(f"check log.csv {H} --slots 20 --replicas 4 {PAID}")["tiers"][0]["adapters"] == 6


def write_slot_bound_tiers():
    """So few slots start on this GPU that requests wait for one."""
    rows = [f"t{n},0.018,{'free' if n % 8 else 'paid'},64,200,60" for n in range(64)]
    Path("rates.csv").write_text(
        "\n".join(["adapter,rate,tier,rank,prompt_tokens,output_tokens", *rows])
    )
    return (
        "rates.csv --gpu-type l4 --model llama-3.1-8b --max-model-len 4096 --slower 0% --tpot 200ms"
    )


def test_priorities_are_used_where_they_save_a_gpu_and_the_deploy_files_set_them(answer):
    given = f"{write_slot_bound_tiers()} --ttft-p99 60s --tier paid:ttft-p99=8s"
    plan = answer(f"plan {given}")
    (gpu,) = plan["gpus"]
    assert plan["meets_target"] and gpu["by_priority"]
    for name in ("serve.sh", "kubernetes.yaml"):
        assert "--scheduling-policy" in Path("plan", name).read_text()
    entries = yaml.safe_load(Path("plan/litellm.yaml").read_text())["model_list"]
    sent = {e["model_name"]: e["litellm_params"]["extra_headers"] for e in entries}
    assert (sent["t0"], sent["t1"]) == ({"X-Vllm-Priority": "-1"}, {"X-Vllm-Priority": "0"})
    assert pd.read_csv("plan/routing.csv", index_col=0).priority["t8"] == -1

    assert answer("check rates.csv --plan plan")["meets_target"]
    without = answer("check rates.csv --plan plan --scheduling-policy fcfs")
    assert not without["meets_target"]
    assert "--scheduling-policy priority" in without["best_change"]["flag"]


def test_no_priorities_where_they_save_nothing(answer, peak):
    plan = answer(f"plan {peak} {H} --tier paid:ttft-p99=1.9s")
    assert not any(gpu["by_priority"] for gpu in plan["gpus"])
    assert "priority" not in Path("plan/litellm.yaml").read_text().lower()


def keda_replicas(spec, minute):
    def is_active(trigger):
        start, end = (
            int(m) + 60 * int(h) for m, h, *_ in map(str.split, map(trigger.get, ("start", "end")))
        )
        return (minute - start) % 1440 < (end - start) % 1440

    triggers = [each["metadata"] for each in spec["triggers"]]
    active = [int(each["desiredReplicas"]) for each in triggers if is_active(each)]
    return max(spec["minReplicaCount"], *active, 0)


@pytest.mark.charts
def test_schedule_follows_the_day_and_keda_has_each_replica_ready_in_time(answer, day):
    plan = answer(f"plan {day} {SCHEDULE} --startup 10min --price 2")
    replicas = [period["replicas"] for period in plan["schedule"]]
    assert plan["meets_target"] and len(replicas) == 24
    assert replicas[14] == max(replicas) == len(plan["gpus"]) > replicas[3] == 1
    assert sum(replicas) < plan["gpu_hours_per_day"] < 0.7 * 24 * max(replicas)
    assert plan["cost_per_month"] == pytest.approx(2 * plan["gpu_hours_per_day"] * 730 / 24)
    spec = yaml.safe_load(Path("plan/keda.yaml").read_text())["spec"]
    for minute in range(1440):
        wanted = max(replicas[minute // 60], replicas[(minute + 10) // 60 % 24])
        assert keda_replicas(spec, minute) == wanted

    assert answer(f"check {day} --plan plan")["meets_target"]
    write_day("night.csv", 8, 5, peak_hour=4)
    assert not answer("check night.csv --plan plan")["meets_target"]
    assert answer(f"check night.csv --plan plan --replicas {max(replicas) + 1}")["meets_target"]


def test_hours_that_the_log_lacks_keep_every_replica_and_spares_serve_all_day(answer, day):
    plan = answer(f"plan {day} {SCHEDULE} --since 05:30 --until 16:00 --spare 1")
    replicas = [period["replicas"] for period in plan["schedule"]]
    assert plan["meets_target"] and 2 <= replicas[6] < len(plan["gpus"])
    assert {*replicas[:6], *replicas[16:]} == {len(plan["gpus"])}


def test_replica_that_never_serves_is_left_out():
    servers = Servers(None, None, 8, timetable=Timetable(8 * 3600, 0, (5, 1, 2)))
    route = without_idle(Route((), servers).surviving(1))
    assert (route.servers.replicas, route.servers.timetable.resting) == (7, (4, 0, 1))
    assert route.after_losses[0].servers == route.servers._replace(replicas=6)


def test_next_day_is_checked_with_a_place_for_newcomers_and_planned_beside_today(answer, peak):
    monday = answer(f"plan {peak} {H} --ttft-p99 10s {PAID} --price 2 --out monday")
    write_day("tuesday.csv", 22, seed=1, **PEAK)
    check = answer("check tuesday.csv --plan monday")
    assert list(check["placed_adapters"]) == ["tenant-20", "tenant-21"]
    assert check["planned"]["p99_ttft_ms"] == monday["p99_ttft_ms"]
    held = all(each["within_target"] == each["stretches"] for each in check["held"])
    assert held == check["meets_target"] and check["held"][0]["within_target"] > 10
    overrun = answer("check tuesday.csv --plan monday --scale 3")["held"][0]
    assert overrun["within_target"] < overrun["stretches"]

    tuesday = answer("plan tuesday.csv --from monday --out tuesday")
    assert tuesday["today"]["p99_ttft_ms"] == check["p99_ttft_ms"]
    assert tuesday["today"]["cost_per_month"] == monday["cost_per_month"]
    assert 0 < len(tuesday["rollout"]["restarted_servers"]) <= 2
    assert "Today and proposed" in Path("tuesday/report.html").read_text()


@pytest.mark.parametrize("layout", ["placement", "pool"])
def test_like_traffic_restarts_nothing(answer, peak, layout):
    answer(f"plan {peak} {H} --layout {layout} --out monday")
    write_day("tuesday.csv", seed=1, hours=PEAK["hours"], rate_per_s=18)
    plan = answer("plan tuesday.csv --from monday --out tuesday")
    assert plan["rollout"] == {"restarted_servers": [], "spare_gpus": 0, "steps": []}
    before, after = (
        list(yaml.safe_load_all(Path(day, "kubernetes.yaml").read_text()))
        for day in ("monday", "tuesday")
    )
    assert before == after


def test_what_ifs_stand_side_by_side(answer, loratwin, peak):
    plan = answer(f"plan {peak} {H} --out now")
    twice = answer(f"plan {peak} {H} --scale 2 --out twice")
    assert len(twice["gpus"]) > len(plan["gpus"]) and twice["meets_target"]
    assert answer(f"check {peak} --plan twice --scale 2")["meets_target"]
    larger = answer(f"check {peak} --plan now --model qwen3-14b --out larger")
    assert "Qwen3-14B" in larger["model"] and larger["mean_tpot_ms"] > plan["mean_tpot_ms"]
    found = loratwin("compare now twice larger --price 1 --json").json
    assert [each["cost_per_month"] for each in found.values()] == [
        730 * len(each["gpus"]) for each in (plan, twice, plan)
    ]
    assert "Qwen3-14B" in loratwin("compare now twice larger").out
    assert answer(f"plan {peak} {H} --today larger")["today"]["verdict"] == larger["verdict"]
    growths = [room["growth"] for room in plan["room"]]
    assert growths[0] > growths[1] == plan["growth"] > growths[2]


@pytest.mark.parametrize(
    "window",
    [
        "--since 14:10 --until 14:20",
        "--since 2026-12-22T15:10+01:00 --until 2026-12-22T14:20",
        "--since 10min --until 20min",
    ],
)
def test_window_of_time(answer, peak, window):
    check = answer(f"check {peak} {H} --slots 20 --replicas 4 {window}")
    times = pd.to_datetime(pd.read_csv(peak).time)
    wanted = times.between("2026-12-22 14:10", "2026-12-22 14:20").sum()
    assert sum(each["requests"] for each in check["adapters"]) == pytest.approx(wanted, abs=5)


def test_table_of_rates_adds_tenants_all_through_a_log(answer, peak):
    Path("more.csv").write_text("adapter,rate,rank,tier\nnext,2,32,paid\ntenant-19,1,,\n")
    alone = answer(f"check {peak} {H} --slots 20 --replicas 4")["adapters"]
    check = answer(f"check {peak} more.csv {H} --slots 20 --replicas 4 {PAID}")
    new, *others = check["adapters"]
    assert (new["name"], new["rank"], new["tier"]) == ("next", 32, "paid")
    assert new["requests"] == pytest.approx(3600, abs=5)
    gained = np.subtract(*([each["requests"] for each in own] for own in (others, alone)))
    assert gained.tolist() == [0] * 19 + [pytest.approx(1800, abs=5)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tier paid", "Give a name, and ttft-p99, tpot or both"),
        ("--tier paid:p50=1s", "Give a name, and ttft-p99, tpot or both"),
        ("--tier paid:tpot=25", "--tier paid's tpot is '25'"),
        ("--tier paid:tpot=0ms", "TPOT target"),
        ("--tier paid:tpot=9ms --tier PAID:tpot=5ms", "twice"),
        ("--tier gold:tpot=25ms", "No adapter is in the tier 'gold'. Give one of 'free', 'paid'."),
        (f"{PAID} --columns tier=-", "Add a column named tier"),
        ("--schedule 1h", "Give --layout pool"),
        ("--layout pool --schedule 1min", "a server takes 5 min to start"),
        ("--layout pool --schedule 7h", "divide a day"),
        ("--layout pool --schedule 1h", "too little for a schedule"),
        ("--startup 1min", "Give --schedule"),
        ("--since noon", "Give a time such as 14:00"),
        ("--since 18:00", "Give one window, from 2026-12-22 14:00:00 UTC"),
        ("--scale 0", "--scale"),
        ("--price 0", "--price"),
        ("--today .", "neither check.json nor plan.json"),
    ],
)
def test_bad_input_gets_one_message(loratwin, peak, flags, message):
    finished = loratwin(f"plan {peak} {H} {flags}")
    assert finished.code == 2 and message in finished.err and finished.err.count("\n") == 1
    assert not Path("plan").exists()


def test_cheapest_gpu_with_a_schedule_is_priced_by_its_hours(answer, day):
    flags = "--model llama-3.1-8b --layout pool --schedule 3h"
    flags += " --tensor-parallel 1 --max-num-batched-tokens 8192"
    plan = answer(f"plan {day} --gpu-type h100-sxm=2 {flags}")
    assert (
        plan["gpu_types"][0]["cost_per_month"]
        == plan["cost_per_month"]
        < 2 * 730 * len(plan["gpus"])
    )


def test_price_stays_with_its_gpu_and_every_rank_also_holds_with_newcomers(answer, peak):
    monday = answer(f"plan {peak} {H} --price 2 --out monday")
    other = answer(f"plan {peak} --from monday --gpu-type h200-sxm --out other")
    assert (other["cost_per_month"], other["today"]["cost_per_month"]) == (
        None,
        monday["cost_per_month"],
    )
    write_day("tuesday.csv", 22, seed=1, **PEAK)
    check = answer("check tuesday.csv --plan monday --every-rank 64")
    assert {adapter["rank"] for adapter in check["adapters"]} == {64} and check["cost_per_month"]


def test_standby_keeps_its_number_when_servers_are_added(answer, loratwin, peak):
    before = answer(f"plan {peak} {H} --spare 1 --out monday")["gpus"]
    plan = answer(f"plan {peak} --from monday --scale 1.6 --out tuesday")
    is_standby = [bool(gpu["covers"]) for gpu in plan["gpus"]]
    assert plan["meets_target"] and is_standby.count(False) > sum(
        not gpu["covers"] for gpu in before
    )
    assert is_standby[: len(before)] == [bool(gpu["covers"]) for gpu in before]
    covered = sorted(number for gpu in plan["gpus"] for number in gpu["covers"])
    assert covered == [number for number, its in enumerate(is_standby) if not its]
    assert answer(f"check {peak} --plan tuesday --scale 1.6")["meets_target"]
    assert "Leave out --name" in loratwin(f"plan {peak} --from monday --name new").err
