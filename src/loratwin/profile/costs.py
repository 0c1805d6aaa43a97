"""What an engine step and an adapter load cost."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from loratwin.files import Frozen

Cost = Annotated[float, Field(ge=0, le=1e6)]
# vLLM's LoRA kernels work on tiles of this rank, and split their sums more finely in small steps.
TILE_RANK = 16
SMALL_STEP_TOKENS = 128


class StepShape(NamedTuple):
    """What one step holds. Each field is a number, or a column of them."""

    slots: Any
    max_rank: Any
    decode_tokens: Any
    prefill_tokens: Any
    context_tokens: Any = 0
    adapters: Any = 0
    waiting: Any = 0
    skipped: Any = 0


class StepCosts(Frozen):
    """A step's time is the sum of these terms; `docs/twin.md` gives the reason for each."""

    base_ms: float = Field(ge=1e-3, le=1e6)
    decode_token_ms: Cost = 0
    prefill_token_ms: Cost = 0
    context_token_ms: Cost = 0
    lora_ms: Cost = 0
    lora_token_ms: Cost = 0
    slot_ms: Cost = 0
    slot_token_ms: Cost = 0
    adapter_ms: Cost = 0
    adapter_rank_ms: Cost = 0
    adapter_token_ms: Cost = 0
    small_adapter_rank_ms: Cost = 0
    small_slot_token_ms: Cost = 0
    eager_ms: Cost = 0
    waiting_ms: Cost = 0
    skipped_ms: Cost = 0
    # Outside the step: HTTP, tokenising and streaming, added to each request's latency.
    frontend_ms: Cost = 0

    def step_ms(self, shape: StepShape, graph_tokens: int) -> Any:
        terms = step_terms(shape, graph_tokens)
        return sum(getattr(self, name) * amount for name, amount in terms.items())


def step_terms(shape: StepShape, graph_tokens: int) -> dict[str, Any]:
    """How many times a step pays each cost."""
    tokens = shape.decode_tokens + shape.prefill_tokens
    rank, is_small = np.maximum(shape.max_rank, TILE_RANK), tokens < SMALL_STEP_TOKENS
    return {
        "base_ms": 1 + 0 * tokens,
        "decode_token_ms": shape.decode_tokens,
        "prefill_token_ms": shape.prefill_tokens,
        "context_token_ms": shape.context_tokens,
        "lora_ms": shape.slots > 0,
        "lora_token_ms": (shape.slots > 0) * tokens,
        "slot_ms": shape.slots,
        "slot_token_ms": shape.slots * tokens,
        "adapter_ms": shape.adapters,
        "adapter_rank_ms": shape.adapters * rank,
        "adapter_token_ms": shape.adapters * tokens,
        "small_adapter_rank_ms": is_small * shape.adapters * rank,
        "small_slot_token_ms": is_small * shape.slots * tokens,
        "eager_ms": tokens > graph_tokens,
        "waiting_ms": shape.waiting,
        "skipped_ms": shape.skipped,
    }


class LoadCosts(Frozen):
    """Bringing one adapter into a slot from CPU memory, and into CPU memory from disk."""

    cpu_ms: Cost = 0
    cpu_rank_ms: Cost = 0
    disk_ms: Cost = 0
    disk_rank_ms: Cost = 0
    # Scales the expected reloads of adapters that vLLM evicts while they are in the batch.
    reload_factor: Cost = 1
    # The API server stalls this long at each adapter's first request.
    first_use_ms: Cost = 0

    def from_cpu_ms(self, rank: Any) -> Any:
        return self.cpu_ms + self.cpu_rank_ms * rank

    def from_disk_ms(self, rank: Any) -> Any:
        return self.disk_ms + self.disk_rank_ms * rank
