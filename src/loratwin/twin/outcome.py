"""What a simulated run reports."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.twin.state import FINISHED

Status = Literal["ok", "starved", "no_memory"]
# The paper's rule: a run starves if it serves under this share of the tokens offered.
SERVED_SHARE = 0.9


class Latency(NamedTuple):
    """Over finished requests, as vLLM's benchmark reports it; NaN if there are none."""

    mean_ms: float = math.nan
    p50_ms: float = math.nan
    p90_ms: float = math.nan
    p99_ms: float = math.nan

    @classmethod
    def of(cls, latency_ms: NDArray) -> "Latency":
        """NaN entries, such as the TPOT of a one-token answer, are left out."""
        ordered = np.sort(latency_ms)
        if len(ordered) and math.isnan(ordered[-1]):
            ordered = ordered[~np.isnan(ordered)]
        if not len(ordered):
            return cls()
        percentiles = (_percentile(ordered, share) for share in (0.5, 0.9, 0.99))
        return cls(float(ordered.sum()) / len(ordered), *percentiles)


def _percentile(ordered: NDArray, share: float) -> float:
    position = share * (len(ordered) - 1)
    below, above = float(ordered[int(position)]), float(ordered[math.ceil(position)])
    return below + (above - below) * (position % 1)


@dataclass(frozen=True)
class Outcome:
    """Throughput counts the prompt and output tokens of finished requests."""

    status: Status
    kv_tokens: int
    duration_s: float
    offered_req_s: float
    offered_tok_s: float
    total_tok_s: float = 0.0
    output_tok_s: float = 0.0
    arrived: int = 0
    finished: int = 0
    unfinished: int = 0  # waiting or running at the end, or turned away
    turned_away: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0
    cpu_loads: int = 0
    disk_loads: int = 0
    reloads: float = 0.0
    mean_running: float = 0.0
    mean_waiting: float = 0.0
    mean_batch_adapters: float = 0.0
    mean_kv_share: float = 0.0
    peak_kv_share: float = 0.0
    # Structured arrays, which `pandas.DataFrame` takes as they are.
    # A row for each finished request: adapter, arrival_s, ttft_ms, tpot_ms, e2e_ms.
    requests: NDArray = field(
        default_factory=lambda: np.empty(0, FINISHED), repr=False, compare=False
    )
    # When each request arrived that was waiting or running at the end.
    open_arrival_s: NDArray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    # A row for each adapter: rank, arrived, finished, total_tok_s, mean_ttft_ms, max_ttft_ms,
    # mean_e2e_ms, cpu_loads.
    per_adapter: NDArray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    # On request, a row for each interval: time_s, running, waiting, batch_adapters, kv_share,
    # finished, preemptions.
    series: NDArray | None = field(default=None, repr=False, compare=False)

    # Sorted only when asked for: a search needs few of them.
    @cached_property
    def ttft(self) -> Latency:
        return Latency.of(self.requests["ttft_ms"])

    @cached_property
    def tpot(self) -> Latency:
        return Latency.of(self.requests["tpot_ms"])

    @cached_property
    def e2e(self) -> Latency:
        return Latency.of(self.requests["e2e_ms"])

    @property
    def served_share(self) -> float:
        return self.total_tok_s / self.offered_tok_s if self.offered_tok_s else 1.0

    def summary(self) -> dict[str, str | float]:
        """The scalar figures, under the names that CSV and JSON output use."""
        figures = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}
        for name in ("ttft", "tpot", "e2e"):
            for statistic, latency_ms in getattr(self, name)._asdict().items():
                figures[statistic.replace("_ms", f"_{name}_ms")] = latency_ms
        return figures
