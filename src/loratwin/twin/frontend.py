"""The API server in front of the engine.

vLLM 0.8 loads a tokenizer at each adapter's first request, and serves nothing else meanwhile.
"""

import numpy as np
from numpy.typing import NDArray

from loratwin.compiled import kernel
from loratwin.workload import BASE_MODEL, Requests


class Frontend:
    def __init__(self, adapters: int, first_use_s: float) -> None:
        self._stall_s = np.full(adapters + 1, first_use_s)
        self._stall_s[0] = 0  # the base model's tokenizer is there from the start
        self._busy_until_s = 0.0

    def ready_s(self, arrivals: Requests) -> NDArray[np.float64]:
        """When each request reaches the engine."""
        ready_s = np.empty_like(arrivals.arrival_s)
        self._busy_until_s = _queue_up(
            arrivals.arrival_s, arrivals.adapter, self._stall_s, self._busy_until_s, ready_s
        )
        return ready_s


@kernel
def _queue_up(
    arrival_s: NDArray, adapter: NDArray, stall_s: NDArray, busy_until_s: float, ready_s: NDArray
) -> float:
    for row in range(len(arrival_s)):
        number = np.uint32(adapter[row] - BASE_MODEL)
        if stall_s[number]:
            busy_until_s = max(busy_until_s, arrival_s[row]) + stall_s[number]
            stall_s[number] = 0
        ready_s[row] = max(busy_until_s, arrival_s[row])
    return busy_until_s
