"""`plan.json`. Every figure in it is simulated. A latency is null where requests never finish."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from loratwin.files import Frozen, read_document, write_document
from loratwin.search.slo import SloInPlan


class LogWindow(Frozen):
    """Seconds from the log's first request."""

    start_s: float
    length_s: float
    rate_per_s: float


class SlotPoint(Frozen):
    """With the headroom added to the traffic."""

    max_loras: int
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None


class GpuPlan(Frozen):
    adapters: tuple[str, ...]
    # The share of each adapter's requests, and of the base model's, that this GPU gets.
    weights: tuple[float, ...]
    base_model_weight: float = 0.0
    max_loras: int  # 0 if it serves the base model alone
    max_cpu_loras: int
    max_lora_rank: int
    max_model_len: int | None = None  # None is the model's own
    kv_tokens: int
    # The worst over the confirming seeds, on its own busiest stretch at the logged traffic.
    meets_target: bool
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    peak_kv_share: float
    stretch: LogWindow
    most_slots_that_start: int
    slot_curve: tuple[SlotPoint, ...] = ()


class AdapterPlan(Frozen):
    name: str
    rank: int
    path: str | None = None
    requests: int  # in the whole log
    # Over all confirming runs; null if it has no request in them.
    p99_ttft_ms: float | None = None


class Limit(Frozen):
    """Why the target is missed."""

    binds: Literal["slots", "kv_memory", "compute", "long_request"]
    reason: str
    advice: str


class Plan(Frozen):
    format_version: int = Field(default=2, ge=1)
    profile: str
    model: str
    target: SloInPlan
    stretch: LogWindow  # the busiest of the whole log
    meets_target: bool
    gpus: tuple[GpuPlan, ...]  # one for each server; empty if no number of GPUs would do
    gpus_per_server: int = Field(default=1, ge=1)
    adapters: tuple[AdapterPlan, ...]
    worst_adapter: str | None = None
    # How much more traffic fits with the headroom kept: 0.5 is 50% more, and below 0 must be shed.
    growth: float | None = None
    limit: Limit | None = None
    lower_bound_gpus: int
    # Each simple rule's fewest GPUs; null if it needs more than `baselines_up_to`.
    baselines: dict[str, int | None] = Field(default_factory=dict)
    baselines_up_to: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def total_gpus(self) -> int:
        return len(self.gpus) * self.gpus_per_server

    def save(self, path: str | Path) -> None:
        write_document(path, self)


def load_plan(path: str | Path) -> Plan:
    return read_document(path, Plan, "plan")
