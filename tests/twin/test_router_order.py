"""The routers' order, against llm-d's public runs of replicas with shared prefixes."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from loratwin import Replay, ServerConfig, estimate_profile, router, simulate_fleet
from loratwin.workload import BASE_MODEL, Requests
from loratwin.workload.prefixes import STRAND
from loratwin.workload.requests import Prefixes

# The second experiment names no GPU, but its KV cache is that of two H100s.
SERVERS = {37: ("llama-3.1-70b", 4), 73: ("qwen3-32b", 2)}
ROUTERS = {
    "prefix-aware": (router("scorers"), "default|estimated|precise"),
    "load": (router("scorers", prefix=0), "load"),
    "random": (router("weights"), "random"),
}


@pytest.fixture(scope="module")
def runs():
    if not (path := os.environ.get("LORATWIN_GPU_RUNS")):
        pytest.skip("set LORATWIN_GPU_RUNS to the public runs (see docs/maintaining.md)")
    return pd.read_csv(Path(path) / "router_runs.csv")


def stages_of(row):
    """Each stage's rate and seconds. The first only warms the caches."""
    return [tuple(map(int, stage[:-1].split("x"))) for stage in row.stages.split()]


def traffic_of(row):
    """A stage begins once the one before has drained, and the prompts come round in turn."""
    generator, arrivals_s, start_s = np.random.default_rng(0), [], 0
    for rate, length_s in stages_of(row):
        shares = np.linspace(0, 1, rate * length_s, endpoint=False)
        if row.arrivals == "poisson":
            shares = np.sort(generator.random(len(shares)))
        arrivals_s.append(start_s + length_s * shares)
        start_s += 1000
    arrival_s = np.concatenate(arrivals_s)
    groups, prompts = row.num_groups, row.num_groups * row.num_prompts_per_group
    prompt = np.resize(generator.permutation(prompts), len(arrival_s))
    strands = np.zeros(1 + groups + prompts, STRAND)
    strands["parent"][1 + groups :] = 1 + np.arange(prompts) % groups
    strands["start_tokens"][1 + groups :] = row.system_prompt_len
    tokens = row.system_prompt_len + row.question_len
    adapter, tokens, output = (
        np.full(len(prompt), value, np.int32) for value in (BASE_MODEL, tokens, row.output_len)
    )
    prefixes = Prefixes((1 + groups + prompt).astype(np.int32), tokens, strands)
    return Replay.of(Requests(arrival_s, adapter, tokens, output).with_prefixes(prefixes), [])


@pytest.mark.parametrize("experiment", SERVERS)
def test_prefix_aware_router_beats_the_others_at_every_rate_as_measured(runs, experiment):
    rows = runs[runs.experiment == experiment]
    row, (model, gpus) = rows.iloc[0], SERVERS[experiment]
    profile = estimate_profile("h100-sxm", model, tensor_parallel=gpus, max_model_len=16384)
    profile = profile.with_changes(memory={"kv_tokens_without_slots": int(row.kv_tokens)})
    rates, servers = np.array(stages_of(row))[:, 0], [ServerConfig(0)] * int(row.replicas)
    simulated, measured = {}, {}
    for name, (rule, pattern) in ROUTERS.items():
        outcome = simulate_fleet(profile.with_prefix_caching(True), traffic_of(row), servers, rule)
        requests = pd.DataFrame(outcome.requests).query("arrival_s >= 1000")
        simulated[name] = requests.groupby(
            rates[(requests.arrival_s // 1000).astype(int)]
        ).ttft_ms.mean()
        measured[name] = rows[rows.router.str.match(pattern)].groupby("rate").mean_ttft_ms.max()
    table = pd.concat(
        {"simulated": pd.DataFrame(simulated), "measured": pd.DataFrame(measured)}, axis=1
    )
    print(table.round())
    for ttft_ms in (table["simulated"], table["measured"]):
        assert (ttft_ms["prefix-aware"] < ttft_ms[["load", "random"]].min(axis=1)).all()
