"""The real CPU server, profiled by its URL, and then predicted on traffic that it has not seen."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support.real_server import micro_server, serving

from loratwin import Lengths, Replay, ServerConfig, ShareGptShape, load_profile, simulate
from loratwin.measure.live.client import Client, calls_of, timings_of
from loratwin.measure.live.endpoint import Endpoint
from loratwin.measure.observe.running_server import RunningServer

pytestmark = [pytest.mark.vllm, pytest.mark.alone, pytest.mark.live_latency]
ADAPTERS = [f"team-{number}" for number in range(8)]
# Only the order of magnitude: a core is slower than the least that a GPU's file may say.
DEVICE = "like: t4\nname: cpu\nmemory_gib: 8\nbandwidth_gb_s: 10\ntflops: 1\n"
FLAGS = (
    "--load-format dummy --skip-tokenizer-init --dtype float32 --enforce-eager --max-model-len 1024"
    " --no-async-scheduling --max-num-seqs 128 --max-num-batched-tokens 2048 --block-size 32 "
    "--kv-cache-memory-bytes 1000000000 --num-gpu-blocks-override 96 --enable-prefix-caching "
    "--enable-lora --max-cpu-loras 8 --max-lora-rank 8"
)
PROFILED_SLOTS, OTHER_SLOTS, SYSTEM_TOKENS = 4, 2, 64
RUN_S, REPEATS = 12, 3
TARGETS = pd.Series({"hit_share": 0.02, "tok_s": 0.05, "tpot_ms": 0.15})


class SharingClient(Client):
    """Every prompt begins with the same system prompt."""

    def __init__(self, url, opening):
        super().__init__(url, timeout_s=120)
        self._opening = opening

    def _body(self, call):
        request = json.loads(super()._body(call))
        request["prompt"] = ([self._opening] * SYSTEM_TOKENS + request["prompt"])[
            : call.prompt_tokens
        ]
        return json.dumps(request)


def traffic(rate_per_s, seed):
    generator, count = np.random.default_rng(seed), round(rate_per_s * RUN_S)
    lengths = Lengths.sharegpt(ShareGptShape(mean_prompt_tokens=24, mean_output_tokens=24))
    pairs = generator.integers(len(lengths.prompt_tokens), size=count)
    return Replay(
        np.sort(generator.random(count)) * RUN_S,
        generator.integers(len(ADAPTERS), size=count),
        SYSTEM_TOKENS + lengths.prompt_tokens[pairs],
        lengths.output_tokens[pairs],
        [8] * len(ADAPTERS),
        prefix_id=[0] * count,
        prefix_tokens=[SYSTEM_TOKENS] * count,
    )


def figures(timings, replay, hit_share):
    span_s = (timings.arrival_s + timings.e2e_ms / 1e3).max()
    tok_s = replay.requests.output_tokens.sum() / span_s
    return {"tok_s": tok_s, "tpot_ms": np.nanmean(timings.tpot_ms), "hit_share": hit_share}


def predicted(profile, replay, slots):
    outcome = simulate(profile, replay, ServerConfig(slots, max_rank=8, cold_start=False))
    return figures(pd.DataFrame(outcome.requests), replay, outcome.prefix_hit_share)


def measured(server, replay, repeat):
    """Each repeat has a system prompt of its own, so that it finds nothing cached."""

    def counters():
        metrics = server.metrics()
        return np.array(
            [metrics.total(f"vllm:prefix_cache_{n}_total") for n in ("hits", "queries")]
        )

    before, calls = counters(), calls_of(replay, ADAPTERS)
    SharingClient(server.endpoint.url, 200 + repeat).send(calls)
    hits, queries = counters() - before
    return figures(timings_of(calls), replay, hits / queries)


def test_profile_by_url_predicts_other_loads_and_other_slots(tmp_path):
    vllm, variables, model, weights = micro_server(tmp_path)
    (tmp_path / "cpu.yaml").write_text(DEVICE)
    words = [vllm, "serve", model, *FLAGS.split(), "--host", "127.0.0.1", "--lora-modules"]
    words += [f"{name}={weights}" for name in ADAPTERS]
    rows, profile = [], None
    for slots, loads in ((PROFILED_SLOTS, (0.4, 0.8)), (OTHER_SLOTS, (0.5, 1.3))):
        with serving([*words, "--max-loras", str(slots)], variables, tmp_path / "log") as url:
            if profile is None:
                flags = ["--url", url, "--gpu-type", tmp_path / "cpu.yaml", "--model", model]
                flags += ["--serve", FLAGS, "--duration", "150s", "--out", tmp_path / "out"]
                subprocess.run([sys.executable, "-m", "loratwin", "profile", *flags], check=True)
                profile = load_profile(tmp_path / "out" / "profile.json")
            server, flood = RunningServer(Endpoint(url), False), traffic(100, 0)
            capacity_per_s = (
                predicted(profile, flood, slots)["tok_s"] / flood.requests.output_tokens.mean()
            )
            SharingClient(url, 199).send(calls_of(traffic(2, 0), ADAPTERS)[:8])
            for load in loads:
                replay = traffic(load * capacity_per_s, seed=len(rows))
                twin = predicted(profile, replay, slots)
                for _ in range(REPEATS):
                    real = measured(server, replay, len(rows))
                    rows += [(slots, load, name, twin[name], real[name]) for name in twin]

    table = pd.DataFrame(rows, columns=["slots", "load", "figure", "twin", "real"])
    runs = table.groupby(["figure", "slots", "load"]).agg(
        twin=("twin", "first"), real=("real", "mean"), noise=("real", np.ptp)
    )
    scale = runs.real.mask(runs.index.get_level_values("figure") == "hit_share", 1)
    runs = runs.assign(error=(runs.twin - runs.real).abs() / scale, noise=runs.noise / scale)
    means = runs.groupby("figure")[["error", "noise"]].mean()
    print(runs.round(3), means.assign(target=TARGETS).round(3), sep="\n")
    assert profile.engine.prefix_caching and profile.kv_tokens(OTHER_SLOTS, 8) == 96 * 32
    assert means.error["hit_share"] <= TARGETS["hit_share"]
    # A shared machine's speed drifts, so a miss counts only beyond the range of the repeats.
    assert (means.error <= TARGETS + means.noise).all()
