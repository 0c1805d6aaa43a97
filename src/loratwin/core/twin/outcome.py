"""What a simulated run reports."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from loratwin.core.twin.latency import Latency
from loratwin.core.twin.state import FINISHED

Status = Literal["ok", "starved", "no_memory"]
# The paper's rule: a run starves if it serves under this share of the tokens offered.
SERVED_SHARE = 0.9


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
    # Of the prompt tokens of admitted requests. A preempted request's second hit does not count.
    prefix_hit_share: float = 0.0
    # Of a fleet, a row for each replica: see `metrics.PER_REPLICA`.
    per_replica: NDArray | None = field(default=None, repr=False, compare=False)

    # Computed only when asked for: a search needs few of them.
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
