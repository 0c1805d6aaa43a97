"""Running a scheduled step: how long it takes, and the running sums over time."""

import math

from loratwin.core.compiled import inlined
from loratwin.core.profile import step_time
from loratwin.core.profile.step_time import StepShape
from loratwin.core.twin import batch, hooks, kv_cache
from loratwin.core.twin.grouped import steps as grouped
from loratwin.core.twin.reloads import expected_reloads
from loratwin.core.twin.state import Replica

# So a router sees the use of the KV cache at most this many steps late.
_MOST_QUIET_STEPS = 64
KNOWN_BATCHES = 512


@inlined
def run_step(replica: Replica, until_s: float, until_step: int) -> None:
    """Put the scheduled step in flight. One that only decodes is repeated until the next event."""
    step, scheduler, cache = replica.step, replica.scheduler, replica.kv_cache
    stall_s = 0.0
    if step.misses:
        reloads = expected_reloads(replica) if hooks.may_reload(replica) else 0.0
        replica.totals.reloads += reloads
        stall_s = max(0.0, step.load_s + reloads * replica.costs.reload_s - _overlap_s(replica))
    length_s, step.stall_s = _compute_s(replica) + stall_s, stall_s
    began_s, first_free_blocks = step.end_s, cache.free_blocks
    step.start_s = began_s + _batch_change_s(replica) if replica.costs.has_host_work else began_s
    step.end_s = step.start_s + length_s
    step.in_flight, step.departures, step.quiet_until_s = True, 0, step.end_s
    unsettled = scheduler.waiting * hooks.reorders(replica)
    if step.prefill_tokens + step.preempted + scheduler.finishing + unsettled == 0:
        _repeat(replica, length_s, min(until_s, replica.limits.end_s), until_step)
    _add_time(replica, step.end_s - began_s, first_free_blocks)


@inlined
def _overlap_s(replica: Replica) -> float:
    """With async scheduling, the host loads adapters in the time that the step before left it."""
    step = replica.step
    spare_s = step.end_s - step.start_s - step.stall_s - step.host_s
    return replica.limits.async_scheduling * max(0.0, spare_s)


@inlined
def _batch_change_s(replica: Replica) -> float:
    """A batch is new if it prefills, follows a prefill, or has lost a request."""
    step = replica.step
    if step.decode_tokens + step.prefill_tokens == 0:
        return 0.0
    is_new = step.prefill_tokens > 0 or step.decode_tokens != step.last_decodes
    step.last_decodes = -1 if step.prefill_tokens else step.decode_tokens
    shape = StepShape(0, 0, step.decode_tokens, step.prefill_tokens, 0, 0, 0, 0, 0)
    return is_new * step_time.batch_change_time(replica.costs, shape, step.gpu_idle_s)


@inlined
def _repeat(replica: Replica, length_s: float, until_s: float, until_step: int) -> None:
    """Run the same batch on, until a request ends or arrives or the blocks run out."""
    step, scheduler = replica.step, replica.scheduler
    is_grouped, most = grouped.is_grouped(replica), until_step - step.number
    repeats = (
        min(most, step.calm_steps) if is_grouped else batch.steps_to_next_finish(replica, most)
    )
    repeats, growth_s = _while_growth_is_even(replica, repeats)
    if repeats <= 0:
        return
    if replica.limits.async_scheduling:  # the next step is made up when this one starts
        wait_s = scheduler.next_arrival_s - step.start_s
        repeats = _steps_to_cover(wait_s, length_s - growth_s, growth_s, repeats)
    else:
        until_s = min(until_s, scheduler.next_arrival_s)
    quiet_steps = min(repeats, _MOST_QUIET_STEPS) if replica.limits.is_routed else 0
    if quiet_steps and (is_grouped or kv_cache.surely_decodes(replica, quiet_steps)):
        quiet_s = step.end_s + _steps_s(quiet_steps, length_s, growth_s)
        step.quiet_until_s = min(quiet_s, scheduler.next_arrival_s)
    repeats = _steps_to_cover(until_s - step.end_s, length_s, growth_s, repeats)
    if not is_grouped:
        repeats = _decode_while_blocks_last(replica, repeats)
    elif repeats:
        grouped.repeat(replica, repeats)
    if repeats:
        step.number += repeats
        step.start_s = step.end_s + _steps_s(repeats - 1, length_s, growth_s)
        step.end_s += _steps_s(repeats, length_s, growth_s)


