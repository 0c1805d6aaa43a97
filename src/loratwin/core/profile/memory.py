"""How much KV cache the adapter slots leave."""

import math
from bisect import bisect_left, insort
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile.groups import MOST_GROUPS, ONE_GROUP, LayerGroups, groups_of_share
from loratwin.core.storage.files import Frozen

SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Torch's allocator packs tensors of 1 to 10 MiB into segments of 20, and rounds larger ones to 2.
_SMALL_BYTES, _LARGE_BYTES, _SEGMENT_BYTES, _ROUND_BYTES = (mib * 2**20 for mib in (1, 10, 20, 2))


def slot_rank(rank: int) -> int:
    """The smallest `--max-lora-rank` that holds an adapter of `rank` in every vLLM version."""
    for allowed in SLOT_RANKS:
        if rank <= allowed:
            return allowed
    raise InputError(f"Rank {rank} is over vLLM's limit: use at most {SLOT_RANKS[-1]}.")


class SlotTensors(Frozen):
    """What one GPU allocates for the slots: tensors of `bytes_per_slot_rank`, in each layer."""

    layers: int = Field(ge=1, le=2**14)
    bytes_per_slot_rank: tuple[Annotated[int, Field(ge=1, le=2**40)], ...] = Field(max_length=64)
    kv_bytes_per_token: int = Field(ge=1, le=2**40)

    def wasted_tokens(self, slot_ranks: Any) -> float:
        """The KV tokens lost to the allocator's rounding, at this product of slots and rank."""
        sizes = tuple(int(slot_ranks) * size for size in self.bytes_per_slot_rank)
        return _wasted_bytes(sizes, self.layers) / self.kv_bytes_per_token


@lru_cache(4096)
def _wasted_bytes(sizes: tuple[int, ...], layers: int) -> int:
    """Each tensor takes the smallest gap that holds it, or else a new segment."""
    gaps: list[int] = []
    for size in [size for size in sizes if size > _SMALL_BYTES] * layers:
        if (place := bisect_left(gaps, size)) < len(gaps):
            room = gaps.pop(place)
        elif size < _LARGE_BYTES:
            room = _SEGMENT_BYTES
        else:
            room = math.ceil(size / _ROUND_BYTES) * _ROUND_BYTES
        insort(gaps, room - size)
    return sum(gaps)


class _Window(Frozen):
    window_tokens: int = Field(ge=1, le=2**30, alias="tokens")
    kv_share: float = Field(gt=0, le=1)


class MemoryModel(Frozen):
    """KV capacity, which falls with the slots and with slots × rank."""

    kv_tokens_without_slots: float = Field(gt=0, le=2**40)
    kv_tokens_per_slot: float = Field(ge=0, le=2**40)
    kv_tokens_per_slot_rank: float = Field(ge=0, le=2**40)
    kv_tokens_for_lora: float = Field(default=0, ge=0, le=2**40)  # lost at any number of slots
    slot_tensors: SlotTensors | None = None
    groups: tuple[LayerGroups, ...] = Field(default=ONE_GROUP, min_length=1)
    # For one GPU, of a measured model whose shape does not tell them.
    kv_bytes_per_token: int | None = Field(default=None, ge=1)
    weights_gib: float | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_2(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and "window" in fields):
            return fields
        fields = dict(fields)
        if (window := fields.pop("window")) is None:
            return fields
        return fields | {"groups": groups_of_share(**dict(_Window.model_validate(window)))}

    @field_validator("groups")
    @classmethod
    def _are_few(cls, groups: tuple[LayerGroups, ...]) -> tuple[LayerGroups, ...]:
        if sum(each.count for each in groups) > MOST_GROUPS:
            raise ValueError(f"give at most {MOST_GROUPS} groups")
        return groups

    @property
    def has_state(self) -> bool:
        return any(each.kind == "state" for each in self.groups)

    def slot_tokens(self, rank: Any) -> Any:
        """The KV tokens that one slot takes, for a rank or an array of them."""
        return self.kv_tokens_per_slot + rank * self.kv_tokens_per_slot_rank

    def room_tokens(self, slots: int, max_rank: int) -> float:
        """What the slots leave, which is negative if they do not fit."""
        lost = slots * self.slot_tokens(max_rank) + (slots > 0) * self.kv_tokens_for_lora
        if self.slot_tensors:
            lost += self.slot_tensors.wasted_tokens(slots * max_rank)
        return self.kv_tokens_without_slots - lost

    def kv_tokens(self, slots: int, max_rank: int, block_tokens: int) -> int:
        return max(0, int(self.room_tokens(slots, max_rank) // block_tokens)) * block_tokens
