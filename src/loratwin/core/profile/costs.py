"""What an engine step and an adapter load cost. `step_time.py` adds the costs up."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from loratwin.core.profile.engine import EngineSettings
from loratwin.core.profile.shapes import ModelShape, weight_bytes
from loratwin.core.profile.step_time import StepShape, server_costs, step_time
from loratwin.core.storage.files import Frozen

Cost = Annotated[float, Field(ge=0, le=1e6)]


class StepCosts(Frozen):
    """The costs that a step pays so many times over; `docs/twin.md` gives the reason for each."""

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


class TokenCurve(Frozen):
    """Matrix products, experts, small kernels and all-reduces, by the tokens in a step."""

    tokens: tuple[int, ...] = Field(default=(1,), min_length=1, max_length=4096)
    ms: tuple[Cost, ...] = (0,)

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        is_rising = all(one < later for one, later in pairwise((0, *self.tokens)))
        if len(self.ms) != len(self.tokens) or not is_rising:
            raise ValueError("give rising tokens from 1, and one time for each")
        return self

    def ms_at(self, tokens: Any, graph_tokens: int) -> Any:
        """A step that replays a CUDA graph is padded to the next size that was captured."""
        if not any(self.ms):  # only to save time
            return 0.0 * tokens
        tokens = np.maximum(tokens, 1)
        size = np.select([tokens <= 2, tokens <= 4, tokens <= 256], [1, 4, 8], 16)
        padded = np.where(tokens <= graph_tokens, np.ceil(tokens / size) * size, tokens)
        return np.interp(padded, self.tokens, self.ms) * np.maximum(1, padded / self.tokens[-1])


class WindowCosts(Frozen):
    """Attention in the layers that see only the last `tokens`."""

    tokens: int = Field(default=0, ge=0, le=2**30)
    context_token_ms: Cost = 0
    prefill_pair_ms: Cost = 0


class LoraKernelCosts(Frozen):
    """For all layers. Shrink costs are for one tile of rank and one split of the sum."""

    kernels_ms: Cost = 0
    # The longest block of each kernel: if it has any work, and if its sum is split only coarsely.
    busy_kernels_ms: Cost = 0
    shrink_loop_ms: Cost = 0
    launched_shrink_ms: Cost = 0
    launched_expand_ms: Cost = 0
    busy_shrink_ms: Cost = 0
    busy_expand_ms: Cost = 0
    activation_token_ms: Cost = 0
    weights_rank_ms: Cost = 0


class HostCosts(Frozen):
    """The CPU's work. It adds to a step under sync scheduling, and overlaps it under async."""

    step_ms: Cost = 0
    request_ms: Cost = 0
    # For each adapter in a step, vLLM lists all the adapters in CPU memory to look it up.
    adapter_ms: Cost = 0
    listed_adapter_ms: Cost = 0
    # With LoRA on, in a step whose batch is not that of the step before.
    batch_change_ms: Cost = 0
    batch_change_token_ms: Cost = 0
    unhidden_ms: Cost = 0  # the part of `step_ms` that then follows, under async scheduling
    # Launching the kernels of a step that only decodes, of one that also prefills, and of one
    # that is too large for a CUDA graph, where LoRA's kernels add theirs.
    decode_launch_ms: Cost = 0
    mixed_launch_ms: Cost = 0
    eager_launch_ms: Cost = 0
    lora_launch_ms: Cost = 0
    # The API server parses and tokenises one request at a time.
    intake_ms: Cost = 0
    intake_token_ms: Cost = 0


class Physics(Frozen):
    """A step's other costs, each zero unless given. `docs/estimates.md` explains them."""

    curve: TokenCurve = TokenCurve()
    window: WindowCosts = WindowCosts()
    lora: LoraKernelCosts = LoraKernelCosts()
    host: HostCosts = HostCosts()

    def scaled(self, curve: float = 1, lora: float = 1, launch: float = 1) -> "Physics":
        """With these factors on the token curve, LoRA's kernels and the launches, and nothing else.

        A calibrated profile holds the rest of the host's work in its linear costs.
        """
        launches = {name: launch * ms for name, ms in self.host if name.endswith("launch_ms")}
        return Physics(
            curve=TokenCurve(
                tokens=self.curve.tokens, ms=tuple(curve * ms for ms in self.curve.ms)
            ),
            lora=LoraKernelCosts(**{name: lora * ms for name, ms in self.lora}),
            host=HostCosts(**launches),
        )


NO_PHYSICS = Physics()


def step_terms(shape: StepShape, graph_tokens: int) -> dict[str, Any]:
    """How many times a step pays each cost, which is its time if that cost alone is 1 ms."""
    nothing = {name: 0.0 for name in StepCosts.model_fields if name != "frontend_ms"}
    server = (
        EngineSettings.model_construct(graph_tokens=graph_tokens),
        shape.slots,
        shape.max_rank,
    )
    alone = {name: server_costs(nothing | {name: 1.0}, NO_PHYSICS, *server) for name in nothing}
    return {name: 1e3 * step_time(costs, shape, 0.0) for name, costs in alone.items()}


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
