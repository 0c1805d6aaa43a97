"""What some slots cost, and whether vLLM starts with them."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from loratwin.core.errors import InputError, require_whole
from loratwin.core.estimate.gpu_memory import GIB, pinned_bytes_per_rank
from loratwin.core.estimate.read_config import architecture_of
from loratwin.core.profile import Profile, slot_rank
from loratwin.core.workload.requests import MAX_ADAPTERS, MAX_RANK

# A fit to measured starts is this close to another start, as a share of the KV cache without slots.
_MEASURED_DOUBT_SHARE = 0.01


def memory_figures(
    profile: Profile,
    slots: int,
    rank: int,
    adapters: int | None = None,
    refusal: str | None = None,
) -> dict[str, Any]:
    """GPU sizes are for one GPU. `refusal` is a reason other than memory for not starting."""
    require_whole("--slots", slots, 0, MAX_ADAPTERS)
    require_whole("--rank", rank, 1, MAX_RANK)
    adapters = slots if adapters is None else adapters
    require_whole("--adapters", adapters, slots, MAX_ADAPTERS)
    if slots:
        profile.require_lora()
    memory, engine, max_rank = profile.memory, profile.engine, slot_rank(rank)
    gib_per_token = profile.kv_bytes_per_token / GIB
    slot_gib, kv_tokens = (
        memory.slot_tokens(max_rank) * gib_per_token,
        profile.kv_tokens(slots, rank),
    )
    needed = profile.tokens_to_start()
    spare_gib = (memory.room_tokens(slots, max_rank) - needed) * gib_per_token
    less_gib, more_gib = doubt_gib(profile)
    return {
        "slots": slots,
        "max_lora_rank": max_rank,
        "slot_mib": round(1024 * slot_gib, 1),
        "slots_gib": round(slots * slot_gib, 3),
        "kv_gib": round(kv_tokens * gib_per_token, 3),
        "kv_tokens": kv_tokens,
        "block_tokens": engine.block_tokens,
        "max_model_len": engine.max_model_len,
        "max_concurrency": round(kv_tokens / needed, 2),
        "starts": not refusal and profile.starts(slots, rank),
        "is_marginal": not refusal and bool(-more_gib < spare_gib < less_gib),
        "refusal": refusal,
        "spare_gib": round(spare_gib, 3),
        "max_slots": 0 if refusal else _most_slots(profile, max_rank, needed),
        "longest_model_len": longest_model_len(profile, kv_tokens),
        "adapters": adapters,
        "host_gib": round(adapters * pinned_gib(profile, [rank]), 3),
    }


def pinned_gib(profile: Profile, ranks: Iterable[int]) -> float:
    """The host memory of adapters of these ranks, in all workers together."""
    # Torch pins a tensor in a block of the next power of two, which the rank multiplies.
    blocks = sum(1 << (rank - 1).bit_length() for rank in ranks)
    return blocks * _pinned_bytes_per_rank(profile) / GIB


def require_room_for_weights(profile: Profile) -> None:
    if not profile.kv_tokens(0, 1):
        raise InputError(
            f"{profile.model.name} leaves no KV cache on {profile.device}: its weights take "
            f"{profile.weights_gib:,.1f} of each GPU's {profile.device_memory_gib:,.1f} GiB. "
            "Raise --tensor-parallel, give --quantization, or choose a larger GPU."
        )


def require_start(profile: Profile) -> None:
    require_room_for_weights(profile)
    if not profile.starts(1, 1):
        longest = longest_model_len(profile, profile.kv_tokens(1, 1))
        raise InputError(
            f"{profile.description} cannot hold one sequence of max_model_len "
            f"{profile.engine.max_model_len:,}. Set max_model_len well under {longest:,}."
        )


def no_start_warnings(profile: Profile) -> list[str]:
    if profile.starts(0, 1):
        return []
    return [
        f"vLLM will not start with max_model_len {profile.engine.max_model_len:,}. Even without "
        f"slots, the longest is {longest_model_len(profile, profile.kv_tokens(0, 1)):,}. "
        "Lower --max-model-len; `loratwin plan` does so by itself."
    ]


def doubt_gib(profile: Profile) -> tuple[float, float]:
    if profile.estimate:
        return profile.estimate.less_kv_gib, profile.estimate.more_kv_gib
    kv_gib = profile.memory.kv_tokens_without_slots * profile.kv_bytes_per_token / GIB
    return (_MEASURED_DOUBT_SHARE * kv_gib,) * 2


def _pinned_bytes_per_rank(profile: Profile) -> float:
    if profile.estimate:
        return profile.estimate.pinned_bytes_per_rank
    linears = architecture_of(profile).linears()
    return pinned_bytes_per_rank(linears, profile.model.dtype_bytes, profile.gpus_per_server)


def _most_slots(profile: Profile, max_rank: int, needed_tokens: int) -> int:
    memory = profile.memory
    spare_tokens = max(
        0, memory.kv_tokens_without_slots - memory.kv_tokens_for_lora - needed_tokens
    )
    slots = min(MAX_ADAPTERS, int(spare_tokens / max(memory.slot_tokens(max_rank), 1e-12)))
    while slots and not profile.starts(slots, max_rank):  # blocks and tensors are rounded
        slots -= 1
    return slots


def longest_model_len(profile: Profile, kv_tokens: int) -> int:
    """Within the model's own limit, where that is known."""
    limit = (profile.estimate and profile.estimate.longest_model_len) or 2**30
    return bisect_right(range(1, limit + 1), kv_tokens, key=profile.tokens_to_start)
