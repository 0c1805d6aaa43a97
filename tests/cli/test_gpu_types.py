from pathlib import Path

import pytest

PLAN = "plan log.csv --rank 8 --base-model llama-3.1-8b --json"


@pytest.fixture(autouse=True)
def log(loratwin):
    rows = "".join(f"{i / 10},a{i % 6},900,100\n" for i in range(1200))
    Path("log.csv").write_text(f"time,adapter,prompt_tokens,output_tokens\n{rows}")


def test_cheapest_type_is_the_plan_and_prices_decide(loratwin):
    plan = loratwin(f"{PLAN} --gpu-type l40s=0.1 --gpu-type h100-sxm=2.5").json
    first, second = plan["gpu_types"]
    assert plan["gpu_type"] == first["gpu_type"] == "l40s"
    assert first["gpus"] == len(plan["gpus"]) * plan["gpus_per_server"]
    assert first["cost_per_month"] == pytest.approx(730 * 0.1 * first["gpus"])
    tokens_per_hour = 3600 * 10 * 1000
    assert second["cost_per_million_tokens"] == pytest.approx(
        1e6 * 2.5 * second["gpus"] / tokens_per_hour, rel=0.01
    )
    line = Path("plan/serve.sh").read_text().splitlines()[-1]
    assert f"--max-num-batched-tokens {first['max_num_batched_tokens']} " in line
    assert "h100-sxm" in Path("plan/report.html").read_text()
    assert not any("within the estimates' error" in text for text in plan["warnings"])

    price = 1.02 * second["cost_per_month"] / 730 / first["gpus"]
    close = loratwin(f"{PLAN} --gpu-type l40s={price} --gpu-type h100-sxm=2.5").json
    assert close["gpu_type"] == "h100-sxm"
    assert any("within the estimates' error" in text for text in close["warnings"])


def test_model_too_large_for_one_gpu_is_spread_and_a_hopeless_type_says_why(loratwin):
    flags = "--base-model llama-3.1-70b --gpu-type h100-sxm=2.5 --gpu-type t4=0.1"
    spread, hopeless = loratwin(f"{PLAN} {flags}").json["gpu_types"]
    assert spread["gpu_type"] == "h100-sxm" and spread["tensor_parallel"] > 1
    assert hopeless["gpus"] is None and hopeless["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-type l40s=cheap", "price"),
        ("--gpu-type l40s=0", "price"),
        ("--gpu-type l40s=1 --gpu-type l4", "price"),
        ("--gpu-type l40s=1 --gpu-type l4=1 --gpus 2", "without a price"),
    ],
)
def test_bad_prices_get_one_message(loratwin, flags, message):
    finished = loratwin(f"{PLAN} {flags}")
    assert (finished.code, finished.err.count("\n")) == (2, 1) and message in finished.err
