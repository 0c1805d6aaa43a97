from dataclasses import replace

import pytest
from support.toy import LLAMA, QWEN

from loratwin.core.profile import load_profile
from loratwin.core.search.slo import DEFAULT_HEADROOM
from loratwin.paper.studies import headroom, heuristics, memory_estimate
from loratwin.paper.studies.study import Context

PROFILES = load_profile(LLAMA), load_profile(QWEN)


@pytest.fixture
def context(published):
    return Context(*PROFILES, published)


def test_default_headroom_makes_accepted_cells_meet_their_target(published, monkeypatch):
    monkeypatch.setattr(headroom, "HEADROOMS", (DEFAULT_HEADROOM,))
    monkeypatch.setattr(headroom, "_STARTS", {"cold": {}})
    tests = {
        name: replace(each, runs=each.runs.query("split == 'test'"))
        for name, each in published.items()
    }
    row = headroom.run(Context(*PROFILES, tests)).table.squeeze()
    assert row.accepted > 100
    assert row.really_met_pct >= headroom.WANTED_PCT


def test_twin_search_reaches_the_best_real_throughput(context):
    row = heuristics.run(context).table.query("rule == 'Twin search'").iloc[0]
    assert row.share_of_best_pct >= 97
    assert row.starves <= 1


def test_memory_needs_no_profile(context):
    table = memory_estimate.run(context).table.query("max_num_seqs == 'as run'")
    assert (table.mean_error_pct < 2).all()
    assert (table.right_verdicts == table.starts).all()
