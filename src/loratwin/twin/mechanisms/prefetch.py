"""Loading an adapter in the background while its request waits (after CachedAttention)."""

from loratwin.compiled import inlined
from loratwin.profile import Profile
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import Engine
from loratwin.workload import Traffic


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

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        engine.options["prefetches"] = self.enabled
        return engine


@inlined
def stall_s(engine: Engine, load_s: float, wanted_since_s: float) -> float:
    """What is left of a load that began once it was wanted and the buffer was free."""
    scheduler = engine.scheduler
    now_s = engine.step.end_s + engine.step.load_s
    left_s = max(0.0, max(wanted_since_s, scheduler.loader_free_s) + load_s - now_s)
    scheduler.loader_free_s = now_s + left_s
    return left_s
