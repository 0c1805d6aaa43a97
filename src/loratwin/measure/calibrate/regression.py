"""The parts of a profile that follow from the measurements without simulation."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import brentq, nnls

from loratwin.core.profile import CalibratedRange, LoadCosts, MemoryModel, StepCosts, StepShape
from loratwin.core.profile.costs import step_terms
from loratwin.core.profile.memory import SlotTensors
from loratwin.core.workload import Lengths, ShareGptShape

_CORRELATION_LIMIT = 0.8
# Attention is too small a part of a prefill to tell from its tokens' cost, until a token has on
# average this many before it.
_LONG_CONTEXT_TOKENS = 4096


def fit_memory(capacity: pd.DataFrame, tensors: SlotTensors | None = None) -> MemoryModel:
    """With the allocator's rounding of `tensors`, unless the starts fit better without."""
    started = capacity.dropna(subset="kv_tokens")
    fits = [_fit_memory(started, each) for each in dict.fromkeys((None, tensors))]

    def misfit(fit: MemoryModel) -> float:
        rooms = map(fit.room_tokens, started.slots, started.max_rank)
        return float((np.array(list(rooms)) / started.kv_tokens - 1).abs().sum())

    return min(fits, key=misfit)


def _fit_memory(started: pd.DataFrame, tensors: SlotTensors | None) -> MemoryModel:
    slots, max_rank = started.slots.to_numpy(float), started.max_rank.to_numpy(float)
    columns = np.column_stack([np.ones(len(slots)), -slots, -slots * max_rank])
    wasted = [tensors.wasted_tokens(size) if tensors else 0 for size in slots * max_rank]
    unrounded = started.kv_tokens.to_numpy(float) + wasted
    without_slots, per_slot, per_slot_rank = _relative_nnls(columns, unrounded)
    return MemoryModel(
        kv_tokens_without_slots=without_slots,
        kv_tokens_per_slot=per_slot,
        kv_tokens_per_slot_rank=per_slot_rank,
        slot_tensors=tensors,
    )


def fit_loads(loads: pd.DataFrame) -> LoadCosts:
    columns = np.column_stack([np.ones(len(loads)), loads["rank"]])
    cpu_ms, cpu_rank_ms = _relative_nnls(columns, loads.from_cpu_ms.to_numpy())
    disk_ms, disk_rank_ms = _relative_nnls(columns, loads.from_disk_ms.to_numpy())
    return LoadCosts(
        cpu_ms=cpu_ms, cpu_rank_ms=cpu_rank_ms, disk_ms=disk_ms, disk_rank_ms=disk_rank_ms
    )


def measured_shape(steps: pd.DataFrame) -> StepShape:
    """The steps as columns. They hold prefill pairs only if those can tell attention's cost."""
    steps = steps.assign(prefill_pairs=_telling_pairs(steps))
    return StepShape(*(steps[name].to_numpy() for name in StepShape._fields))


def measured_terms(steps: pd.DataFrame, graph_tokens: int) -> pd.DataFrame:
    return pd.DataFrame(step_terms(measured_shape(steps), graph_tokens), steps.index, dtype=float)


def _telling_pairs(steps: pd.DataFrame) -> pd.Series | float:
    """The steps' prefill pairs if they hold both long and much shorter contexts, and else 0."""
    if "prefill_pairs" not in steps:
        return 0.0
    pairs = steps.prefill_pairs.fillna(0)
    context_tokens = (pairs / steps.prefill_tokens)[steps.prefill_tokens > 0]
    longest, shortest = context_tokens.max(), context_tokens.min()
    return pairs if longest >= max(_LONG_CONTEXT_TOKENS, 2 * shortest) else 0.0


