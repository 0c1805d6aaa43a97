"""Loading an adapter in the background while its request waits (after CachedAttention)."""

from loratwin.core.compiled import inlined
from loratwin.core.profile import Profile
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import Replica
from loratwin.core.workload import Traffic


class Prefetch(Mechanism):
    """One loader stages the next adapter in a buffer, which takes the memory of one more slot."""

    name = "prefetch"
    decides = "prefetching"
    enabled: bool = True

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        memory = profile.memory
        buffer_tokens = memory.kv_tokens_per_slot + max_rank * memory.kv_tokens_per_slot_rank
        kv_tokens = memory.kv_tokens_without_slots - self.enabled * buffer_tokens
        return profile.with_changes(memory={"kv_tokens_without_slots": kv_tokens})

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        replica.options["prefetches"] = self.enabled


@inlined
def stall_s(replica: Replica, load_s: float, wanted_since_s: float) -> float:
    """What is left of a load that began once it was wanted and the buffer was free."""
    options = replica.options
    now_s = replica.step.end_s + replica.step.load_s
    left_s = max(0.0, max(wanted_since_s, options.loader_free_s) + load_s - now_s)
    options.loader_free_s = now_s + left_s
    return left_s
