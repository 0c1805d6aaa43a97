"""`plan.json`. Every figure in it is simulated. A latency is null where requests never finish."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from loratwin.core.profile import Profile
from loratwin.core.profile.margin import Verdict
from loratwin.core.profile.schema import MOST_SLOWER
from loratwin.core.search.slo import Slo, SloInPlan
from loratwin.core.storage.files import Frozen, read_document, write_document
from loratwin.core.twin import ServerConfig, routers
from loratwin.core.units import DAY_S
from loratwin.core.workload.requests import MAX_ADAPTERS, MAX_RANK

Layout = Literal["placement", "pool"]
Binds = Literal["slots", "kv_memory", "compute", "long_request", "host_memory"]
Action = Literal["start", "replace", "restart", "resize", "route", "stop"]
MOST_SPARE = 64
DEFAULT_STARTUP_S, LONGEST_DRAIN_S = 300, 3600
HOURS_PER_MONTH = 730
NAME = r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?"  # as Kubernetes takes one, with room for endings
_Name = Annotated[str, Field(max_length=10_000)]  # a limit makes pydantic refuse broken Unicode
_Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
_Slots = Annotated[int, Field(ge=0, le=MAX_ADAPTERS)]
_Share = Annotated[float, Field(ge=0, le=1.001)]  # rounded pieces may add up to just over 1


class LogWindow(Frozen):
    """Seconds from the log's first request."""

    start_s: float
    length_s: float
    rate_per_s: float


class Latencies(Frozen):
    """Over all requests of the log."""

    p50_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None


class StretchFigures(Frozen):
    """The requests that arrive in one stretch of the log."""

    start_s: float
    length_s: float
    requests: int
    p99_ttft_ms: float
    mean_tpot_ms: float
    has_headroom: bool
    server: int | None = None  # None is all of them together
    adapters: tuple[str, ...] = ()  # if it is of their requests alone
    tier: str | None = None


class SlotPoint(Frozen):
    """With the headroom added to the traffic, on the slower server."""

    max_loras: int
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None


class GpuPlan(Frozen):
    adapters: tuple[str, ...]
    # The share of each adapter's requests, and of the base model's, that this GPU gets.
    weights: tuple[_Share, ...]
    base_model_weight: _Share = 0.0
    max_loras: _Slots  # 0 if it serves the base model alone
    max_cpu_loras: _Slots
    max_lora_rank: _Rank
    max_model_len: int | None = Field(default=None, ge=2, le=2**30)  # None is the model's own
    by_priority: bool = False  # --scheduling-policy priority
    kv_tokens: int
    covers: tuple[int, ...] = ()  # the servers whose traffic it takes over if they are lost
    meets_target: bool
    # Of its worst stretch, at the logged traffic.
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    # The same in the worse of the two replays, and after any loss: what the target is held to.
    judged_p99_ttft_ms: float | None = None
    judged_mean_tpot_ms: float | None = None
    peak_kv_share: float
    stretch: LogWindow  # its busiest
    most_slots_that_start: int
    slot_curve: tuple[SlotPoint, ...] = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> "GpuPlan":
        if len(self.weights) != len(self.adapters):
            raise ValueError("weights must have one number for each of its adapters")
        if self.max_cpu_loras < self.max_loras:
            raise ValueError("max_cpu_loras is under max_loras")
        return self

    @property
    def weight_of(self) -> dict[str, float]:
        """Of each adapter that it gets requests for. The base model has the empty name."""
        pairs = (*zip(self.adapters, self.weights, strict=True), ("", self.base_model_weight))
        return {name: weight for name, weight in pairs if weight}

    @property
    def config(self) -> ServerConfig:
        flags = (self.max_loras, self.max_cpu_loras or None, self.max_lora_rank, self.max_model_len)
        return ServerConfig(*flags, cold_start=False, by_priority=self.by_priority)


class AdapterPlan(Frozen):
    name: _Name = Field(min_length=1)
    rank: _Rank
    path: _Name | None = None
    tokens_per_step: float | None = Field(default=None, ge=1)  # if it is not the profile's
    tier: _Name | None = None
    priority: int = Field(default=0, ge=-99, le=99)  # on a server that schedules by it
    requests: int  # in the whole log
    # Over the whole log; null if it has no request.
    p99_ttft_ms: float | None = None


class Unspeculated(Latencies):
    """The same servers and flags without speculation, as logged."""

    meets_target: bool


class TierPlan(Latencies):
    """Its latencies are over the whole log, as logged. The judged ones are of its worst stretch."""

    name: _Name
    is_general: bool = False  # of all the adapters that are in no other
    target: SloInPlan
    adapters: int
    requests: int
    judged_p99_ttft_ms: float | None = None
    judged_mean_tpot_ms: float | None = None
    meets_target: bool = False
    worst_adapters: tuple[str, ...] = ()


