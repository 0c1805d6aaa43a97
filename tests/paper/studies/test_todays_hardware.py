import numpy as np
import pytest
from support.toy import LLAMA, QWEN

from loratwin import load_profile
from loratwin.core.workload.requests import Requests
from loratwin.paper.studies import atlas, prefix, routing
from loratwin.paper.studies.logs import Mix, as_conversations
from loratwin.paper.studies.study import Context

SMALL = Context(load_profile(LLAMA), load_profile(QWEN), {}, (0, 1), 60, scenarios=8)


def test_turn_of_a_conversation_repeats_what_was_said_before_it():
    lengths = np.array([[0] * 4, [110, 120, 130, 140], [1, 2, 3, 4]], np.int32)
    turns = as_conversations(Requests(np.arange(4.0), *lengths), system_tokens=100, turns=3)
    assert turns.prompt_tokens.tolist() == [110, 120 + 11, 130 + 11 + 22, 140]
    assert turns.prefixes.strand.tolist() == [2, 2, 2, 3]


def test_atlas_brackets_its_answer_and_leaves_out_what_does_not_start(monkeypatch):
    monkeypatch.setattr(atlas, "GPU_TYPES", ("l4",))
    monkeypatch.setattr(atlas, "MODELS", ("llama-3.1-8b", "qwen3-32b"))
    finding = atlas.run(SMALL)
    assert finding.table.model.tolist() == ["llama-3.1-8b"] * 2
    for row in finding.table.itertuples():
        assert row.adapters_if_slower <= row.adapters < row.adapters_if_faster
        assert row.one_slot_pct < row.all_slots_pct <= 100
    assert "estimated" in finding.provenance


def test_cached_system_prompt_carries_more_adapters(monkeypatch):
    monkeypatch.setattr(prefix, "GPU_TYPES", ("l40s",))
    monkeypatch.setattr(prefix, "TRAFFIC", {"long": (2048, 1)})
    on, off = prefix.run(SMALL).table.itertuples()
    assert on.adapters > 1.3 * off.adapters
    assert off.hit_pct == 0 and on.hit_pct == pytest.approx(80, abs=10)


def test_blind_router_needs_more_gpus_than_a_placement(monkeypatch):
    monkeypatch.setattr(routing, "WORKLOADS", {"many": (Mix(400, 50), 512, 2)})
    row = routing.run(SMALL).table.iloc[0]
    assert row["Placement"] <= row["Pool, scorers"] < row["Pool, round-robin"]
