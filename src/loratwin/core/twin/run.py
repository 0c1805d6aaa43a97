"""A run in progress: it feeds the compiled loop with requests and with room for them."""

import math
from collections.abc import Sequence

import numpy as np

from loratwin.core.twin.fleet import ENDED, NEEDS_REQUESTS, NEVER, run_stock, run_with_hooks
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.routing import Routing
from loratwin.core.twin.state import REQUEST, Fleet, Replica, request_pool, view_of
from loratwin.core.workload import Traffic
from loratwin.core.workload.requests import NO_ARRIVALS


class Run:
    def __init__(
        self, fleet: Fleet, routing: Routing, traffic: Traffic, mechanisms: Sequence[Mechanism]
    ) -> None:
        self._kernel = run_with_hooks if fleet.adapter_options.size else run_stock
        self.fleet, self._routing, self._batches = fleet, routing, traffic.batches()
        self._next_batch()
        self._mechanisms, self._due_s = mechanisms, [0.0] * len(mechanisms)
        self._control(0.0)

    def replica(self, number: int = 0) -> Replica:
        return view_of(self.fleet, number)

    def advance(self, pause_s: float = math.inf, pause_step: int = NEVER) -> bool:
        """Run on to a time, or to a step of the first replica. False means that it has ended."""
        while True:
            # For a whole number, numba would compile the twin a second time.
            until_s = float(min([pause_s, *self._due_s]))
            reason = self._kernel(self.fleet, self._routing, self._arrivals, until_s, pause_step)
            if reason == ENDED:
                return False
            if reason == NEEDS_REQUESTS:
                self._next_batch()
                continue
            step = self.replica().step
            is_at_step = step["number"] >= pause_step
            now_s = step["end_s"] if is_at_step else max(step["end_s"], until_s)
            self._control(now_s)
            if is_at_step or until_s == pause_s:
                return True

    def _control(self, now_s: float) -> None:
        for i, mechanism in enumerate(self._mechanisms):
            while self._due_s[i] <= now_s:
                self._due_s[i] = mechanism.control(self.replica(), self._due_s[i]) or math.inf

    def _next_batch(self) -> None:
        fleet, clients = self.fleet, self.fleet.clients[0]
        batch = next(self._batches, None)
        clients["cursor"], clients["has_stopped"] = 0, batch is None
        self._arrivals = NO_ARRIVALS if batch is None else batch.arrivals()
        new, in_use = len(self._arrivals.adapter), int(clients["requests_in_use"]) + 1
        if in_use + new > len(fleet.requests):
            totals = fleet.replicas["totals"]
            # Those of the last step count as finished, but may still hold their records.
            held = totals["submitted"] - totals["finished"] - totals["turned_away"]
            needed = int((held + fleet.replicas["scheduler"]["running"]).sum()) + new + 1
            fleet = fleet._replace(
                requests=_with_room(fleet.requests, in_use, needed),
                request_prefixes=_with_room(fleet.request_prefixes, in_use, needed),
            )
        finished = int(clients["finished"])
        if (needed := finished + in_use + new) > len(fleet.finished):
            needed = min(needed, int(clients["sent"]) + new)
            fleet = fleet._replace(
                finished=_with_room(fleet.finished, finished, needed),
                finished_replica=_with_room(fleet.finished_replica, finished, needed),
            )
        self.fleet = fleet


def _with_room(records: np.ndarray, in_use: int, needed: int) -> np.ndarray:
    """An empty array is one that this run does not use."""
    if not 0 < len(records) < needed:
        return records
    rows = max(needed, 2 * len(records))
    larger = request_pool(rows) if records.dtype == REQUEST else np.empty(rows, records.dtype)
    larger[:in_use].view(np.uint8)[:] = records[:in_use].view(np.uint8)  # far faster than by field
    return larger
