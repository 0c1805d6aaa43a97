"""What a simulated run reports."""

from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from loratwin.core.twin.latency import Latency
from loratwin.core.twin.state import FINISHED

Status = Literal["ok", "starved", "no_memory"]
# The paper's rule: a run starves if it serves under this share of the tokens offered.
SERVED_SHARE = 0.9
_no_rows = partial(np.empty, 0)
_OFFSETS = {name: place[1] for name, place in (FINISHED.fields or {}).items()}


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
    # When each request arrived that was waiting or running at the end, and its TTFT so far.
    open_arrival_s: NDArray = field(default_factory=_no_rows, repr=False, compare=False)
    open_ttft_ms: NDArray = field(default_factory=_no_rows, repr=False, compare=False)
    # A row for each adapter: rank, arrived, finished, total_tok_s, mean_ttft_ms, max_ttft_ms,
    # mean_e2e_ms, cpu_loads.
    per_adapter: NDArray = field(default_factory=_no_rows, repr=False, compare=False)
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
        return self.latency("ttft")

    @cached_property
    def tpot(self) -> Latency:
        return self.latency("tpot")

    @cached_property
    def e2e(self) -> Latency:
        return self.latency("e2e")

    @property
    def served_share(self) -> float:
        return self.total_tok_s / self.offered_tok_s if self.offered_tok_s else 1.0

    def latency(self, name: str, finished_only: bool = False) -> Latency:
        """Of `ttft`, `tpot` or `e2e`. With `finished_only`, it is what a real benchmark reports.

        Otherwise an open request counts at its wait so far, and one that was turned away at the
        length of the run. Only a finished request has a TPOT.
        """
        rows, offset = self.requests, _OFFSETS[f"{name}_ms"]
        column = rows.view(np.float32).reshape(len(rows), rows.itemsize // 4), offset // 4
        if finished_only or name == "tpot":
            return Latency.of_column(*column)
        run_ms = 1e3 * self.duration_s
        open_ms = self.open_ttft_ms if name == "ttft" else run_ms - 1e3 * self.open_arrival_s
        return Latency.of_column(*column, open_ms, self.turned_away, run_ms)

    def summary(self, finished_only: bool = False) -> dict[str, str | float]:
        """The scalar figures, under the names that CSV and JSON output use."""
        figures = {name: getattr(self, name) for name in _SCALARS}
        for name, keys in _LATENCY_KEYS.items():
            latency = self.latency(name, True) if finished_only else getattr(self, name)
            figures.update(zip(keys, latency, strict=True))
        return figures


_SCALARS = [entry.name for entry in fields(Outcome) if entry.compare]
_LATENCY_KEYS = {
    name: [statistic.replace("_ms", f"_{name}_ms") for statistic in Latency._fields]
    for name in ("ttft", "tpot", "e2e")
}
