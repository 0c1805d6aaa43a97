"""The KV cache and attention moved off the GPU (after FastDecode)."""

from pydantic import Field

from loratwin.core.profile import Profile
from loratwin.core.twin.mechanisms.base import Mechanism


class Offload(Mechanism):
    """Remote workers hold `remote_gib` of KV cache, and attend at `remote_speed` times the GPU's
    speed. In every layer, each token's q, k and v go out over the link and its result comes back.
    Nothing overlaps. Slots may fill the GPU. `remote_gib=0` turns it off.
    """

    name = "offload"
    decides = "adapter memory"
    remote_gib: float = Field(default=512.0, ge=0, le=2**20)
    remote_speed: float = Field(default=0.5, ge=1e-3)
    link_gbit_s: float = Field(default=400.0, ge=1e-2)

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        if not (self.remote_gib and profile.kv_tokens(slots, max_rank)):
            return profile
        model, step = profile.model, profile.step
        token_values = 2 * model.layers * (model.heads + model.kv_heads) * model.head_size
        transfer_ms = 8 * token_values * model.dtype_bytes / (self.link_gbit_s * 1e6)
        return profile.with_changes(
            memory={
                "kv_tokens_without_slots": self.remote_gib * 2**30 / profile.kv_bytes_per_token,
                "kv_tokens_per_slot": 0,
                "kv_tokens_per_slot_rank": 0,
                "kv_tokens_for_lora": 0,
                "slot_tensors": None,
            },
            step={
                "context_token_ms": step.context_token_ms / self.remote_speed,
                "decode_token_ms": step.decode_token_ms + transfer_ms,
                "prefill_token_ms": step.prefill_token_ms + transfer_ms,
            },
        )
