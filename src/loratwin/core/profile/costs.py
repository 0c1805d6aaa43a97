"""What an engine step and an adapter load cost."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from loratwin.core.profile.shapes import ModelShape, weight_bytes
from loratwin.core.profile.step_time import StepShape, linear_time, server_costs
from loratwin.core.storage.files import Frozen

Cost = Annotated[float, Field(ge=0, le=1e6)]


class StepCosts(Frozen):
    """A step's time is the sum of these terms; `docs/twin.md` gives the reason for each."""

    base_ms: float = Field(ge=1e-3, le=1e6)
    decode_token_ms: Cost = 0
    prefill_token_ms: Cost = 0
    context_token_ms: Cost = 0
    # Prefill attention. 0 means that it was not measured: see `Profile.prefill_attention`.
    prefill_pair_ms: Cost = 0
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
        """By these costs alone. `Profile.step_ms` adds attention that was not measured."""
        return _step_ms(vars(self), shape, graph_tokens)

    def scaled(self, known: ModelShape, wanted: ModelShape, lora: float) -> "StepCosts":
        """These costs of `known` for the model `wanted`, whose adapters are `lora` times as big."""

        def ratio(size: Callable[[ModelShape], float]) -> float:
            return size(wanted) / size(known)

        weights, layers = ratio(weight_bytes), wanted.layers / known.layers
        factors = {
            **dict.fromkeys(("base_ms", "decode_token_ms", "prefill_token_ms"), weights),
            **dict.fromkeys(("lora_ms", "eager_ms"), layers),
            **dict.fromkeys(("waiting_ms", "skipped_ms", "frontend_ms"), 1.0),
            "context_token_ms": ratio(lambda model: model.kv_bytes_per_token),
            "prefill_pair_ms": layers * ratio(lambda model: model.heads * model.head_size),
        }
        return StepCosts(**{name: cost * factors.get(name, lora) for name, cost in self})


def step_terms(shape: StepShape, graph_tokens: int) -> dict[str, Any]:
    """How many times a step pays each cost, which is its time if that cost alone is 1 ms."""
    nothing = {name: 0.0 for name in StepCosts.model_fields if name != "frontend_ms"}
    return {name: _step_ms(nothing | {name: 1.0}, shape, graph_tokens) for name in nothing}


def _step_ms(costs: dict[str, float], shape: StepShape, graph_tokens: int) -> Any:
    return 1e3 * linear_time(server_costs(costs, shape.slots, shape.max_rank, graph_tokens), shape)


class LoadCosts(Frozen):
    """Bringing one adapter into a slot from CPU memory, and into CPU memory from disk."""

    cpu_ms: Cost = 0
    cpu_rank_ms: Cost = 0
    # The GPU's side of the same load, which runs beside the host's.
    copy_ms: Cost = 0
    copy_rank_ms: Cost = 0
    disk_ms: Cost = 0
    disk_rank_ms: Cost = 0
    # Scales the expected reloads of adapters that vLLM evicts while they are in the batch.
    reload_factor: Cost = 1
    # The API server stalls this long at each adapter's first request.
    first_use_ms: Cost = 0

    def from_cpu_ms(self, rank: Any) -> Any:
        host_ms = self.cpu_ms + self.cpu_rank_ms * rank
        return np.maximum(host_ms, self.copy_ms + self.copy_rank_ms * rank)

    def from_disk_ms(self, rank: Any) -> Any:
        return self.disk_ms + self.disk_rank_ms * rank
