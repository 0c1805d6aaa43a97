"""What is asked of a plan, or of the servers that are checked."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.estimate.lora_modules import with_slots_for
from loratwin.core.profile import Profile
from loratwin.core.profile.margin import Margin, margin_of
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import routers
from loratwin.core.units import DAY_S, format_duration
from loratwin.core.workload.requests import MAX_REQUESTS
from loratwin.plan.demand import DEFAULT_STRETCH_S, Demand
from loratwin.plan.sizing import Problem
from loratwin.plan.stored import DEFAULT_STARTUP_S, LONGEST_DRAIN_S, MOST_SPARE, NAME, Layout, Plan

DEFAULT_ROUTER = "scorers"


@dataclass(frozen=True)
class Goal:
    """Without a `layout`, it has the earlier plan's or is a placement."""

    slo: Slo
    gpus: int | None = None
    stretch_s: float = DEFAULT_STRETCH_S
    layout: str | None = None
    router: str = DEFAULT_ROUTER
    spare: int = 0
    earlier: Plan | None = None
    earlier_profile: Profile | None = None  # if it may not be the same
    slower: float | None = None  # by default, the profile's own margin
    host_memory_gib: float | None = None  # for each GPU
    whole_log_rule: bool = False  # the target is not held for each adapter
    compare: bool = False
    name: str | None = None
    tiers: Mapping[str, Slo] = field(default_factory=dict)
    scale: float = 1.0  # times the logged requests
    schedule_s: float | None = None  # the period for which a pool's size is set
    startup_s: float = DEFAULT_STARTUP_S
    price_per_gpu_hour: float | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(NAME, self.name):
            raise InputError(
                f"--name is {self.name!r}. Give up to 40 small letters, digits and inner hyphens."
            )
        require_between("The stretch in seconds", self.stretch_s, 10, DAY_S)
        require_between("--startup in seconds", self.startup_s, 0, DAY_S)
        require_whole("--spare", self.spare, 0, MOST_SPARE)
        if self.host_memory_gib is not None:
            require_between("--host-memory in GiB", self.host_memory_gib, 1, 2**20)
        if self.price_per_gpu_hour is not None:
            require_between("--price", self.price_per_gpu_hour, 1e-6, 1e9)
        if routers.router(self.router).model_fields_set & {"seed", "weights", "base_weights"}:
            raise InputError(f"--router is {self.router!r}. Only the scorers take settings here.")
        if self.layout not in (None, *get_args(Layout)):
            raise InputError(f"--layout is {self.layout!r}. Give placement or pool.")
        if self.spare > 1 and not self.is_pool:
            raise InputError("A placement takes only --spare 1. For more, give --layout pool.")
        if self.earlier is not None:
            self._require_earlier(self.earlier)
        if self.schedule_s is not None:
            self._require_schedule(self.schedule_s)

    @property
    def is_pool(self) -> bool:
        return (self.layout or (self.earlier and self.earlier.layout)) == "pool"

    def margin(self, profile: Profile, log: TrafficLog) -> Margin:
        rate_per_s = self.scale * len(log.requests.adapter) / log.span_s
        return margin_of(profile, bool(log.names), self.slower, rate_per_s)

    def problem(self, profile: Profile, log: TrafficLog) -> Problem:
        most = MAX_REQUESTS / len(log.requests.adapter) / (1 + self.slo.headroom)
        require_between("--scale", self.scale, 0.001, int(np.clip(most, 1, 1000)))
        profile = with_slots_for(profile, log.modules)
        demand, slower = Demand(log, profile, self.stretch_s), self.margin(profile, log).slower
        rules = (self.host_memory_gib, self.whole_log_rule, self.tiers, self.scale)
        return Problem(profile, demand, self.slo, slower, *rules)

    def keys(self, profile: Profile, log: TrafficLog) -> dict[str, Any]:
        """What a plan stores of it."""
        return {
            "stretch_s": self.stretch_s,
            "spare": self.spare,
            "router": routers.router(self.router).text,
            "host_memory_gib": self.host_memory_gib,
            "whole_log_rule": self.whole_log_rule,
            "basis": self.margin(profile, log).basis,
            "startup_s": 60 * math.ceil(self.startup_s / 60),
            "drain_s": self._drain_s(log),
            "price_per_gpu_hour": self.price_per_gpu_hour,
        }

    def _drain_s(self, log: TrafficLog) -> int:
        """Whole minutes for the longest answer. Another time would restart every running pod."""
        if self.earlier and self.earlier.drain_s:
            return self.earlier.drain_s
        tokens, slos = int(log.requests.output_tokens.max()), (self.slo, *self.tiers.values())
        longest_ms = max(slo.ttft_ms + tokens * slo.tpot_ms for slo in slos)
        return min(LONGEST_DRAIN_S, 60 * math.ceil(longest_ms / 6e4))

    def _require_schedule(self, period_s: float) -> None:
        if not self.is_pool:
            raise InputError("Only a pool has a schedule. Give --layout pool.")
        if not period_s > 60 * math.ceil(self.startup_s / 60):
            raise InputError(
                f"--schedule is {format_duration(period_s)}, but a server takes "
                f"{format_duration(self.startup_s)} to start. Give a longer one, such as 1h, or a "
                "shorter --startup."
            )
        if period_s % 60 or DAY_S % period_s or period_s == DAY_S:
            raise InputError("--schedule must be whole minutes that divide a day, such as 30min.")

    def _require_earlier(self, earlier: Plan) -> None:
        if not earlier.gpus:
            raise InputError("The plan of --from has no servers. Give another, or leave it out.")
        if self.gpus is not None:
            raise InputError("--from keeps the earlier plan's servers. Leave out --gpus.")
        if self.name not in (None, earlier.name):
            raise InputError(f"--from changes the servers named {earlier.name}. Leave out --name.")
        if self.layout not in (None, earlier.layout):
            raise InputError(f"The plan of --from is a {earlier.layout}. Leave out --layout.")
