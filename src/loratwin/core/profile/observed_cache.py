"""An estimate's memory, moved to the KV cache that real starts had."""

from collections.abc import Sequence
from statistics import fmean

from loratwin.core.errors import InputError
from loratwin.core.profile.engine import flags_of
from loratwin.core.profile.memory import MemoryModel, slot_rank
from loratwin.core.profile.schema import Profile
from loratwin.core.profile.versions import release_or_newest

# With one of these, the KV cache has a set size, whatever the slots take.
FIXED_CACHE_FLAGS = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override")


def with_kv_tokens(estimate: Profile, starts: Sequence[tuple[int, int | None, float]]) -> Profile:
    """Each start has its slots, its largest rank and its KV tokens. A slot costs as estimated."""
    if not starts:
        return estimate
    memory = estimate.memory
    if flags_of(estimate.server_args).keys() & FIXED_CACHE_FLAGS:
        memory = MemoryModel(
            kv_tokens_without_slots=1,
            kv_tokens_per_slot=0,
            kv_tokens_per_slot_rank=0,
            groups=memory.groups,
        )
    more = fmean(tokens - memory.room_tokens(g, slot_rank(rank or 1)) for g, rank, tokens in starts)
    tokens = round(memory.kv_tokens_without_slots + more + 0.5)
    if (kv_gib := tokens * estimate.kv_bytes_per_token / 2**30) > estimate.device_memory_gib:
        raise InputError(
            f"The server's KV cache and slots would take {kv_gib:,.1f} GiB, which is more than "
            f"{estimate.device} has. Correct --gpu-type, --model, --tensor-parallel or --kv-dtype."
        )
    memory = memory.model_copy(update={"kv_tokens_without_slots": float(tokens)})
    return estimate.model_copy(update={"memory": memory})


def tokens_for_a_logged_one(profile: Profile) -> float:
    """From 0.21, vLLM logs as many tokens as its sequences of `max_model_len` would have."""
    if release_or_newest(profile.engine.vllm_version) < (0, 21):
        return 1
    return profile.tokens_to_start() / profile.engine.max_model_len