def costs_in_steps(steps: pd.DataFrame) -> set[str]:
    """Those that the steps tell apart, since their cause varies."""
    shape, with_lora = measured_shape(steps), steps[steps.slots > 0]
    causes = {
        "decode_token": shape.decode_tokens,
        "prefill_token": shape.prefill_tokens,
        "context_token": shape.context_tokens,
        "prefill_attention": shape.prefill_pairs,
        **dict.fromkeys(("step", "launches"), shape.decode_tokens + shape.prefill_tokens),
        **dict.fromkeys(("lora", "lora_token"), steps.slots > 0),
        "adapter": with_lora.adapters,
        "slot": with_lora.slots,
        "slot_queue": steps.skipped,
    }
    return {cost for cost, cause in causes.items() if len(np.unique(cause)) > 1}


def fit_steps(steps: pd.DataFrame, graph_tokens: int) -> StepCosts:
    return StepCosts(**fit_terms(measured_terms(steps, graph_tokens), steps.step_ms.to_numpy()))


def fit_terms(terms: pd.DataFrame, step_ms: NDArray) -> dict[str, float]:
    """A first guess. Small steps are too few to price apart, so whole runs do that later."""
    terms = terms.drop(columns=["small_adapter_rank_ms", "small_slot_token_ms"])
    costs = dict(zip(terms, _relative_nnls(terms.to_numpy(), step_ms), strict=True))
    return costs | {"base_ms": max(costs["base_ms"], 0.01 * step_ms.min())}


def fit_lengths(runs: pd.DataFrame, block_tokens: int) -> ShareGptShape:
    """From runs that served their traffic, where finished requests are a fair sample."""
    served = runs[runs.status == "ok"]
    requests = served.finished.sum()
    output_tokens = (served.output_tok_s * served.duration_s).sum()
    total_tokens = (served.total_tok_s * served.duration_s).sum()
    asked_tokens = (served.asked_output_tokens * served.finished).sum()
    means = {
        "mean_prompt_tokens": round((total_tokens - output_tokens) / requests, 2),
        "mean_output_tokens": round(output_tokens / requests, 2),
        "generated_share": round(min(1.0, output_tokens / asked_tokens), 4),
    }
    # The KV cache that a running request holds, on average, shows how the two lengths go together.
    known = served.dropna(subset=["mean_kv_share", "kv_tokens", "mean_running"])
    if known.empty:
        return ShareGptShape(**means)
    held_tokens = (known.mean_kv_share * known.kv_tokens).sum() / known.mean_running.sum()

    def excess_tokens(correlation: float) -> float:
        pool = Lengths.sharegpt(ShareGptShape(**means, correlation=correlation))
        context = pool.prompt_tokens + (pool.output_tokens + block_tokens) / 2
        return float(np.average(context, weights=pool.output_tokens) - held_tokens)

    ends = (-_CORRELATION_LIMIT, _CORRELATION_LIMIT)
    if excess_tokens(ends[0]) * excess_tokens(ends[1]) > 0:
        return ShareGptShape(**means)
    return ShareGptShape(**means, correlation=round(brentq(excess_tokens, *ends, xtol=1e-3), 3))


def fit_open_request_ceiling(runs: pd.DataFrame) -> int | None:
    """One constant for the testbed, from the runs whose queue stopped growing."""
    full = runs[runs.queue_full & runs.client_behind]
    return None if full.empty else int(round((full.max_waiting + full.mean_running).median(), -2))


def calibrated_range(runs: pd.DataFrame) -> CalibratedRange:
    return CalibratedRange(
        max_adapters=runs.adapters.max(),
        max_slots=runs.slots.max(),
        max_rank=runs.max_rank.max(),
        max_rate_per_s=runs.offered_req_s.max(),
    )


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _relative_nnls(columns: NDArray, measured: NDArray) -> list[float]:
    """Non-negative coefficients with the least squared relative error."""
    relative = columns / np.maximum(measured, 1e-9)[:, None]
    scale = np.maximum(np.abs(relative).max(axis=0), 1e-300)
    coefficients, _ = nnls(relative / scale, np.ones(len(measured)))
    return [rounded(value) for value in coefficients / scale]
