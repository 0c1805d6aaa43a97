"""The engine's loop: receive, schedule, run, hand out tokens."""

import math

from numpy.typing import NDArray

from loratwin.compiled import kernel
from loratwin.twin.lifecycle import complete_step, receive
from loratwin.twin.mechanisms import pool
from loratwin.twin.schedule import schedule_step
from loratwin.twin.state import Engine
from loratwin.twin.timing import run_step
from loratwin.workload import Requests

ENDED, PAUSED, NEEDS_REQUESTS = 0, 1, 2


@kernel
def run_steps(
    engine: Engine,
    arrivals: Requests,
    ready_s: NDArray,
    are_last: bool,
    pause_s: float,
    pause_step: int,
) -> int:
    """Run until the end, or pause with a step in flight. A later call carries on from there."""
    step, scheduler, limits = engine.step, engine.scheduler, engine.limits
    while True:
        if step.end_s > limits.end_s:
            receive(engine, arrivals, ready_s, math.inf)
            return ENDED if are_last else NEEDS_REQUESTS
        if step.in_flight:
            complete_step(engine)

        receive(engine, arrivals, ready_s, step.start_s if limits.async_scheduling else step.end_s)
        if scheduler.batch_cursor < len(ready_s):
            next_arrival_s = ready_s[scheduler.batch_cursor]
        elif are_last:
            next_arrival_s = math.inf
        else:
            return NEEDS_REQUESTS
        if scheduler.running + scheduler.waiting == 0:
            if next_arrival_s == math.inf:
                return ENDED
            step.start_s = step.end_s = max(step.end_s, next_arrival_s)
            continue

        schedule_step(engine)
        run_step(engine, next_arrival_s, min(pause_s, limits.end_s), pause_step)
        pool.reclaim(engine)
        if step.end_s >= pause_s or step.number >= pause_step:
            return PAUSED