class Period(Frozen):
    """Of every day, from midnight in UTC."""

    start_s: float
    length_s: float = Field(ge=60)
    replicas: int = Field(ge=1)
    requests: int  # in the log


class Room(Frozen):
    """How much more traffic fits, on servers that are this much slower than the profile."""

    slower: float
    growth: float


class Detour(Frozen):
    """Where an adapter's requests go for a while. The base model has the empty name."""

    adapter: str
    server: int
    is_stand_in: bool = False
    weight: _Share


class Step(Frozen):
    action: Action
    server: int | None = None  # None is the pool, or the router
    is_stand_in: bool = False
    detours: tuple[Detour, ...] = ()  # the other adapters are routed as planned


class Rollout(Frozen):
    """From an earlier plan's servers to these."""

    restarted_servers: tuple[int, ...]
    spare_gpus: int  # beyond those of the larger plan
    steps: tuple[Step, ...]


class Summary(Latencies):
    """Some servers on some traffic, to stand beside others."""

    profile: str
    gpu_type: str | None
    model: str
    target: SloInPlan
    tiers: dict[str, SloInPlan]
    adapters: int
    peak_rate_per_s: float  # in the busiest stretch
    layout: Layout
    max_lora_rank: int
    speculates: bool
    gpus: int
    gpu_hours_per_day: float
    price_per_gpu_hour: float | None = None
    cost_per_month: float | None = None
    verdict: Verdict


class Limit(Frozen):
    """Why the target is missed."""

    binds: Binds
    reason: str
    advice: str


class TypePlan(Frozen):
    """The cheapest fleet of one GPU type. Without one, `reason` says why."""

    gpu_type: str
    price_per_gpu_hour: float
    gpus: int | None = None
    tensor_parallel: int | None = None
    max_num_batched_tokens: int | None = None
    cost_per_month: float | None = None
    cost_per_million_tokens: float | None = None
    estimate_error_pct: float | None = None
    reason: str | None = None


