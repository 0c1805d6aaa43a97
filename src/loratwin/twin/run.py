"""A run in progress: it feeds the compiled loop with requests and with room for them."""

import math
from collections.abc import Sequence

import numpy as np

from loratwin.compiled import announce_compiling
from loratwin.twin.frontend import Frontend
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import Engine
from loratwin.twin.step import ENDED, NEEDS_REQUESTS, run_steps
from loratwin.workload import Traffic
from loratwin.workload.requests import empty_requests

_NO_STEP = 2**62


class Run:
    def __init__(
        self, engine: Engine, traffic: Traffic, frontend: Frontend, mechanisms: Sequence[Mechanism]
    ) -> None:
        announce_compiling(run_steps)
        self.engine = engine
        self._batches, self._frontend = traffic.batches(), frontend
        self._next_batch()
        self._mechanisms, self._due_s = mechanisms, [0.0] * len(mechanisms)
        self._control(0.0)

    def advance(self, pause_s: float = math.inf, pause_step: int = _NO_STEP) -> bool:
        """Run on to the step that reaches either mark. False means that the run has ended."""
        while True:
            until_s, step = min([pause_s, *self._due_s]), self.engine.step
            batch = (self._arrivals, self._ready_s, self._are_last)
            reason = run_steps(self.engine, *batch, until_s, pause_step)
            if reason == ENDED:
                return False
            if reason == NEEDS_REQUESTS:
                self._next_batch()
                continue
            self._control(step["end_s"])
            if step["end_s"] >= pause_s or step["number"] >= pause_step:
                return True

    def _control(self, now_s: float) -> None:
        for i, mechanism in enumerate(self._mechanisms):
            while self._due_s[i] <= now_s:
                self._due_s[i] = mechanism.control(self.engine, self._due_s[i]) or math.inf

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
