"""Plans and advice that hold whatever the names, the clock and the way in which traffic grows."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from support.faults import FAULTS, H, L, P

PLANS, EXAMPLES = FAULTS / "plans", FAULTS.parents[1] / "examples"
EXAMPLE = f"{EXAMPLES}/requests.csv.gz --adapters {EXAMPLES}/adapters.csv"
QUIET = f"{PLANS}/quiet-tenants.csv.gz --rank 16 {H}"


@pytest.fixture
def answer(loratwin):
    def run(command):
        finished = loratwin([*shlex.split(command), "--json"])
        found = json.loads(finished.out)
        assert finished.code == (not found["meets_target"])
        return found

    return run


def test_renamed_adapters_get_the_same_servers(answer):
    a, b = (answer(f"plan {PLANS}/names-{each}.csv.gz {L} --out {each}") for each in "ab")
    assert [gpu["judged_p99_ttft_ms"] for gpu in a["gpus"]] == [
        gpu["judged_p99_ttft_ms"] for gpu in b["gpus"]
    ]


def test_one_earlier_request_does_not_change_the_verdict(answer):
    a, b = (
        answer(f"check {PLANS}/stretch-{each}.csv.gz {P} --slots 8 --slower 0%") for each in "ab"
    )
    assert a["verdict"] == b["verdict"] == "misses"


def test_room_to_grow_is_that_of_real_growth(answer):
    plan = answer(f"plan {PLANS}/peaks.csv.gz {H}")
    assert not answer(f"check {PLANS}/peaks-grown.csv.gz --plan plan")["meets_target"]
    assert not answer(f"check {PLANS}/peaks.csv.gz --plan plan --scale 2.23")["meets_target"]
    assert 0 < plan["growth"] < 1.23
    assert answer(f"check {PLANS}/peaks.csv.gz --plan plan --scale {1 + plan['growth']}")[
        "meets_target"
    ]


@pytest.mark.parametrize(("flag", "host_gib"), [("", 160), ("--host-memory 64GiB", 64)])
def test_quiet_adapters_keep_the_models_length_and_fit_the_host(answer, flag, host_gib):
    plan = answer(f"plan {PLANS}/many-quiet-adapters.csv {H} {flag}")
    assert plan["meets_target"] and {gpu["max_model_len"] for gpu in plan["gpus"]} == {None}
    for each in yaml.safe_load_all(Path("plan/kubernetes.yaml").read_text()):
        if each["kind"] == "Deployment" and "router" not in each["metadata"]["name"]:
            needs = each["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
            assert int(needs["memory"].removesuffix("Gi")) <= host_gib
    small = answer(f"check {PLANS}/many-quiet-adapters.csv --plan plan --host-memory 20GiB")
    assert (small["verdict"], small["limit"]["binds"]) == ("misses", "host_memory")


def test_no_flags_are_marginal_to_start(loratwin, answer):
    l4 = "--gpu-type l4 --model llama-3.1-8b"
    finished = loratwin(f"plan {PLANS}/marginal-l4.csv {l4}")
    assert "lowers max_model_len" in finished.out.splitlines()[1]
    for gpu in json.loads(Path("plan/plan.json").read_text())["gpus"]:
        flags = "--slots {max_loras} --rank {max_lora_rank} --max-model-len {max_model_len}"
        memory = json.loads(loratwin(f"memory {l4} {flags.format(**gpu)} --json").out)
        assert memory["starts"] and not memory["is_marginal"]


@pytest.mark.parametrize(
    ("servers", "advised"),
    [
        (f"{QUIET} --slots 7 --cpu-slots 7", {"--max-loras", "--max-cpu-loras"}),
        (f"{QUIET} --max-loras 7", {"--max-loras", "--max-cpu-loras"}),
        (f"{QUIET} --slots 4 --max-num-seqs 4", {"--max-loras", "--max-num-seqs"}),
        (f"{QUIET} --slots 27 --max-model-len 900", {"--max-model-len"}),
        (f"{QUIET} --slots 27 --max-lora-rank 512", {"--max-lora-rank"}),
        (f"{EXAMPLE} {P} --replicas 4 --slots 8", {"--max-loras"}),
        (f"{EXAMPLE} {P} --slots 8", {"--max-loras", "--replicas"}),
    ],
)
def test_advice_is_free_where_it_can_be_and_passes_when_followed(answer, servers, advised):
    before = answer(f"check {servers}")
    change = before["best_change"]
    assert change["meets_target"] and not before["meets_target"]
    assert set(change["flag"].split()[::2]) == advised
    after = answer(f"check {servers} {change['flag']}")
    assert after["meets_target"] and after["p99_ttft_ms"] == change["p99_ttft_ms"]


def test_starved_tenants_miss_unless_the_whole_log_rule_is_chosen(answer):
    check = f"check {QUIET} --slots 8 --cpu-slots 27"
    found = answer(check)
    assert (found["verdict"], found["limit"]["binds"]) == ("misses", "slots")
    assert all(name.startswith("small") for name in found["worst_window"]["adapters"] or ["none"])
    assert answer(f"{check} --whole-log-rule")["meets_target"]
    assert max(each["p99_ttft_ms"] for each in answer(f"plan {QUIET}")["adapters"]) < 2000


def test_row_of_a_gpu_type_is_as_good_as_its_own_plan(answer):
    start = f"plan {PLANS}/names-a.csv.gz --model llama-3.1-8b --tpot 60ms"
    table = answer(f"{start} --gpu-type l40s=1 --gpu-type h100-sxm=1")["gpu_types"]
    alone = answer(f"{start} --gpu-type l40s --out alone")
    assert table[1]["gpu_type"] == "l40s" and table[1]["gpus"] <= len(alone["gpus"])


def test_answer_comes_first_and_fits_a_screen_and_its_check_agrees(loratwin, answer):
    lines = loratwin(f"plan {EXAMPLE} {P} --gpus 12").out.splitlines()
    assert lines[0].startswith("12 GPUs meet the target") and len(lines) <= 24
    full = loratwin(f"check {EXAMPLE} --plan plan --verbose").out
    assert "Skew" in full and "\n11 " in full
    plan, check = (json.loads(Path(name, f"{name}.json").read_text()) for name in ("plan", "check"))
    assert all(plan[key] == check[key] for key in ("gpus", "worst_window", "growth"))
