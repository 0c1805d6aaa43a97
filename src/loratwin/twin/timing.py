"""How long a step takes, and the running sums over time."""

from loratwin.compiled import inlined
from loratwin.profile.costs import SMALL_STEP_TOKENS
from loratwin.twin.reloads import expected_reloads
from loratwin.twin.state import NONE, Engine


@inlined
def start_step(engine: Engine) -> None:
    step, totals = engine.step, engine.totals
    if step.misses:
        reloads = expected_reloads(engine)
        totals.reloads += reloads
        step.load_s += reloads * engine.costs.reload_s
    step.departures = 0
    step.start_s = step.end_s
    step.end_s += _compute_s(engine) + step.load_s
    step.in_flight = True
    totals.preemptions += step.preempted
    length_s = step.end_s - step.start_s
    _add_time(engine, length_s, length_s * engine.scheduler.free_blocks)


@inlined
def repeat_step(engine: Engine, next_arrival_s: float, until_s: float, until_step: int) -> None:
    """Run the same decode batch on, until a request ends or arrives or the blocks run out."""
    step, scheduler = engine.step, engine.scheduler
    if step.prefill_tokens or step.preempted or scheduler.finishing != NONE:
        return
    finishing_at, blocks_due = engine.finishing_at, engine.blocks_due
    number, free_blocks = step.number, scheduler.free_blocks
    start_s, end_s = step.start_s, step.end_s
    length_s, growth_s = end_s - start_s, scheduler.decoding * engine.costs.context_token_s
    # With async scheduling, the next step is made up when this one starts.
    start_before_s = next_arrival_s if engine.limits.async_scheduling else until_s
    end_before_s = until_s if engine.limits.async_scheduling else min(next_arrival_s, until_s)
    free_block_s = 0.0
    while end_s < end_before_s and start_s < start_before_s and number < until_step:
        due = blocks_due[(number + 1) & (len(blocks_due) - 1)]
        if finishing_at[number & (len(finishing_at) - 1)] != NONE or due > free_blocks:
            break
        number += 1
        free_blocks -= due
        length_s += growth_s
        start_s, end_s = end_s, end_s + length_s
        free_block_s += length_s * free_blocks
    scheduler.context_tokens += (number - step.number) * scheduler.decoding
    scheduler.free_blocks = free_blocks
    _add_time(engine, end_s - step.end_s, free_block_s)
    step.number, step.start_s, step.end_s = number, start_s, end_s


@inlined
def _compute_s(engine: Engine) -> float:
    step, scheduler, costs = engine.step, engine.scheduler, engine.costs
    tokens = step.decode_tokens + step.prefill_tokens
    if tokens == 0:
        return 0.0
    small_s = costs.small_adapter_s * scheduler.active_adapters + costs.small_token_s * tokens
    return (
        small_s * (tokens < SMALL_STEP_TOKENS)
        + (costs.fixed_s + costs.eager_s * (tokens > engine.limits.graph_tokens))
        + (costs.decode_token_s * step.decode_tokens + costs.prefill_token_s * step.prefill_tokens)
        + (costs.waiting_s * scheduler.waiting + costs.skipped_s * step.skipped)
        + (costs.adapter_s + costs.adapter_token_s * tokens) * scheduler.active_adapters
        + costs.context_token_s * scheduler.context_tokens
    )


@inlined
def _add_time(engine: Engine, length_s: float, free_block_s: float) -> None:
    scheduler, totals = engine.scheduler, engine.totals
    totals.running_s += length_s * scheduler.running
    totals.waiting_s += length_s * scheduler.waiting
    totals.adapter_s += length_s * scheduler.active_adapters
    totals.block_s += length_s * engine.limits.blocks - free_block_s
    totals.fewest_free_blocks = min(totals.fewest_free_blocks, scheduler.free_blocks)
