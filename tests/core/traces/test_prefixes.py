import json

import numpy as np
import pandas as pd
import pytest
from support.toy import LLAMA

from loratwin import InputError, Replay, ServerConfig, load_profile, simulate
from loratwin.core.search import Slo
from loratwin.core.traces import describe_traffic
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import Stress
from loratwin.plan.tiers import Targets
from loratwin.plan.trial import Probe, Trial

CHAINS = [[0, 1], [0, 2], [], [0, 2]]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def hit_tokens(replay):
    outcome = simulate(load_profile(LLAMA), replay, ServerConfig(2, prefix_caching=True))
    return round(outcome.prefix_hit_share * replay.requests.prompt_tokens.sum())


def hits_in(log):
    return hit_tokens(Replay.of(log.requests, log.ranks))


def chained(size):
    return pd.DataFrame(
        {"time": [0, 7, 8, 9], "prompt_tokens": 2 * size, "output_tokens": 2, "hash_ids": CHAINS}
    )


@pytest.mark.parametrize("size", [16, 64, 512])
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "reversed"])
def test_hash_ids_span_their_prompts(read, size, form):
    table = chained(size)
    content = {
        "jsonl": table.to_json(orient="records", lines=True),
        "csv": table.to_csv(index=False, sep=";"),
        "parquet": table.to_parquet(),
        "reversed": table[::-1].to_csv(index=False),
    }[form]
    log = read(content)
    assert f"stands for {size} tokens" in " ".join(log.notes)
    assert hits_in(log) == size + (2 * size - 16)


def test_rows_left_out_take_their_hashes_with_them(read):
    table = chained(512).assign(status=[400, 200, 200, 200])
    assert hits_in(read(table.to_csv(index=False))) == 1024 - 16


def test_hashes_that_are_no_flat_list_are_refused_and_can_be_ignored(read):
    content = chained(512).assign(hash_ids=[[[1], [2]]] * 4).to_json(orient="records", lines=True)
    with pytest.raises(InputError, match=r"line 1.*flat list.*hash_ids=-"):
        read(content)
    assert read(content, columns={"hash_ids": "-"}).requests.prefixes is None


def test_prefix_id_and_tokens(read):
    rows = ["0,100,2,a,64", "3,100,2,b,64", "7,100,2,a,32", "8,100,2,,64", "9,100,2,null,64"]
    log = read("\n".join(["time,prompt_tokens,output_tokens,Prefix ID,prefix_tokens", *rows]))
    assert hits_in(log) == 32


def test_prefix_id_alone_is_said_to_be_unused(read):
    log = read("time,prompt_tokens,output_tokens,prefix_id\n0,9,2,a\n1,9,2,a")
    assert log.requests.prefixes is None
    assert "No prompts are shared, since prefix_id has no prefix_tokens." in log.notes


def test_cached_tokens_are_the_adapters_shared_beginning(read):
    usage = {"prompt_tokens": 100, "completion_tokens": 2}
    cached = usage | {"prompt_tokens_details": {"cached_tokens": 48}}
    log = read(lines(*({"created": 3 * i, "usage": cached if i else usage} for i in range(4))))
    assert "each adapter's system prompt" in describe_traffic(log)["Assumed"]
    assert hits_in(log) == 2 * 48


def test_shared_prefix_is_each_adapters_own(read):
    rows = "time,adapter,prompt_tokens,output_tokens\n0,a,100,2\n3,b,100,2\n7,a,100,2\n8,b,20,2"
    log = read(rows, shared_prefix=64)
    assert hits_in(log) == 64 + 16


def in_laps(log):
    demand = Demand(log, load_profile(LLAMA).with_prefix_caching(True), 600)
    trial = Trial(demand, Targets.of(demand.log, Slo(), {}), demand.everything, Stress())
    return trial.replay(Probe(laps=12))


def test_planners_laps_neither_invent_nor_lose_hits(read):
    log = read(chained(512).to_csv(index=False))
    assert describe_traffic(log)["Prefixes"].startswith("at most 37%")
    replay = in_laps(log)
    laps = len(replay.requests.adapter) // len(CHAINS)
    assert laps > 10
    assert hit_tokens(replay) == laps * hits_in(log)


def test_system_prompt_stays_cached_from_lap_to_lap(read):
    log = read("time,prompt_tokens,output_tokens\n0,100,2\n7,100,2", shared_prefix=64)
    replay = in_laps(log)
    assert hit_tokens(replay) == 64 * (np.size(replay.requests.adapter) - 1)
