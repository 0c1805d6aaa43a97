"""How much KV cache the adapter slots leave."""

from typing import Annotated

from pydantic import Field

from loratwin.errors import InputError
from loratwin.files import Frozen

SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Far beyond any real model, and small enough that no product of them overflows.
_Count = Annotated[int, Field(ge=1, le=2**14)]
_Width = Annotated[int, Field(ge=1, le=2**24)]


def slot_rank(rank: int) -> int:
    """The smallest `--max-lora-rank` that holds an adapter of `rank` in every vLLM version."""
    for allowed in SLOT_RANKS:
        if rank <= allowed:
            return allowed
    raise InputError(f"Rank {rank} is over vLLM's limit: use at most {SLOT_RANKS[-1]}.")


class ModelShape(Frozen):
    """A dense decoder."""

    name: str
    layers: _Count
    hidden_size: _Width
    intermediate_size: _Width
    heads: _Count
    kv_heads: _Count
    head_size: _Count
    vocab_size: _Width
    tied_embeddings: bool = False
    dtype_bytes: int = Field(default=2, ge=1, le=8)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype_bytes

    @property
    def pairs_per_token_of_work(self) -> float:
        """How many pairs of attention take as much arithmetic as one token's linear layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        weights = self.hidden_size * (attention + 3 * self.intermediate_size)
        return weights / (2 * self.heads * self.head_size)


class MemoryModel(Frozen):
    """KV capacity, which falls linearly with the slots and with slots × rank."""

    kv_tokens_without_slots: float = Field(gt=0, le=2**40)
    kv_tokens_per_slot: float = Field(ge=0, le=2**40)
    kv_tokens_per_slot_rank: float = Field(ge=0, le=2**40)

    def kv_tokens(self, slots: int, max_rank: int, block_tokens: int) -> int:
        lost = slots * (self.kv_tokens_per_slot + max_rank * self.kv_tokens_per_slot_rank)
        return max(0, int((self.kv_tokens_without_slots - lost) // block_tokens)) * block_tokens
