"""How long an engine step takes. The twin, the fit and every bound call these functions.

Every profile has the same form: a step takes the longer of the GPU's time and the host's, plus
the time to change the batch. Costs that a profile does not give are zero.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from loratwin.core.compiled import inlined
from loratwin.core.profile.engine import EngineSettings

# vLLM's LoRA kernels work on tiles of this rank, and split their sums more finely in small steps.
TILE_RANK = 16
SMALL_STEP_TOKENS = 128
SMALL_STEP_SPLITS, LARGE_STEP_SPLITS = 64, 8
# The tokens that one thread block of each LoRA kernel covers.
SHRINK_TOKENS, EXPAND_TOKENS = 32, 64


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


@inlined
def prefill_pairs(done_tokens: Any, chunk_tokens: Any, free_tokens: Any = 0) -> Any:
    """Pairs of a token in the chunk and a token before it, which is the work of attention.

    The first `free_tokens` of context are left out, for costs that already include them.
    """
    start = np.maximum(done_tokens - free_tokens, 0)
    end = np.maximum(done_tokens + chunk_tokens - free_tokens, 0)
    return (end - start) * (end + start) / 2


def server_costs(
    costs: Mapping[str, float],
    physics: Any,
    engine: EngineSettings,
    slots: Any,
    max_rank: Any,
    kernels_follow_batch: bool = False,
    cpu_adapters: Any = None,
    checked_tokens: float = 1.0,
) -> dict[str, Any]:
    """A profile's `StepCosts` and `Physics` in seconds, with what one server fixes multiplied in.

    With `kernels_follow_batch`, the costs of a slot are paid only for the adapters in a step. By
    default, CPU memory holds an adapter for each slot. What a decoding request costs is spread
    over its `checked_tokens`.
    """
    window, lora, host = physics.window, physics.lora, physics.host
    has_lora, rank = slots > 0, np.maximum(max_rank, TILE_RANK)
    rank_tiles = np.ceil(rank / TILE_RANK)
    cpu_adapters = slots if cpu_adapters is None else cpu_adapters
    paid_slots, per_adapter = (0, 1) if kernels_follow_batch else (slots, 0)
    any_token_ms = has_lora * costs["lora_token_ms"] + paid_slots * costs["slot_token_ms"]
    costs_ms = {
        "fixed_s": costs["base_ms"] + has_lora * costs["lora_ms"] + paid_slots * costs["slot_ms"],
        "decode_token_s": costs["decode_token_ms"] / checked_tokens + any_token_ms,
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
        "window_token_s": window.context_token_ms,
        "window_pair_s": window.prefill_pair_ms,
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
        "host_request_s": host.request_ms / checked_tokens,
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
        "graph_tokens": engine.graph_tokens,
        "window_tokens": window.tokens,
        "decode_window_tokens": window.tokens / checked_tokens,
        "lora_slots": slots,
        "lora_follows_batch": kernels_follow_batch or engine.specialize_active_lora,
        "lora_always_runs": not engine.skips_lora_without_adapters,
        "host_waited_share": not engine.async_scheduling,
        "has_window": window.tokens > 0,
        "has_host_work": any(vars(host).values()),
        "has_lora_kernels": any(vars(lora).values()) and bool(np.any(has_lora)),
    }


def step_time(costs: Any, shape: StepShape, curve_s: Any) -> Any:
    """In seconds, where `curve_s` is the part that follows from the token count alone.

    A step that only decodes is taken to have the batch of the one before.
    """
    gpu_s, host_s = batch_times(costs, shape, curve_s)
    gpu_s = gpu_s + backlog_time(costs, shape)
    change_s = batch_change_time(costs, shape, np.maximum(0.0, host_s - gpu_s))
    return np.maximum(gpu_s, host_s) + change_s * (shape.prefill_tokens >= 1)


@inlined
def batch_times(costs: Any, shape: StepShape, curve_s: Any) -> tuple[Any, Any]:
    """The GPU's time and the host's, as far as they follow from a step's tokens and adapters."""
    gpu_s, host_s = token_time(costs, shape) + curve_s, 0.0
    if costs["has_host_work"]:  # such tests only save the time of adding zeros
        waited_s, host_s = host_times(costs, shape)
        gpu_s = gpu_s + waited_s
    if costs["has_lora_kernels"]:
        gpu_s = gpu_s + lora_time(costs, shape)
    return gpu_s, host_s


@inlined
def token_time(costs: Any, shape: StepShape) -> Any:
    tokens = shape.decode_tokens + shape.prefill_tokens
    small_adapter_s = costs["small_adapter_s"] + costs["small_adapter_token_s"] * tokens
    small_s = small_adapter_s * shape.adapters + costs["small_token_s"] * tokens
    return (
        (costs["fixed_s"] + costs["eager_s"] * (tokens > costs["graph_tokens"]))
        + costs["decode_token_s"] * shape.decode_tokens
        + costs["prefill_token_s"] * shape.prefill_tokens
        + (costs["adapter_s"] + costs["adapter_token_s"] * tokens) * shape.adapters
        + small_s * (tokens < SMALL_STEP_TOKENS)
    )


