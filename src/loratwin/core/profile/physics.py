"""The costs of a step that come in sections, each zero unless given. See `docs/estimates.md`."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from loratwin.core.profile.costs import Cost
from loratwin.core.profile.engine import EngineSettings
from loratwin.core.profile.step_time import TILE_RANK
from loratwin.core.storage.files import Frozen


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

    def server_costs(
        self,
        slots: Any,
        max_rank: Any,
        engine: EngineSettings,
        kernels_follow_batch: bool = False,
        cpu_adapters: Any = None,
    ) -> dict[str, Any]:
        """In seconds, for `step_time.py`. By default, CPU memory holds an adapter for each slot."""
        cpu_adapters = slots if cpu_adapters is None else cpu_adapters
        lora, host, has_lora = self.lora, self.host, slots > 0
        rank_tiles = np.ceil(np.maximum(max_rank, 1) / TILE_RANK)
        costs_ms = {
            "window_token_s": self.window.context_token_ms,
            "window_pair_s": self.window.prefill_pair_ms,
            "lora_kernels_s": has_lora * lora.kernels_ms,
            "busy_kernels_s": lora.busy_kernels_ms,
            "shrink_loop_s": lora.shrink_loop_ms,
            "launched_shrink_s": has_lora * lora.launched_shrink_ms * rank_tiles,
            "launched_expand_s": has_lora * lora.launched_expand_ms,
            "busy_shrink_s": lora.busy_shrink_ms * rank_tiles,
            "busy_expand_s": lora.busy_expand_ms,
            "lora_activation_s": has_lora * lora.activation_token_ms,
            "lora_weights_s": lora.weights_rank_ms * max_rank,
            "host_s": host.step_ms,
            "host_request_s": host.request_ms,
            "host_adapter_s": host.adapter_ms + host.listed_adapter_ms * cpu_adapters,
            "batch_change_s": has_lora * host.batch_change_ms,
            "batch_change_token_s": has_lora * host.batch_change_token_ms,
            "unhidden_s": has_lora * engine.async_scheduling * host.unhidden_ms,
            "decode_launch_s": host.decode_launch_ms,
            "mixed_launch_s": host.mixed_launch_ms,
            "eager_launch_s": host.eager_launch_ms,
            "lora_launch_s": host.lora_launch_ms,
            "intake_s": host.intake_ms,
            "intake_token_s": host.intake_token_ms,
        }
        return {name: ms / 1e3 for name, ms in costs_ms.items()} | {
            "window_tokens": self.window.tokens,
            "has_window": self.window.tokens > 0,
            "has_host_work": any(vars(host).values()),
            "has_lora_kernels": any(vars(lora).values()) and bool(np.any(has_lora)),
            "lora_slots": slots,
            "lora_follows_batch": kernels_follow_batch or engine.specialize_active_lora,
            "lora_always_runs": not engine.skips_lora_without_adapters,
            "host_waited_share": not engine.async_scheduling,
        }


NO_PHYSICS = Physics()
