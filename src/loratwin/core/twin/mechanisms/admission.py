"""A controller that chooses, window by window, which adapters the server accepts."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from loratwin.core.twin.idle_adapters import ANCHORS
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import Replica


class Admission(Mechanism):
    """Takes each adapter's rate to be that of the last window, and admits the busiest that fit
    both limits. Requests to the others are turned away. The first window admits all.
    """

    name = "admission"
    decides = "which adapters are admitted"
    window_s: float = Field(default=60.0, ge=1)
    max_rate_per_s: float | None = Field(default=None, gt=0)
    max_adapters: int | None = Field(default=None, ge=1)

    @property
    def needs_all_arrivals(self) -> bool:
        return True

    def control(self, replica: Replica, time_s: float) -> float:
        arrived, options = replica.adapters["arrived"][1:-ANCHORS], replica.adapter_options[1:]
        rates_per_s = self.expected_rates_per_s(arrived - options["arrived_before"], time_s)
        if rates_per_s is not None:
            options["is_refused"] = ~self._admitted(rates_per_s)
        options["arrived_before"] = arrived
        return time_s + self.window_s

    def expected_rates_per_s(self, arrivals: NDArray, time_s: float) -> NDArray | None:
        """From each adapter's arrivals in the last window."""
        return arrivals / self.window_s if time_s else None

    def _admitted(self, rates_per_s: NDArray) -> NDArray[np.bool_]:
        admitted = np.zeros(len(rates_per_s), bool)
        room_per_s, places = self.max_rate_per_s or np.inf, self.max_adapters or np.inf
        busiest_first = np.argsort(-rates_per_s, kind="stable")
        for number, rate in zip(busiest_first, rates_per_s[busiest_first].tolist(), strict=True):
            if rate <= room_per_s and places:
                admitted[number], room_per_s, places = True, room_per_s - rate, places - 1
        return admitted