@inlined
def _decode_while_blocks_last(replica: Replica, repeats: int) -> int:
    while True:
        blocks = kv_cache.blocks_to_decode(replica, repeats)
        if blocks <= replica.kv_cache.free_blocks:
            break
        repeats = kv_cache.fewer_steps(replica, repeats)
    kv_cache.allocate(replica, blocks)
    replica.scheduler.context_tokens += repeats * replica.scheduler.decoding
    return repeats


@inlined
def _while_growth_is_even(replica: Replica, repeats: int) -> tuple[int, float]:
    """Steps grow evenly until the sliding windows are full, or the host stops binding."""
    scheduler, costs = replica.scheduler, replica.costs
    gained = replica.step.gained_tokens if grouped.is_grouped(replica) else scheduler.decoding
    growth_s = gained * costs.context_token_s
    room_tokens = scheduler.decoding * costs.window_tokens - scheduler.context_tokens
    if costs.has_window and room_tokens > 0:
        repeats = min(repeats, int(room_tokens / gained))
        growth_s += gained * costs.window_token_s
    if costs.has_host_work and replica.step.gpu_idle_s > 0 and growth_s > 0:
        return int(min(repeats, replica.step.gpu_idle_s / growth_s)), 0.0
    return repeats, growth_s


@inlined
def _steps_s(steps: float, last_s: float, growth_s: float) -> float:
    """The time of further steps after one of `last_s`, each `growth_s` longer than the last."""
    return steps * (last_s + growth_s / 2 * (steps + 1))


@inlined
def _steps_to_cover(wait_s: float, last_s: float, growth_s: float, most: int) -> int:
    """The fewest further steps that take `wait_s` or longer, but at most `most`."""
    if _steps_s(most - 1, last_s, growth_s) < wait_s:
        return most
    if wait_s <= 0:
        return 0
    steps = math.ceil(min(most, wait_s / (last_s + growth_s)))  # were they all as short as the next
    while _steps_s(steps - 1, last_s, growth_s) >= wait_s:
        steps -= 1
    return steps


@inlined
def _compute_s(replica: Replica) -> float:
    """`step_time.step_time`, less the batch's change."""
    step, scheduler, costs = replica.step, replica.scheduler, replica.costs
    tokens = step.decode_tokens + step.prefill_tokens
    if tokens == 0:
        return 0.0
    shape = StepShape(
        slots=0,  # the costs have the slots and the rank multiplied in
        max_rank=0,
        decode_tokens=step.decode_tokens,
        prefill_tokens=step.prefill_tokens,
        context_tokens=scheduler.context_tokens,
        adapters=scheduler.active_adapters,
        waiting=scheduler.waiting,
        skipped=step.skipped,
        prefill_pairs=step.prefill_pairs,
    )
    # Batches that only decode come back again and again, so their times are remembered.
    known = replica.known_batches[(17 * tokens + shape.adapters) & (KNOWN_BATCHES - 1)]
    key = (tokens << 32) + shape.adapters
    if step.prefill_tokens == 0 and known.key == key:
        gpu_s, host_s = known.gpu_s, known.host_s
    else:
        curve_s = replica.curves_s[min(costs.curve_start + tokens, costs.curve_end)]
        gpu_s, host_s = step_time.batch_times(costs, shape, curve_s)
        if step.prefill_tokens == 0:
            known.key, known.gpu_s, known.host_s = key, gpu_s, host_s
    gpu_s += step_time.backlog_time(costs, shape)
    if not costs.has_host_work:
        return gpu_s
    step.host_s, step.gpu_idle_s = host_s, max(0.0, host_s - gpu_s)
    return max(gpu_s, host_s)


@inlined
def _add_time(replica: Replica, length_s: float, first_free_blocks: int) -> None:
    scheduler, totals = replica.scheduler, replica.totals
    totals.running_s += length_s * scheduler.running
    if scheduler.waiting:
        totals.waiting_s += length_s * scheduler.waiting
    totals.adapter_s += length_s * scheduler.active_adapters
    used_twice = 2 * replica.limits.blocks - first_free_blocks - replica.kv_cache.free_blocks
    totals.block_s += length_s * (used_twice / 2)
    totals.fewest_free_blocks = min(totals.fewest_free_blocks, replica.kv_cache.free_blocks)