class Plan(Frozen):
    format_version: int = Field(default=3, ge=1)
    name: str = Field(default="vllm", pattern=f"^{NAME}$")  # with which its objects' names begin
    profile: str
    model: _Name
    target: SloInPlan
    tiers: tuple[TierPlan, ...] = ()
    scale: float = 1.0  # times the logged requests
    stretch: LogWindow  # the busiest of the whole log
    stretch_s: float = Field(default=600, ge=10, le=DAY_S)  # as asked for; a log may be shorter
    meets_target: bool  # even on servers that are `slower` than the profile
    verdict: Verdict
    slower: float = Field(default=0, ge=0, le=MOST_SLOWER)
    basis: str = ""  # of that margin, in words
    slower_tolerated: float | None = None  # the most with which the target holds
    gpus_as_estimated: int | None = None  # the fewest without a margin
    gpus_at_own_length: int | None = None  # the fewest without lowering max_model_len
    host_memory_gib: float | None = Field(default=None, ge=1, le=2**20)  # for each GPU, if given
    whole_log_rule: bool = False  # the target was not held for each adapter
    layout: Layout = "placement"
    router: str | None = None  # of the pool, or of the one that `pool_gpus` counts
    spare: int = Field(default=0, ge=0, le=MOST_SPARE)  # servers that may be lost
    gpus: tuple[GpuPlan, ...]  # one for each server; empty if no number of GPUs would do
    gpus_per_server: int = Field(default=1, ge=1, le=1024)
    schedule: tuple[Period, ...] = ()  # of a pool, whose `gpus` are those of its busiest period
    startup_s: int = Field(default=DEFAULT_STARTUP_S, ge=0, le=DAY_S)
    drain_s: int = Field(default=0, ge=0, le=LONGEST_DRAIN_S)
    price_per_gpu_hour: float | None = None
    gpu_hours_per_day: float | None = None
    cost_per_month: float | None = None
    adapters: tuple[AdapterPlan, ...]
    worst_adapter: str | None = None
    # Over the whole log, as logged.
    p50_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    with_headroom: Latencies | None = None  # and on the slower servers
    without_speculation: Unspeculated | None = None
    worst_window: StretchFigures | None = None
    timeline: tuple[StretchFigures, ...] = ()
    # How much more traffic fits with the headroom kept: 0.5 is 50% more, and below 0 must be shed.
    growth: float | None = None
    room: tuple[Room, ...] = ()
    limit: Limit | None = None
    lower_bound_gpus: int
    # The next four are only for a comparison.
    # Each simple rule's fewest GPUs; null if it needs more than `baselines_up_to`.
    baselines: dict[str, int | None] = Field(default_factory=dict)
    baselines_up_to: int = 0
    search_gpus: int | None = None  # what a placement needs without standbys
    pool_gpus: int | None = None  # what a pool would need
    moved_adapters: tuple[str, ...] | None = None  # from an earlier plan's servers
    rollout: Rollout | None = None
    today: Summary | None = None  # the servers that it would replace
    gpu_type: str | None = None
    gpu_types: tuple[TypePlan, ...] = ()  # the cheapest first
    warnings: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _upgrade_formats_1_and_2(cls, fields: Any) -> Any:
        """They were judged without a margin, and over all requests alone."""
        if isinstance(fields, dict) and fields.get("format_version") in (1, 2):
            verdict = "meets" if fields.get("meets_target") else "misses"
            return {"verdict": verdict, "whole_log_rule": True} | fields
        return fields

    @model_validator(mode="after")
    def _is_consistent(self) -> "Plan":
        if self.router is not None:
            routers.router(self.router)
        if self.spare > 1 and self.layout == "placement":
            raise ValueError("spare is over 1, which only a pool takes")
        flags = {
            (g.max_loras, g.max_cpu_loras, g.max_lora_rank, g.max_model_len) for g in self.gpus
        }
        if self.layout == "pool" and len(flags) > 1:
            raise ValueError("the gpus of a pool must all have the same flags")
        served = {name for gpu in self.gpus for name in gpu.adapters}
        if unlisted := sorted(served - {adapter.name for adapter in self.adapters}):
            raise ValueError(f"adapters lacks {unlisted[0][:60]!r}, which a server has")
        if self.schedule and (
            max(self.servers_by_period) > len(self.gpus)
            or any(period.length_s * len(self.schedule) != DAY_S for period in self.schedule)
        ):
            raise ValueError("schedule must divide a day evenly, with no more replicas than gpus")
        return self

    @property
    def tier_targets(self) -> dict[str, Slo]:
        return {tier.name: tier.target for tier in self.tiers if not tier.is_general}

    @property
    def servers_by_period(self) -> list[int]:
        """Without a schedule, the day is one period."""
        return [period.replicas for period in self.schedule] or [len(self.gpus)]

    def is_on(self, profile: Profile) -> bool:
        """Whether it is for the same kind of GPU."""
        gpu_type = profile.estimate.gpu_type if profile.estimate else None
        return self.profile == profile.name or bool(gpu_type and gpu_type == self.gpu_type)

    def target_of(self, tier: str | None) -> Slo:
        return self.tier_targets.get(tier or "", self.target)

    def with_cost(self, price_per_gpu_hour: float | None) -> Self:
        """A replica that comes and goes also holds its GPUs while it starts and drains."""
        counts = self.servers_by_period
        starts = sum(max(0, count - counts[place - 1]) for place, count in enumerate(counts))
        held_s = DAY_S * sum(counts) / len(counts) + starts * (self.startup_s + self.drain_s)
        hours = round(self.gpus_per_server * min(held_s, DAY_S * len(self.gpus)) / 3600, 2)
        cost = price_per_gpu_hour and round(price_per_gpu_hour * hours * HOURS_PER_MONTH / 24, 6)
        figures = {"gpu_hours_per_day": hours, "cost_per_month": cost} if self.gpus else {}
        return self.model_copy(update=figures | {"price_per_gpu_hour": price_per_gpu_hour})

    @property
    def summary(self) -> Summary:
        priced = dict(self.with_cost(self.price_per_gpu_hour))
        own: dict[str, Any] = {
            "gpus": self.total_gpus,
            "gpu_hours_per_day": priced["gpu_hours_per_day"] or 0,
            "tiers": self.tier_targets,
            "adapters": len(self.adapters),
            "peak_rate_per_s": self.stretch.rate_per_s,
            "speculates": self.without_speculation is not None,
            "max_lora_rank": max((adapter.rank for adapter in self.adapters), default=0),
        }
        return Summary(**{key: (priced | own)[key] for key in Summary.model_fields})

    @property
    def total_gpus(self) -> int:
        return len(self.gpus) * self.gpus_per_server

    @property
    def distinct_gpus(self) -> tuple[GpuPlan, ...]:
        """A pool's servers are all alike, so its first stands for them."""
        return self.gpus[:1] if self.layout == "pool" else self.gpus

    def save(self, path: str | Path) -> None:
        write_document(path, self)


class Change(Latencies):
    """A change to some servers, with the latencies that the log then has."""

    flag: str
    server: int | None = None  # None is all of them
    meets_target: bool


class Held(Frozen):
    """Each server's stretches, one after another and tier by tier, and those within the target."""

    stretches: int
    within_target: int


class Check(Plan):
    """`check.json`: a plan's keys for servers that were given."""

    planned: Latencies | None = None  # what the plan foresaw, on its own log
    held: tuple[Held, ...] = ()  # as logged, and then with the headroom and the margin
    placed_adapters: dict[str, int] = Field(default_factory=dict)  # that the plan lacks, by server
    measured: Latencies | None = None  # the log's own, at the logged traffic
    best_change: Change | None = None


def load_plan(path: str | Path) -> Plan:
    return read_document(path, Plan, "plan")
