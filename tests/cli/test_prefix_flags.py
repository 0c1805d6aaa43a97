from pathlib import Path

import pytest
from support.toy import LLAMA

CELL = f"--profile {LLAMA} --rates 0.4 --ranks 8 --shared-prefix 128"


@pytest.mark.parametrize("command", ["simulate --adapters 8 --slots 8", "recommend"])
def test_system_prompts_are_hit_only_with_caching(loratwin, command):
    assert loratwin(f"{command} {CELL} --json --prefix-caching").json["prefix_hit_share"] > 0.2
    without = loratwin(f"{command} {CELL} --json")
    assert without.json["prefix_hit_share"] == 0
    assert "give --prefix-caching" in without.err


def test_caching_saves_gpus_and_reaches_the_serve_line(loratwin):
    Path("rates.csv").write_text("adapter,rate,prompt_tokens,output_tokens\na,12,2000,20\n")
    plan = f"plan rates.csv --profile {LLAMA} --shared-prefix 4000 --json"
    cached = loratwin(f"{plan} --prefix-caching").json
    assert " --enable-prefix-caching" in Path("plan/serve.sh").read_text()
    uncached = loratwin(f"{plan} --no-prefix-caching").json
    assert " --no-enable-prefix-caching" in Path("plan/serve.sh").read_text()
    assert len(cached["gpus"]) == 1 < len(uncached["gpus"])
