"""Seeded small servers and traffic, in which every limit binds now and then."""

from dataclasses import replace

import numpy as np

from loratwin.core.profile import LoadCosts, StepCosts
from loratwin.core.twin import ServerConfig
from loratwin.core.twin.mechanisms.catalogue import mechanism
from loratwin.core.workload import Replay
from support.toy import toy_profile


def random_chains(generator, count):
    """Lists of hashes, most of which follow an earlier one for a while and then branch off."""
    chains = [[]]
    for number in range(count):
        earlier = chains[generator.integers(len(chains))]
        kept = earlier[: generator.integers(2 * len(earlier) + 1)]
        chains.append(kept + [number] * generator.choice([0, 0, 1, 3, 8]))
    return chains[1:]


def random_case(seed):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    adapters, requests, block_tokens = pick(1, 3, 6, 12), pick(1, 10, 40), pick(1, 4, 16, 32)
    chains, hash_tokens = random_chains(generator, requests), pick(1, 5, 16)
    traffic = Replay(
        arrival_s=np.sort(generator.uniform(0, pick(0, 0.5, 3, 20), requests)),
        adapter=generator.integers(pick(-1, 0), adapters, requests),
        prompt_tokens=generator.integers(1, pick(2, 20, 80), requests),
        output_tokens=generator.integers(1, pick(2, 8, 40), requests),
        ranks=generator.choice([4, 8, 16], adapters),
        duration_s=pick(None, None, 2.0),
        block_hashes=chains,
        hash_tokens=hash_tokens,
        concurrency=pick(None, None, None, 1, 3, 12),
    )
    # For the reference, which knows nothing of strands.
    in_time = chains[: traffic.expected_requests]
    traffic.shared = [tuple(np.repeat(chain, hash_tokens).tolist()) for chain in in_time]
    costs = {name: generator.uniform(0, 0.05) for name in StepCosts.model_fields}
    profile = toy_profile(
        blocks=traffic.longest_request_tokens // block_tokens * pick(1, 1, 2, 20) + pick(2, 5),
        step=StepCosts(**costs | {"base_ms": 10}),
        load=LoadCosts(cpu_ms=3, cpu_rank_ms=0.1, disk_ms=20, disk_rank_ms=1, reload_factor=0),
        block_tokens=block_tokens,
        max_batched_tokens=pick(3, 16, 64, 512),
        max_sequences=pick(1, 4, 64),
        graph_tokens=12,
        vllm_version=pick("0.8.5", "0.35.0"),
        async_scheduling=pick(False, True),
        reserve_whole_sequence=pick(False, True),
        finishing_holds_slot=pick(False, True),
        max_open_requests=pick(None, None, 8),
    )
    slots = pick(1, 2, 4)
    server = ServerConfig(slots, slots + pick(0, 1, 12), prefix_caching=pick(False, True))
    return profile, traffic, server


# Each mechanism in a setting that changes these small cases.
ACTIVE = (
    *(f"eviction:policy={policy}" for policy in ("fifo", "lfu", "lookahead", "clairvoyant")),
    *("prefetch", "pool", "resident-first", "ageing:max_wait_s=0.05", "feedback:quantum_s=0.02"),
    *("admission:window_s=1,max_adapters=2", "compression", "offload:remote_gib=0.001"),
)


def with_mechanism(case, text):
    """Slots get a size, in memory added for them, so that a pool has something to page."""
    profile, traffic, server = case
    slot_tokens = profile.engine.block_tokens * 2
    kv_tokens = profile.memory.kv_tokens_without_slots + slot_tokens * (server.slots + 1)
    memory = {"kv_tokens_without_slots": kv_tokens, "kv_tokens_per_slot_rank": slot_tokens / 16}
    engine = {"max_model_len": traffic.longest_request_tokens + 1}
    profile = profile.with_changes(memory=memory, engine=engine)
    return profile, traffic, replace(server, mechanisms=[mechanism(text)] if text else [])
