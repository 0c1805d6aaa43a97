"""A run in progress: it feeds the compiled loop with requests and with room for them."""

import math

import numpy as np

from loratwin.compiled import announce_compiling
from loratwin.twin.frontend import Frontend
from loratwin.twin.state import Engine
from loratwin.twin.step import NEEDS_REQUESTS, PAUSED, run_steps
from loratwin.workload import Traffic
from loratwin.workload.requests import empty_requests

_NO_STEP = 2**62


class Run:
    def __init__(self, engine: Engine, traffic: Traffic, frontend: Frontend) -> None:
        announce_compiling(run_steps)
        self.engine = engine
        self._batches, self._frontend = traffic.batches(), frontend
        self._next_batch()

    def advance(self, pause_s: float = math.inf, pause_step: int = _NO_STEP) -> bool:
        """Run on to the step that reaches either mark. False means that the run has ended."""
        while True:
            reason = run_steps(
                self.engine, self._arrivals, self._ready_s, self._are_last, pause_s, pause_step
            )
            if reason != NEEDS_REQUESTS:
                return reason == PAUSED
            self._next_batch()

    def _next_batch(self) -> None:
        arrivals = next(self._batches, None)
        self._are_last = arrivals is None
        self._arrivals = empty_requests(0) if arrivals is None else arrivals
        self._ready_s = self._frontend.ready_s(self._arrivals)
        engine, scheduler = self.engine, self.engine.scheduler
        scheduler["batch_cursor"] = 0
        most_open = scheduler["running"] + scheduler["waiting"] + len(self._arrivals.adapter)
        self.engine = engine._replace(
            requests=_with_room(engine.requests, scheduler["requests_in_use"] + 1, most_open + 1),
            finished=_with_room(
                engine.finished, engine.totals["finished"], engine.totals["finished"] + most_open
            ),
        )


def _with_room(records: np.ndarray, in_use: int, needed: int) -> np.ndarray:
    if needed <= len(records):
        return records
    larger = np.empty(max(needed, 2 * len(records)), records.dtype)
    larger[:in_use].view(np.uint8)[:] = records[:in_use].view(np.uint8)  # far faster than by field
    return larger
