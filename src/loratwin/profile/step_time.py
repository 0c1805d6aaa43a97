"""How long an engine step takes. The twin, the fit and every bound call `step_time`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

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
    prefill_pairs: Any = 0  # summed over its chunks: see `prefill_pairs`


# No step is faster than this one, which has no tokens and no LoRA.
EMPTY_STEP = StepShape(0, 0, 0, 0)


def prefill_pairs(done_tokens: Any, chunk_tokens: Any, free_tokens: Any = 0) -> Any:
    """Pairs of a token in the chunk and a token before it, which is the work of attention.

    The first `free_tokens` of context are left out, for costs that already include them.
    """
    start = np.maximum(done_tokens - free_tokens, 0)
    end = np.maximum(done_tokens + chunk_tokens - free_tokens, 0)
    return (end - start) * (end + start) / 2


def server_costs(
    costs: Mapping[str, float],
    slots: Any,
    max_rank: Any,
    graph_tokens: int,
    kernels_follow_batch: bool = False,
) -> dict[str, Any]:
    """A profile's step costs in seconds, with what is fixed for one server multiplied in.

    With `kernels_follow_batch`, the costs of a slot are paid only for the adapters in a step.
    """
    has_lora, rank = slots > 0, np.maximum(max_rank, TILE_RANK)
    paid_slots, per_adapter = (0, 1) if kernels_follow_batch else (slots, 0)
    any_token_ms = has_lora * costs["lora_token_ms"] + paid_slots * costs["slot_token_ms"]
    costs_ms = {
        "fixed_s": costs["base_ms"] + has_lora * costs["lora_ms"] + paid_slots * costs["slot_ms"],
        "decode_token_s": costs["decode_token_ms"] + any_token_ms,
        "prefill_token_s": costs["prefill_token_ms"] + any_token_ms,
        "context_token_s": costs["context_token_ms"],
        "prefill_pair_s": costs["prefill_pair_ms"],
        "adapter_s": costs["adapter_ms"]
        + rank * costs["adapter_rank_ms"]
        + per_adapter * costs["slot_ms"],
        "adapter_token_s": costs["adapter_token_ms"] + per_adapter * costs["slot_token_ms"],
        "small_adapter_s": rank * costs["small_adapter_rank_ms"],
        "small_token_s": paid_slots * costs["small_slot_token_ms"],
        "small_adapter_token_s": per_adapter * costs["small_slot_token_ms"],
        "eager_s": costs["eager_ms"],
        "waiting_s": costs["waiting_ms"],
        "skipped_s": costs["skipped_ms"],
    }
    return {name: ms / 1e3 for name, ms in costs_ms.items()} | {"graph_tokens": graph_tokens}


def step_time(costs: Any, shape: StepShape) -> Any:
    """In seconds, from `server_costs`. numba compiles this very function into the twin."""
    tokens = shape.decode_tokens + shape.prefill_tokens
    small_adapter_s = costs["small_adapter_s"] + costs["small_adapter_token_s"] * tokens
    small_s = small_adapter_s * shape.adapters + costs["small_token_s"] * tokens
    return (
        small_s * (tokens < SMALL_STEP_TOKENS)
        + (costs["fixed_s"] + costs["eager_s"] * (tokens > costs["graph_tokens"]))
        + costs["decode_token_s"] * shape.decode_tokens
        + (
            costs["prefill_token_s"] * shape.prefill_tokens
            + costs["prefill_pair_s"] * shape.prefill_pairs
        )
        + (costs["waiting_s"] * shape.waiting + costs["skipped_s"] * shape.skipped)
        + (costs["adapter_s"] + costs["adapter_token_s"] * tokens) * shape.adapters
        + costs["context_token_s"] * shape.context_tokens
    )


def least_time(costs: Mapping[str, Any], shape: StepShape, token_share_s: float) -> Any:
    """`step_time` less all that another batching could avoid, for work that spans many steps.

    In place of a step's fixed cost, each token pays `token_share_s`, its part of a full step's.
    """
    avoidable = ("eager_s", "small_adapter_s", "small_token_s", "small_adapter_token_s")
    fixed_s = token_share_s * (shape.decode_tokens + shape.prefill_tokens)
    unavoidable = {**costs, **dict.fromkeys(avoidable, 0.0), "fixed_s": fixed_s}
    return step_time(unavoidable, shape._replace(adapters=0, waiting=0, skipped=0))
