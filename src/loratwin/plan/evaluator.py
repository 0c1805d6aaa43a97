"""Whether one GPU, or a pool of them, can serve a group of adapters, and with how many slots.

Slots are tuned on a probe, which is first the group's busiest stretch. What passes there is run on
the whole log. If a stretch of that fails, it becomes a probe too, and the tuning goes on.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from loratwin.core.profile import EMPTY_STEP, Profile, StepShape, slot_rank
from loratwin.core.search.slo import Slo
from loratwin.core.twin import Outcome, ServerConfig
from loratwin.core.twin.routers import Router
from loratwin.core.workload import Replay
from loratwin.plan.demand import Demand
from loratwin.plan.shares import Group
from loratwin.plan.trial import Probe, Route, Servers, Trial, Worst

_SLOT_RATIOS = (1.4, 1.18, 1.08)
# A run this far over its target is not rescued by a few slots more or fewer.
_HOPELESS_SLO_RATIO = 4.0
_MOST_PROBES = 4
_KV_MARGIN = 0.02
_SAFER = 1.12
_ROOMIER, _CHEAP = (1.5, 2.2), 1.05
_IDLE_SAMPLE, _IDLE_GAP_S = 2000, 1000.0


class GpuEvaluator:
    """The `load` arguments multiply the logged traffic; headroom is the caller's to add."""

    def __init__(
        self,
        profile: Profile,
        demand: Demand,
        slo: Slo,
        slower: float = 0.0,
        replicas: int = 1,
        router: Router | None = None,
    ) -> None:
        self.profile, self.demand, self.slo, self.slower = profile, demand, slo, slower
        self.replicas, self.router = replicas, router
        self.max_model_len = _shortest_model_len(profile, demand)
        self._spare_kv_tokens = profile.engine.block_tokens + int(
            _KV_MARGIN * profile.memory.kv_tokens_without_slots
        )
        self._starts = profile.kv_tokens(0, 1) >= profile.tokens_to_start() + self._spare_kv_tokens
        self.trial = lru_cache(maxsize=4)(lambda group, load: Trial(demand, slo, group, load))
        self.worst = cache(self.worst)  # type: ignore[method-assign]
        self.probe_ratio = cache(self.probe_ratio)  # type: ignore[method-assign]
        self._likely_slots = cache(self._likely_slots)  # type: ignore[method-assign]
        self.slots_that_fit = cache(self.slots_that_fit)  # type: ignore[method-assign]
        self.most_slots_that_start = cache(self.most_slots_that_start)  # type: ignore[method-assign]

    def as_pool(self, replicas: int, router: Router) -> "GpuEvaluator":
        return GpuEvaluator(self.profile, self.demand, self.slo, self.slower, replicas, router)

    def servers(self, slots: int) -> Servers:
        config = ServerConfig(slots, max_model_len=self.max_model_len, cold_start=False)
        return Servers(self.profile, config, self.replicas, self.router, self.slower)

    def route(self, group: Group, slots: int) -> Route:
        """With the flags to print. `max_model_len` is lowered only if the slots need the room."""
        profile, max_rank = self.profile, self.max_rank(group)
        # A profile measured with its own limit says nothing about a server started without one.
        length = profile.engine.max_model_len if profile.server_args else None
        if slots > self.most_slots_that_start(max_rank, is_shortened=False) or not self._starts:
            length = self.max_model_len
        return Route(
            group, self.servers(slots).with_config(max_rank=max_rank, max_model_len=length)
        )

    def max_rank(self, group: Group) -> int:
        return slot_rank(max(1, *map(self.demand.rank, group)))

    def most_slots_that_start(self, max_rank: int, is_shortened: bool = True) -> int:
        """With a margin for the memory model's error, since a refusal to start is costly.

        `is_shortened` lowers `max_model_len` as far as the log allows.
        """
        length = self.max_model_len if is_shortened else None
        needed = self.profile.tokens_to_start(length) + self._spare_kv_tokens
        counts = range(1, len(self.demand.log.names) * 2 + 1024)
        return bisect_left(counts, True, key=lambda n: self.profile.kv_tokens(n, max_rank) < needed)

    def most_slots(self, group: Group) -> int:
        return min(len(self.demand.ranks(group)), self.most_slots_that_start(self.max_rank(group)))

    def probe_ratio(self, group: Group, slots: int, load: float, probe: Probe) -> float:
        return self.trial(group, load).slo_ratio(self.servers(slots), probe)

    def worst(self, group: Group, slots: int, load: float) -> Worst:
        return self.trial(group, load).worst(self.servers(slots))

    def passes(self, group: Group, slots: int, load: float) -> bool:
        return (
            self._may_fit(group, load)
            and self.probe_ratio(group, slots, load, self.trial(group, load).first_probe) <= 1
            and self.worst(group, slots, load).slo_ratio <= 1
        )

    def fits_probe(self, group: Group, load: float) -> bool:
        """Whether any slots pass the first probe, which is needed and nearly always enough."""
        if not self._may_fit(group, load):
            return False
        ratio = self._ratio_on([self.trial(group, load).first_probe], group, load)
        slots = self._likely_slots(group, load)
        return ratio(tune_slots(ratio, slots, self.most_slots(group), enough_ratio=1)) <= 1

    def slots_that_fit(self, group: Group, load: float) -> int | None:
        if not self._may_fit(group, load):
            return None
        slots, probes = self._likely_slots(group, load), [self.trial(group, load).first_probe]
        while len(probes) <= _MOST_PROBES:
            ratio = self._ratio_on(probes, group, load)
            slots = tune_slots(ratio, slots, self.most_slots(group), enough_ratio=1)
            if ratio(slots) > 1:
                return None
            worst = self.worst(group, slots, load)
            if worst.slo_ratio <= 1:
                return slots
            # If a probe misled, the cause lies further back, and only the whole log shows it.
            whole = Probe(self.demand.whole, worst.probe.draw)
            is_shown = self.probe_ratio(group, slots, load, worst.probe) > 1
            probes.append(worst.probe if is_shown else whole)
        return None

    def best_slots(self, group: Group, load: float) -> int:
        """Those with the most room at `load`; or, if none meet the target, the least bad."""
        fitting, most = self.slots_that_fit(group, load), self.most_slots(group)
        start = self._likely_slots(group, load) if fitting is None else fitting
        probes = [self.trial(group, load).first_probe, self.worst(group, start, load).probe]
        ratio = self._ratio_on(probes, group, load)
        best = tune_slots(ratio, start, most, enough_ratio=0)
        if fitting is None:
            return best
        # Just below the best lies a cliff, and above it a gentle slope, so stand a little above.
        # On a quiet GPU, still more slots cost next to nothing and leave room to grow.
        bearable = {**dict.fromkeys(_ROOMIER[::-1], _CHEAP), _SAFER: _SAFER, 1: 1}
        # Those extras are not worth a lower max_model_len, which would refuse tomorrow's requests.
        unshortened = self.most_slots_that_start(self.max_rank(group), is_shortened=False)
        most = min(most, unshortened) if best <= unshortened else most
        for times, slowdown in bearable.items():
            slots = min(most, math.ceil(best * times))
            if ratio(slots) <= slowdown * ratio(best) and self.passes(group, slots, load):
                return slots
        return fitting

    def fits_when_idle(self, group: Group) -> bool:
        """Whether requests meet the SLO when each runs alone, without which no fleet can."""
        return self.slo.is_met_by(self.run_idle(group))

    def run_idle(self, group: Group) -> Outcome:
        """A sample of the group's requests, each alone on a server with one slot."""
        requests = self.demand.requests(group, self.demand.whole)
        sample = requests.take(slice(None, None, len(requests.arrival_s) // _IDLE_SAMPLE + 1))
        sample = sample._replace(
            arrival_s=_IDLE_GAP_S * np.arange(len(sample.arrival_s), dtype=float)
        )
        alone = Servers(self.profile, self.servers(1).config, slower=self.slower)
        return alone.run(Replay.of(sample, self.demand.ranks(group)))

    def _ratio_on(self, probes: list[Probe], group: Group, load: float) -> Callable[[int], float]:
        return cache(lambda slots: max(self.probe_ratio(group, slots, load, p) for p in probes))

    def _may_fit(self, group: Group, load: float) -> bool:
        trial = self.trial(group, load)
        has_slot = not len(trial.ranks) or self.most_slots(group) > 0
        return has_slot and trial.peak.work * load < self.replicas

    def _likely_slots(self, group: Group, load: float) -> int:
        """Enough for the adapters that are busy at once, by Little's law."""
        trial, most = self.trial(group, load), self.most_slots(group)
        requests = trial.replay(trial.first_probe).requests
        if most <= 1 or len(requests.arrival_s) < 2:
            return most
        span_ms = 1e3 * max(1.0, requests.arrival_s[-1]) * self.replicas
        decodes_per_ms = np.bincount(requests.adapter + 1, requests.output_tokens) / span_ms
        prompt_tokens = requests.prompt_tokens.mean()
        prefills_per_ms = len(requests.arrival_s) * prompt_tokens / span_ms
        pairs_per_ms = self.profile.prompt_pairs(requests.prompt_tokens).sum() / span_ms
        profile = self.profile.slowed(self.slower)
        max_rank, step_ms = self.max_rank(group), profile.step_ms(EMPTY_STEP)
        longest_ms, slots = min(self.slo.tpot_ms, 10 * step_ms), most
        for _ in range(12):
            running = decodes_per_ms * step_ms
            busy = -np.expm1(-running[1:])
            slots = min(most, math.ceil(busy.sum() + 3 * math.sqrt(busy @ (1 - busy))) + 1)
            batch = (running.sum(), prefills_per_ms * step_ms, running.sum() * prompt_tokens)
            pairs = pairs_per_ms * step_ms
            shape = StepShape(slots, max_rank, *batch, busy.sum(), prefill_pairs=pairs)
            before_ms, step_ms = step_ms, min(profile.step_ms(shape, len(trial.ranks)), longest_ms)
            if step_ms < 1.02 * before_ms:
                break
        return slots


def tune_slots(ratio: Callable[[int], float], slots: int, most: int, enough_ratio: float) -> int:
    """The slots with the least SLO ratio, or the first found with at most `enough_ratio`.

    Too few slots lengthen TTFT and too many TPOT, so the ratio has one valley to walk down.
    """
    for times in _SLOT_RATIOS:
        for direction in (1, -1):
            while ratio(slots) > enough_ratio:
                stride = max(1, abs(round(slots * times**direction) - slots))
                neighbour = min(most, max(1, slots + direction * stride))
                if ratio(neighbour) >= ratio(slots):
                    break
                slots = neighbour
        if enough_ratio and ratio(slots) > _HOPELESS_SLO_RATIO:
            break
    return slots


def _shortest_model_len(profile: Profile, demand: Demand) -> int:
    """The power of two that holds the log's longest request, within the model's own limit."""
    requests = demand.log.requests
    longest = int((requests.prompt_tokens + requests.output_tokens).max())
    return min(profile.engine.max_model_len, max(1024, 1 << (longest - 1).bit_length()))
