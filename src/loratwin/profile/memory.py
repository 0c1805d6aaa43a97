"""How much KV cache the adapter slots leave."""

from typing import Any

from pydantic import Field

from loratwin.errors import InputError
from loratwin.files import Frozen

SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def slot_rank(rank: int) -> int:
    """The smallest `--max-lora-rank` that holds an adapter of `rank` in every vLLM version."""
    for allowed in SLOT_RANKS:
        if rank <= allowed:
            return allowed
    raise InputError(f"Rank {rank} is over vLLM's limit: use at most {SLOT_RANKS[-1]}.")


class MemoryModel(Frozen):
    """KV capacity, which falls linearly with the slots and with slots × rank."""

    kv_tokens_without_slots: float = Field(gt=0, le=2**40)
    kv_tokens_per_slot: float = Field(ge=0, le=2**40)
    kv_tokens_per_slot_rank: float = Field(ge=0, le=2**40)

    def slot_tokens(self, rank: Any) -> Any:
        """The KV tokens that one slot takes, for a rank or an array of them."""
        return self.kv_tokens_per_slot + rank * self.kv_tokens_per_slot_rank

    def kv_tokens(self, slots: int, max_rank: int, block_tokens: int) -> int:
        lost = slots * self.slot_tokens(max_rank)
        return max(0, int((self.kv_tokens_without_slots - lost) // block_tokens)) * block_tokens
