"""Adapters that share one paged pool with the KV cache (after S-LoRA and SGLang)."""

import numpy as np

from loratwin.core.compiled import inlined
from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.twin import idle_adapters, kv_cache
from loratwin.core.twin.grouped.setup import longest_request
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import Replica
from loratwin.core.workload import Traffic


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
        no_slots = {"kv_tokens_per_slot": 0, "kv_tokens_per_slot_rank": 0, "slot_tensors": None}
        return profile.with_changes(memory=dict(no_slots))

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        if not self.enabled:
            return
        memory, block_tokens = profile.memory, profile.tokens_per_block
        tokens = memory.kv_tokens_per_slot + traffic.ranks * memory.kv_tokens_per_slot_rank
        blocks = np.ceil(tokens / block_tokens)
        left = int(replica.limits["blocks"] - blocks.max(initial=0))
        room_tokens = longest_request(profile, left, replica.limits["prefix_caching"])
        if traffic.longest_request_tokens > room_tokens:
            raise InputError(
                f"A request of {traffic.longest_request_tokens:,} tokens can never fit in the pool "
                "beside the largest adapter. Shorten the request, or lower the rank."
            )
        replica.adapter_options["pool_blocks"][1:] = blocks
        is_on_gpu = replica.adapters["tier"][1 : len(blocks) + 1] == idle_adapters.GPU
        replica.options["idle_blocks"] = blocks[is_on_gpu].sum()
        replica.options["pins_batch"] = True

    @property
    def kernels_follow_batch(self) -> bool:
        return self.enabled and self.sized_kernels


@inlined
def blocks_to_pin(replica: Replica, index: int) -> int:
    number = replica.requests[index].adapter
    return replica.adapter_options[number].pool_blocks * (replica.adapters[number].running == 0)


@inlined
def count_blocks(replica: Replica, number: int, pinned: int, idle: int) -> None:
    blocks = replica.adapter_options[number].pool_blocks
    kv_cache.allocate(replica, pinned * blocks)
    replica.options.idle_blocks += idle * blocks


@inlined
def reclaim(replica: Replica) -> None:
    """Idle adapters' blocks count as free, so drop those whose blocks have now been taken."""
    while replica.options.idle_blocks > replica.kv_cache.free_blocks:
        number = idle_adapters.longest_idle(replica, idle_adapters.GPU)
        idle_adapters.move_to_cpu(replica, number)
        count_blocks(replica, number, 0, -1)
