import math

import pytest
from support.random_cases import ACTIVE, random_case, with_mechanism
from support.tracing import blocks_shared_twice, computed_tokens, paused_replicas, running_requests

from loratwin.core.twin import idle_adapters, simulate

pytestmark = pytest.mark.parametrize(
    "case",
    [random_case(seed) for seed in range(40)]
    + [with_mechanism(random_case(seed), text) for text in ACTIVE for seed in range(12)],
    ids=lambda case: "-".join(mechanism.name for mechanism in case[2].mechanisms) or "stock",
)


def test_blocks_are_conserved_and_no_limit_is_ever_exceeded(case):
    profile, traffic, server = case
    for replica in paused_replicas(profile, traffic, server):
        running = running_requests(replica)
        tokens = [computed_tokens(replica, request) for request in running]
        held = sum(math.ceil(count / profile.engine.block_tokens) for count in tokens)
        held -= blocks_shared_twice(replica)
        is_running = replica.adapters["running"][: len(replica.adapter_options)] > 0
        held += replica.adapter_options["pool_blocks"][is_running].sum()
        assert replica.options["idle_blocks"] <= replica.kv_cache["free_blocks"]
        assert 0 <= replica.kv_cache["free_blocks"] == replica.limits["blocks"] - held

        tiers = replica.adapters["tier"][1 : -idle_adapters.ANCHORS].tolist()
        in_batch = {r["adapter"] for r in running if not is_finishing(replica, r)} - {0}
        assert all(tiers[adapter - 1] == idle_adapters.GPU for adapter in in_batch)
        assert tiers.count(idle_adapters.GPU) <= server.slots
        assert len(tiers) - tiers.count(idle_adapters.DISK) <= server.cpu_slots
        assert len(running) <= profile.engine.max_sequences
        step_tokens = replica.step["decode_tokens"] + replica.step["prefill_tokens"]
        assert step_tokens <= profile.engine.max_batched_tokens


def test_requests_and_tokens_are_conserved(case):
    profile, traffic, server = case
    outcome, requests = simulate(profile, traffic, server), traffic.requests
    if traffic.concurrency:  # the run may end before all are sent
        requests = requests.take(slice(outcome.arrived if traffic.duration_s else None))
    offered_tokens = (requests.prompt_tokens + requests.output_tokens).sum()
    assert outcome.finished + outcome.unfinished == len(requests.arrival_s)
    assert outcome.per_adapter["arrived"].sum() == (requests.adapter >= 0).sum()
    assert outcome.offered_tok_s * outcome.duration_s == pytest.approx(offered_tokens)
    if traffic.duration_s is None:
        assert outcome.unfinished == outcome.turned_away
    assert len(outcome.open_arrival_s) == outcome.unfinished - outcome.turned_away
    if outcome.unfinished == 0:
        assert outcome.total_tok_s == pytest.approx(outcome.offered_tok_s)


def is_finishing(replica, request):
    return request["generated"] == request["output_tokens"]
