"""Adapters that share one paged pool with the KV cache (after S-LoRA and SGLang)."""

import numpy as np

from loratwin.compiled import inlined
from loratwin.errors import InputError
from loratwin.profile import Profile
from loratwin.twin import rings
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import Engine
from loratwin.workload import Traffic


class Pool(Mechanism):
    """An adapter takes blocks at its own rank, is pinned while in use, and stays while there is
    room. `slots` only caps the adapters on the GPU. With `sized_kernels`, a step pays the costs of
    slots for the adapters in its batch alone.
    """

    name = "pool"
    decides = "adapter memory"
    enabled: bool = True
    sized_kernels: bool = True

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        if not self.enabled:
            return profile
        return profile.with_changes(memory={"kv_tokens_per_slot": 0, "kv_tokens_per_slot_rank": 0})

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        if not self.enabled:
            return engine
        memory, block_tokens = profile.memory, profile.engine.block_tokens
        tokens = memory.kv_tokens_per_slot + traffic.ranks * memory.kv_tokens_per_slot_rank
        blocks = np.ceil(tokens / block_tokens)
        room_tokens = (engine.limits["blocks"] - blocks.max(initial=0)) * block_tokens + 1
        if traffic.longest_request_tokens > room_tokens:
            raise InputError(
                f"A request of {traffic.longest_request_tokens:,} tokens can never fit in the pool "
                "beside the largest adapter. Shorten the request, or lower the rank."
            )
        engine.adapters["pool_blocks"][1 : len(blocks) + 1] = blocks
        is_on_gpu = engine.adapters["tier"] == rings.GPU
        engine.scheduler["idle_blocks"] = engine.adapters["pool_blocks"][is_on_gpu].sum()
        engine.options["pins_batch"] = True
        if self.sized_kernels:
            _charge_slot_costs_to_adapters(engine, profile)
        return engine


def _charge_slot_costs_to_adapters(engine: Engine, profile: Profile) -> None:
    costs, slots = engine.costs, engine.limits["slots"]
    slot_s, slot_token_s = profile.step.slot_ms / 1e3, profile.step.slot_token_ms / 1e3
    costs["fixed_s"] -= slots * slot_s
    costs["adapter_s"] += slot_s
    costs["decode_token_s"] -= slots * slot_token_s
    costs["prefill_token_s"] -= slots * slot_token_s
    costs["adapter_token_s"] += slot_token_s
    costs["small_token_s"] = 0
    costs["small_adapter_token_s"] = profile.step.small_slot_token_ms / 1e3


@inlined
def blocks_to_pin(engine: Engine, number: int) -> int:
    adapter = engine.adapters[number]
    return adapter.pool_blocks * (adapter.running == 0)


@inlined
def reclaim(engine: Engine) -> None:
    """Idle adapters' blocks count as free, so drop those whose blocks have now been taken."""
    while engine.scheduler.idle_blocks > engine.scheduler.free_blocks:
        rings.move_to_cpu(engine, rings.longest_idle(engine, rings.GPU))
