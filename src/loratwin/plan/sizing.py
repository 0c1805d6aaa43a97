"""The flags with which one server, or each replica of a pool, can serve a group of adapters.

Slots are tuned on probes, at first only the group's busiest stretch. What passes there is run on
the whole log. If a stretch of that fails, it becomes a probe too, and the tuning goes on.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from loratwin.core.estimate.budget import doubt_gib, pinned_gib
from loratwin.core.profile import EMPTY_STEP, Profile
from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome, ServerConfig
from loratwin.core.twin.routers import Router
from loratwin.plan.demand import Demand
from loratwin.plan.fleet import Route, Servers, Stress
from loratwin.plan.shares import Group
from loratwin.plan.tiers import Targets
from loratwin.plan.trial import Probe, Trial

# For each GPU: what vLLM's processes and their shared memory take of the host's.
PROCESSES_GIB, SHARED_MEMORY_GIB = 12, 2
# Cloud machines have from under once to over three times their GPUs' memory.
_HOST_TIMES_GPU_MEMORY = 2
# The walk tries these multiples of the slots, and takes longer leaps while they help.
_SLOT_STEPS, _LONGEST_LEAP = (1.2, 1.08), 1.3
# A run that is further over its target is not rescued by a few slots more or fewer.
_NEAR_SLO_RATIO = 1.15
_MOST_PROBES = 4
_FULL_STEP_TIMES = 5  # an empty step, on a server that is about full
# Just below the best slots lies a cliff, and above them a gentle slope, so stand a little above.
# These are multiples of the best, each with how much worse it may be.
_SAFER = {2.2: 1.05, 1.5: 1.05, 1.12: 1.12}
_IDLE_SAMPLE, _IDLE_GAP_S = 2000, 1000.0


@dataclass(frozen=True, eq=False)
class Problem:
    """What is to be served, on which kind of server, and how well."""

    profile: Profile
    demand: Demand
    slo: Slo
    slower: float = 0.0
    host_gib: float | None = None  # for each GPU
    whole_log_rule: bool = False  # and none for each adapter
    tiers: Mapping[str, Slo] = field(default_factory=dict)
    scale: float = 1.0  # times the logged requests
    may_shorten: bool = False  # max_model_len, as far as the log allows
    by_priority: bool = False  # on servers whose tiers have different TTFT targets

    @property
    def stress(self) -> Stress:
        return Stress(self.scale * (1 + self.slo.headroom), self.slower)

    @cached_property
    def targets(self) -> Targets:
        return Targets.of(self.demand.log, self.slo, self.tiers, self.whole_log_rule)

    def trial(self, group: Group, stress: Stress) -> Trial:
        return Trial(self.demand, self.targets, group, stress)

    @property
    def adapters_gib(self) -> float:
        """The host memory of one server that is left for adapters."""
        host_gib = self.host_gib or _HOST_TIMES_GPU_MEMORY * self.profile.device_memory_gib
        left_gib = max(host_gib / 4, host_gib - PROCESSES_GIB - SHARED_MEMORY_GIB)
        return left_gib * self.profile.gpus_per_server

    def cpu_slots(self, group: Group) -> int:
        """As many as the host's memory holds of the group's largest adapters."""
        ranks = np.sort(self.demand.log.ranks[self.demand.adapters(group)])[::-1]
        distinct, kinds = np.unique(ranks, return_inverse=True)
        each_gib = np.array([pinned_gib(self.profile, [rank]) for rank in distinct.tolist()])
        return int(each_gib[kinds].cumsum().searchsorted(self.adapters_gib, "right"))

    def model_lengths(self) -> list[int]:
        """The model's own, and then each power of two that still holds the longest request."""
        own, shortest = self.profile.engine.max_model_len, max(1024, self.demand.log.longest_tokens)
        powers = (1 << power for power in range((own - 1).bit_length() - 1, 0, -1))
        return [own, *(length for length in powers if length >= shortest)]

    def fits_when_idle(self, group: Group) -> bool:
        """Whether requests meet the target when each runs alone, without which no fleet can."""
        tiers = self.targets.in_group(group).items()
        return all(self.targets.slos[tier].is_met_by(self.run_idle(own)) for tier, own in tiers)

    def run_idle(self, group: Group) -> Outcome:
        """A sample of the group's requests, each alone on a server with one slot."""
        requests, adapters = self.demand.requests(group), self.demand.adapters(group)
        sample = requests.take(slice(None, None, len(requests.arrival_s) // _IDLE_SAMPLE + 1))
        sample = sample._replace(
            arrival_s=_IDLE_GAP_S * np.arange(len(sample.arrival_s), dtype=float),
            adapter=adapters.searchsorted(sample.adapter, "right") - 1,
        )
        config = ServerConfig(1, max_model_len=self.model_lengths()[-1], cold_start=False)
        replay = self.demand.log.replay(sample, adapters)
        return Servers(self.profile, config).run(replay, self.slower)


def surely_starts(profile: Profile, slots: int, max_rank: int, max_model_len: int | None) -> bool:
    """Even if the memory model is as wrong as it may be, since a refusal to start is costly."""
    spare_tokens = profile.kv_tokens(slots, max_rank) - profile.tokens_to_start(max_model_len)
    return spare_tokens * profile.kv_bytes_per_token / 2**30 >= doubt_gib(profile)[0]


def most_slots_that_start(profile: Profile, max_rank: int, max_model_len: int | None) -> int:
    """Or -1, if vLLM may not start even without any."""
    is_over = lambda slots: not surely_starts(profile, slots, max_rank, max_model_len)  # noqa: E731
    return bisect_left(range(2**16), True, key=is_over) - 1


class Sizer:
    def __init__(self, problem: Problem, replicas: int = 1, router: Router | None = None) -> None:
        self.problem, self.demand, self.replicas = problem, problem.demand, replicas
        self._router, self._lengths = router, problem.model_lengths()
        if not problem.may_shorten:
            del self._lengths[1:]
        # Whether a lower max_model_len would have let some group fit that did not.
        self.shortening_helps = False
        self.trial = lru_cache(4)(problem.trial)
        self._full_step_ms = _FULL_STEP_TIMES * problem.profile.step_ms(EMPTY_STEP)
        self._cpu_slots = lru_cache(4)(problem.cpu_slots)
        self._starting = cache(lambda *flags: most_slots_that_start(problem.profile, *flags))
        self._ratios: dict[tuple, dict[int, float]] = {}
        self._fitting: dict[tuple, int | None] = {}

    def route(self, group: Group, slots: int) -> Route:
        """`max_model_len` is the longest with which those slots start."""
        profile, rank = self.problem.profile, self.demand.max_rank(group)
        fitting = (each for each in self._lengths if slots <= self._starting(rank, each))
        length: int | None = next(fitting, self._lengths[-1])
        # A profile measured with its own limit says nothing about a server started without one.
        if length == self._lengths[0] and not profile.server_args:
            length = None
        cpu_slots = max(slots, self._cpu_slots(group)) or None
        by_priority = self.problem.by_priority and self.problem.targets.has_priorities(group)
        config = ServerConfig(slots, cpu_slots, rank, length, False, by_priority=by_priority)
        return Route(group, Servers(profile, config, self.replicas, self._router))

    def most_slots(self, group: Group) -> int:
        starting = self._starting(self.demand.max_rank(group), self._lengths[-1])
        return min(self._cpu_slots(group), starting)

    def passes(self, group: Group, slots: int, stress: Stress) -> bool:
        trial = self.trial(group, stress)
        return (
            not trial.is_hopeless(self.replicas)
            and self._ratio(trial, ())(slots) <= 1
            and trial.first_miss(self.route(group, slots).servers) is None
        )

    def fits_probes(self, group: Group, stress: Stress, probes: Sequence[Probe] = ()) -> bool:
        """Whether any slots pass the probes, which is needed and nearly always enough."""
        trial, most = self.trial(group, stress), self.most_slots(group)
        if trial.is_hopeless(self.replicas):
            return False
        slots, ratio = most, self._ratio(trial, probes)
        if most >= min(1, len(trial.ranks)):
            slots = tune_slots(ratio, self._likely_slots(trial, most), most, enough_ratio=1)
            if ratio(slots) <= 1:
                return True
        if slots == most and not (self.problem.may_shorten or self.shortening_helps):
            shortening = self._shortening
            if shortening.most_slots(group) > most:
                self.shortening_helps = shortening.fits_probes(group, stress, probes)
        return False

    def slots_that_fit(
        self, group: Group, stress: Stress, probes: list[Probe] | None = None
    ) -> int | None:
        """On the whole log. `probes` gains the stretches that fail, for the next group's sake."""
        if (group, stress) not in self._fitting:
            self._fitting[group, stress] = self._verified(
                group, stress, [] if probes is None else probes
            )
        return self._fitting[group, stress]

    def best_slots(self, group: Group, stress: Stress, probes: Sequence[Probe] = ()) -> int:
        """Those with the most room on the probes; or, if none meet the target, the least bad."""
        trial, most = self.trial(group, stress), max(0, self.most_slots(group))
        ratio = self._ratio(trial, probes)
        best = tune_slots(ratio, self._likely_slots(trial, most), most, enough_ratio=1)
        best = tune_slots(ratio, best, most, enough_ratio=0)
        # No extra slot is worth a lower max_model_len, which would refuse tomorrow's requests.
        length = self.route(group, best).servers.config.max_model_len
        most = min(most, self._starting(self.demand.max_rank(group), length))
        for times, worse in _SAFER.items():
            slots = max(best, min(most, math.ceil(best * times)))
            if ratio(slots) <= min(1, worse * ratio(best)):
                return slots
        return best

    @cached_property
    def _shortening(self) -> "Sizer":
        sizer = Sizer(replace(self.problem, may_shorten=True), self.replicas, self._router)
        sizer.trial, sizer._ratios = self.trial, self._ratios
        return sizer

    def _verified(self, group: Group, stress: Stress, probes: list[Probe]) -> int | None:
        trial, tried = self.trial(group, stress), set[int]()
        while len(tried) < _MOST_PROBES and self.fits_probes(group, stress, probes):
            if (slots := self.best_slots(group, stress, probes)) in tried:
                break
            tried.add(slots)
            if (miss := trial.first_miss(self.route(group, slots).servers)) is None:
                return slots
            # If that stretch alone is no trouble, the cause lies further back in the log.
            is_shown = self._ratio(trial, [miss])(slots) > 1 / _NEAR_SLO_RATIO
            probes.append(miss if is_shown else Probe(draw=miss.draw))
        return None

    def _ratio(self, trial: Trial, probes: Sequence[Probe]) -> Callable[[int], float]:
        """The worst over the busiest stretch and `probes`, by the number of slots."""
        known = {
            probe: self._ratios.setdefault((trial.group, trial.stress, probe), {})
            for probe in (*probes[::-1], trial.busiest)
        }

        def ratio(slots: int) -> float:
            for probe, ratios in known.items():
                if slots not in ratios:
                    ratios[slots] = trial.ratio(self.route(trial.group, slots).servers, probe)
            return max(ratios[slots] for ratios in known.values())

        return ratio

    def _likely_slots(self, trial: Trial, most: int) -> int:
        """Enough for the adapters that are busy at once on a full server, by Little's law."""
        requests = trial.replay(trial.busiest).requests
        if most <= 1 or len(requests.arrival_s) < 2:
            return most
        span_ms = 1e3 * max(1.0, requests.arrival_s[-1]) * self.replicas
        decodes = np.bincount(requests.adapter + 1, requests.output_tokens)[1:]
        step_ms = min(self._full_step_ms, *(trial.targets.slos[n].tpot_ms for n in trial.tiers))
        busy = -np.expm1(-decodes / span_ms * step_ms)
        return min(most, math.ceil(busy.sum() + 3 * math.sqrt(busy @ (1 - busy))) + 1)


def tune_slots(ratio: Callable[[int], float], slots: int, most: int, enough_ratio: float) -> int:
    """The slots with the least ratio to the target, or the first found within `enough_ratio`.

    Too few slots lengthen TTFT and too many TPOT, so the ratio has one valley to walk down.
    """
    for times in _SLOT_STEPS:
        for direction in (1, -1):
            leap = times
            while ratio(slots) > enough_ratio:
                stride = max(1, abs(round(slots * leap**direction) - slots))
                neighbour = min(most, max(1, slots + direction * stride))
                if ratio(neighbour) >= ratio(slots):
                    break
                slots, leap = neighbour, _LONGEST_LEAP
        if enough_ratio and ratio(slots) > _NEAR_SLO_RATIO:
            break
    return slots
