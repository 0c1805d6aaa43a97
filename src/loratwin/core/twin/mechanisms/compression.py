"""Adapters stored compressed, and decoded as they are loaded (after CacheGen)."""

from typing import Literal

from pydantic import Field

from loratwin.core.profile import Profile
from loratwin.core.twin.mechanisms.base import Mechanism


class Compression(Mechanism):
    """A load from `tier` moves `size_share` of the bytes, and then decodes them.

    The whole load time is taken to shrink with the bytes, which flatters compression.
    """

    name = "compression"
    decides = "compression"
    size_share: float = Field(default=0.5, gt=0, le=1)
    decode_ms_per_rank: float = Field(default=0.0, ge=0, le=1e6)
    tier: Literal["disk", "cpu"] = "disk"

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        fixed, per_rank = f"{self.tier}_ms", f"{self.tier}_rank_ms"
        load = profile.load.model_dump()
        copies = ("copy_ms", "copy_rank_ms") if self.tier == "cpu" else ()
        return profile.with_changes(
            load={
                **{name: load[name] * self.size_share for name in copies},
                fixed: load[fixed] * self.size_share,
                per_rank: load[per_rank] * self.size_share + self.decode_ms_per_rank,
            }
        )
