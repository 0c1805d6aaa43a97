"""A controller that chooses, window by window, which adapters the server accepts."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.rings import ANCHORS
from loratwin.twin.state import Engine


class Admission(Mechanism):
    """Takes each adapter's rate to be that of the last window, and admits the busiest that fit
    both limits. Requests to the others are turned away. The first window admits all.
    """

    name = "admission"
    decides = "which adapters are admitted"
    window_s: float = Field(default=60.0, ge=1)
    max_rate_per_s: float | None = Field(default=None, gt=0)
    max_adapters: int | None = Field(default=None, ge=1)

    def control(self, engine: Engine, time_s: float) -> float:
        adapters = engine.adapters[1:-ANCHORS]
        rates_per_s = self.expected_rates_per_s(adapters, time_s)
        if rates_per_s is not None:
            adapters["is_refused"] = ~self._admitted(rates_per_s)
        adapters["arrived_before"] = adapters["arrived"]
        return time_s + self.window_s

    def expected_rates_per_s(self, adapters: NDArray, time_s: float) -> NDArray | None:
        if time_s == 0:
            return None
        return (adapters["arrived"] - adapters["arrived_before"]) / self.window_s

    def _admitted(self, rates_per_s: NDArray) -> NDArray[np.bool_]:
        admitted = np.zeros(len(rates_per_s), bool)
        room_per_s, places = self.max_rate_per_s or np.inf, self.max_adapters or np.inf
        busiest_first = np.argsort(-rates_per_s, kind="stable")
        for number, rate in zip(busiest_first, rates_per_s[busiest_first].tolist(), strict=True):
            if rate <= room_per_s and places:
                admitted[number], room_per_s, places = True, room_per_s - rate, places - 1
        return admitted
