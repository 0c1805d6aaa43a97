"""How long a step takes, and the running sums over time."""

import math

import numpy as np

from loratwin.compiled import inlined
from loratwin.profile.step_time import SMALL_STEP_TOKENS
from loratwin.twin.reloads import expected_reloads
from loratwin.twin.state import NONE, Engine


@inlined
def run_step(engine: Engine, next_arrival_s: float, until_s: float, until_step: int) -> None:
    """Put the scheduled step in flight. One that only decodes is repeated until the next event."""
    step, scheduler, totals = engine.step, engine.scheduler, engine.totals
    stall_s = 0.0
    if step.misses:
        reloads = 0.0 if engine.options.pins_batch else expected_reloads(engine)
        totals.reloads += reloads
        stall_s = max(0.0, step.load_s + reloads * engine.costs.reload_s - _overlap_s(engine))
    length_s, step.stall_s = _compute_s(engine) + stall_s, stall_s
    began_s, first_free_blocks = step.end_s, scheduler.free_blocks
    step.start_s, step.end_s = began_s, began_s + length_s
    step.in_flight, step.departures = True, 0
    totals.preemptions += step.preempted
    # Where a mechanism reorders the queue, time alone can change what is admitted.
    unsettled = scheduler.waiting * engine.options.reorders
    if step.prefill_tokens + step.preempted + scheduler.finishing + unsettled == 0:
        _repeat(engine, length_s, next_arrival_s, until_s, until_step)
    _add_time(engine, step.end_s - began_s, (first_free_blocks + scheduler.free_blocks) / 2)


@inlined
def _overlap_s(engine: Engine) -> float:
    """With async scheduling, the host loads adapters while the GPU computes the step before."""
    step = engine.step
    return engine.limits.async_scheduling * max(0.0, step.end_s - step.start_s - step.stall_s)


@inlined
def _repeat(
    engine: Engine, length_s: float, next_arrival_s: float, until_s: float, until_step: int
) -> None:
    """Run the same batch on, until a request ends or arrives or the blocks run out."""
    step, scheduler = engine.step, engine.scheduler
    finishing_at, blocks_due = engine.finishing_at, engine.blocks_due
    # Unsigned, so that numba does not check for negative indices in this hottest of loops.
    one, number = np.uint64(1), np.uint64(step.number)
    last_bucket, last_phase = np.uint64(len(finishing_at) - 1), np.uint64(len(blocks_due) - 1)
    free_blocks, start_s, end_s = scheduler.free_blocks, step.start_s, step.end_s
    growth_s = scheduler.decoding * engine.costs.context_token_s
    # With async scheduling, the next step is made up when this one starts.
    start_before_s = next_arrival_s if engine.limits.async_scheduling else math.inf
    end_before_s = until_s if engine.limits.async_scheduling else min(next_arrival_s, until_s)
    while end_s < end_before_s and finishing_at[number & last_bucket] == NONE:
        due = blocks_due[(number + one) & last_phase]
        if due > free_blocks or start_s >= start_before_s or number >= np.uint64(until_step):
            break
        number += one
        free_blocks -= due
        length_s += growth_s
        start_s, end_s = end_s, end_s + length_s
    scheduler.context_tokens += (np.int64(number) - step.number) * scheduler.decoding
    scheduler.free_blocks = free_blocks
    step.number, step.start_s, step.end_s = number, start_s, end_s


@inlined
def _compute_s(engine: Engine) -> float:
    step, scheduler, costs = engine.step, engine.scheduler, engine.costs
    tokens = step.decode_tokens + step.prefill_tokens
    if tokens == 0:
        return 0.0
    small_adapter_s = costs.small_adapter_s + costs.small_adapter_token_s * tokens
    small_s = small_adapter_s * scheduler.active_adapters + costs.small_token_s * tokens
    return (
        small_s * (tokens < SMALL_STEP_TOKENS)
        + (costs.fixed_s + costs.eager_s * (tokens > engine.limits.graph_tokens))
        + (costs.decode_token_s * step.decode_tokens + costs.prefill_token_s * step.prefill_tokens)
        + (costs.waiting_s * scheduler.waiting + costs.skipped_s * step.skipped)
        + (costs.adapter_s + costs.adapter_token_s * tokens) * scheduler.active_adapters
        + costs.context_token_s * scheduler.context_tokens
    )


@inlined
def _add_time(engine: Engine, length_s: float, mean_free_blocks: float) -> None:
    scheduler, totals = engine.scheduler, engine.totals
    totals.running_s += length_s * scheduler.running
    totals.waiting_s += length_s * scheduler.waiting
    totals.adapter_s += length_s * scheduler.active_adapters
    totals.block_s += length_s * (engine.limits.blocks - mean_free_blocks)
    totals.fewest_free_blocks = min(totals.fewest_free_blocks, scheduler.free_blocks)