@inlined
def backlog_time(costs: Any, shape: StepShape) -> Any:
    """Attention over the context, and the work on the queue."""
    context_tokens, pairs = shape.context_tokens, shape.prefill_pairs
    time_s = costs["context_token_s"] * context_tokens + costs["prefill_pair_s"] * pairs
    if costs["has_window"]:  # exact if a step's contexts all fit their windows, or none does
        seen_tokens = np.minimum(
            context_tokens, shape.decode_tokens * costs["decode_window_tokens"]
        )
        seen_pairs = np.minimum(pairs, shape.prefill_tokens * costs["window_tokens"])
        time_s = (
            time_s + costs["window_token_s"] * seen_tokens + costs["window_pair_s"] * seen_pairs
        )
    return time_s + (costs["waiting_s"] * shape.waiting + costs["skipped_s"] * shape.skipped)


@inlined
def lora_time(costs: Any, shape: StepShape) -> Any:
    """The kernels launch a block for each slot and tile. It is busy if its adapter has tokens."""
    tokens, adapters = shape.decode_tokens + shape.prefill_tokens, shape.adapters
    slots = costs["lora_slots"]
    if costs["lora_follows_batch"]:
        slots = np.minimum(slots, 2.0 ** np.ceil(np.log2(np.maximum(adapters, 1))))
    is_small = tokens < SMALL_STEP_TOKENS
    splits = LARGE_STEP_SPLITS + is_small * (SMALL_STEP_SPLITS - LARGE_STEP_SPLITS)
    launched_s = (slots + 1) * (
        costs["launched_shrink_s"] * splits * np.ceil(tokens / SHRINK_TOKENS)
        + costs["launched_expand_s"] * np.ceil(tokens / EXPAND_TOKENS)
    )
    # Decodes are spread over the adapters, whose last tiles are half empty. A prompt has one.
    shrink_tiles = np.maximum(adapters, shape.decode_tokens / SHRINK_TOKENS + adapters / 2)
    expand_tiles = np.maximum(adapters, shape.decode_tokens / EXPAND_TOKENS + adapters / 2)
    busy_s = (
        (costs["busy_kernels_s"] + costs["shrink_loop_s"] * (tokens >= SMALL_STEP_TOKENS))
        + costs["busy_shrink_s"] * splits * (shrink_tiles + shape.prefill_tokens / SHRINK_TOKENS)
        + costs["busy_expand_s"] * (expand_tiles + shape.prefill_tokens / EXPAND_TOKENS)
        + costs["lora_activation_s"] * tokens
        + costs["lora_weights_s"] * adapters
    )
    is_launched = (adapters > 0) | (costs["lora_always_runs"] > 0)
    return is_launched * (costs["lora_kernels_s"] + launched_s) + (adapters > 0) * busy_s


@inlined
def host_times(costs: Any, shape: StepShape) -> tuple[Any, Any]:
    """The host's time that the GPU must wait for, and all of it, which no step can beat."""
    work_s = costs["host_s"] + costs["host_request_s"] * shape.decode_tokens
    work_s = work_s + costs["host_adapter_s"] * shape.adapters
    is_eager = shape.decode_tokens + shape.prefill_tokens > costs["graph_tokens"]
    launch_s = np.maximum(
        np.maximum(costs["decode_launch_s"], costs["mixed_launch_s"] * (shape.prefill_tokens >= 1)),
        is_eager * (costs["eager_launch_s"] + costs["lora_launch_s"] * (shape.adapters > 0)),
    )
    return costs["host_waited_share"] * work_s, work_s + launch_s


@inlined
def batch_change_time(costs: Any, shape: StepShape, gpu_idle_s: Any) -> Any:
    """The GPU idles while the host tells LoRA's kernels of a batch that differs from the last.

    The host first waits for the step before to end, so async scheduling hides neither this nor the
    rest of its work on the step. That rest is no loss if the GPU idles for the host anyway.
    """
    tokens = shape.decode_tokens + shape.prefill_tokens
    unhidden_s = np.maximum(0.0, costs["unhidden_s"] - gpu_idle_s)
    return costs["batch_change_s"] + costs["batch_change_token_s"] * tokens + unhidden_s


def least_time(costs: Mapping[str, Any], shape: StepShape, token_share_s: float) -> Any:
    """`step_time` less all that another batching could avoid, for work that spans many steps.

    In place of a step's fixed cost, each token pays `token_share_s`, its least part of a step's.
    """
    avoidable = ("eager_s", "small_adapter_s", "small_token_s", "small_adapter_token_s")
    tokens = shape.decode_tokens + shape.prefill_tokens
    fixed_s = (token_share_s + costs["lora_activation_s"]) * tokens
    unavoidable = {**costs, **dict.fromkeys(avoidable, 0.0), "fixed_s": fixed_s}
    unavoidable["has_window"] = False
    shape = shape._replace(adapters=0, waiting=0, skipped=0)
    return token_time(unavoidable, shape) + backlog_time(unavoidable, shape)
