"""An operator's traffic, as read from a log or drawn from a table of rates."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.workload import Requests


class MeasuredLatencies(NamedTuple):
    """Of each request, in order, and NaN where the log does not say."""

    ttft_ms: NDArray[np.float64]
    tpot_ms: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class TrafficLog:
    """`requests.adapter` indexes `names` and `ranks`, or is -1. The first arrival is at 0 s."""

    requests: Requests
    names: tuple[str, ...]
    ranks: NDArray[np.int32]
    span_s: float
    # Where each adapter's weights are, for those whose place is known.
    paths: dict[str, Path] = field(default_factory=dict)
    # The models that the adapters' own configs say they were trained on.
    base_models: frozenset[str] = frozenset()
    # The clock time of the first request, in UTC, if the log has one.
    started_at: datetime | None = None
    # The arrivals were drawn from rates, so other draws are as good.
    is_drawn: bool = False
    source: str = ""
    # How many rows were left out, by reason.
    left_out: dict[str, int] = field(default_factory=dict)
    # What the reader assumed, in whole sentences.
    notes: tuple[str, ...] = ()
    # The columns that were read for each role, and those that were not read.
    columns: dict[str, str] = field(default_factory=dict)
    ignored_columns: tuple[str, ...] = ()
    measured: MeasuredLatencies | None = None

    def request_counts(self) -> list[int]:
        """The base model's, and then each adapter's."""
        return np.bincount(self.requests.adapter + 1, minlength=len(self.names) + 1).tolist()
