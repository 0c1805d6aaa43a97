"""The vLLM settings that decide what the scheduler does."""

from pydantic import Field, field_validator

from loratwin.files import Frozen


class EngineSettings(Frozen):
    vllm_version: str
    block_tokens: int = Field(ge=1, le=4096)
    max_batched_tokens: int = Field(ge=1, le=2**24)
    max_sequences: int = Field(ge=1, le=2**24)
    max_model_len: int = Field(ge=2, le=2**30)
    # Steps with more tokens than this run without CUDA graphs.
    graph_tokens: int = Field(default=512, ge=0, le=2**24)
    # The next step is scheduled while this one runs, so blocks come free a step later.
    async_scheduling: bool = False
    # Admission needs room for the whole sequence, not just for its first chunk.
    reserve_whole_sequence: bool = False
    # A request whose last step is in flight still holds its adapter's slot.
    finishing_holds_slot: bool = False
    # The testbed turns away requests beyond this many unfinished ones.
    max_open_requests: int | None = Field(default=None, ge=1, le=2**30)

    @field_validator("block_tokens")
    @classmethod
    def _is_power_of_two(cls, value: int) -> int:
        if value & (value - 1):
            raise ValueError("must be a power of two")
        return value
