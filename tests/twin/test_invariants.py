import math

import pytest
from support.random_cases import ACTIVE, random_case, with_mechanism
from support.tracing import computed_tokens, paused_engines, running_requests

from loratwin.twin import rings, simulate

pytestmark = pytest.mark.parametrize(
    "case",
    [random_case(seed) for seed in range(40)]
    + [with_mechanism(random_case(seed), text) for text in ACTIVE for seed in range(12)],
    ids=lambda case: "-".join(mechanism.name for mechanism in case[2].mechanisms) or "stock",
)


def test_blocks_are_conserved(case):
    profile, traffic, server = case
    for engine in paused_engines(profile, traffic, server):
        tokens = [computed_tokens(engine, request) for request in running_requests(engine)]
        held = sum(math.ceil(count / profile.engine.block_tokens) for count in tokens)
        held += engine.adapters["pool_blocks"][engine.adapters["running"] > 0].sum()
        assert engine.scheduler["idle_blocks"] <= engine.scheduler["free_blocks"]
        assert 0 <= engine.scheduler["free_blocks"] == engine.limits["blocks"] - held


def test_no_limit_is_ever_exceeded(case):
    profile, traffic, server = case
    for engine in paused_engines(profile, traffic, server):
        running, tiers = running_requests(engine), engine.adapters["tier"][1 : -rings.ANCHORS]
        in_batch = {r["adapter"] for r in running if not is_finishing(engine, r)} - {0}
        assert all(tiers[adapter - 1] == rings.GPU for adapter in in_batch)
        assert (tiers == rings.GPU).sum() <= server.slots
        assert (tiers != rings.DISK).sum() <= server.cpu_slots
        assert len(running) <= profile.engine.max_sequences
        tokens = engine.step["decode_tokens"] + engine.step["prefill_tokens"]
        assert tokens <= profile.engine.max_batched_tokens


def test_requests_and_tokens_are_conserved(case):
    profile, traffic, server = case
    outcome, requests = simulate(profile, traffic, server), traffic.requests
    offered_tokens = (requests.prompt_tokens + requests.output_tokens).sum()
    assert outcome.finished + outcome.unfinished == len(requests.arrival_s)
    assert outcome.per_adapter["arrived"].sum() == (requests.adapter >= 0).sum()
    assert outcome.offered_tok_s * outcome.duration_s == pytest.approx(offered_tokens)
    if traffic.duration_s is None:
        assert outcome.unfinished == outcome.turned_away
    if outcome.unfinished == 0:
        assert outcome.total_tok_s == pytest.approx(outcome.offered_tok_s)


def is_finishing(engine, request):
    return request["generated"] == request["output_tokens"]
