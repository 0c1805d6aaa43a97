"""Whether one GPU can serve a group of adapters, and with how many slots."""

import math
from bisect import bisect_left
from functools import cache, lru_cache

import numpy as np

from loratwin.plan.demand import Demand, Group
from loratwin.profile import EMPTY_STEP, Profile, StepShape, slot_rank
from loratwin.search.slo import Assessment, Slo
from loratwin.twin import Outcome, ServerConfig, simulate
from loratwin.workload import Replay

SEARCH_SEEDS = (0, 1)
_SLOT_RATIOS = (1.4, 1.18, 1.08)
# A run this far over its target is not rescued by a few slots more or fewer.
_HOPELESS_SLO_RATIO = 4.0
_KV_MARGIN = 0.02
_SAFER = 1.12
_ROOMIER, _CHEAP = (1.5, 2.2), 1.05
_IDLE_SAMPLE, _IDLE_GAP_S = 2000, 1000.0


class GpuEvaluator:
    """Simulates a group of adapters on one GPU, and holds the result against the SLO.

    The `load` arguments multiply the logged traffic; headroom is the caller's to add.
    """

    def __init__(self, profile: Profile, demand: Demand, slo: Slo) -> None:
        self.profile, self.demand, self.slo = profile, demand, slo
        self.max_model_len = _shortest_model_len(profile, demand)
        self._spare_kv_tokens = profile.engine.block_tokens + int(
            _KV_MARGIN * profile.memory.kv_tokens_without_slots
        )
        self._replay = lru_cache(maxsize=4)(demand.replay)
        self.assess = cache(self.assess)  # type: ignore[method-assign]
        self.slots_that_fit = cache(self.slots_that_fit)  # type: ignore[method-assign]

    def max_rank(self, group: Group) -> int:
        return slot_rank(int(self.demand.ranks(group).max(initial=1)))

    def most_slots_that_start(self, max_rank: int) -> int:
        """With `max_model_len` lowered as far as the log allows."""
        needed = self.profile.tokens_to_start(self.max_model_len) + self._spare_kv_tokens
        counts = range(1, len(self.demand.log.names) * 2 + 1024)
        return bisect_left(counts, True, key=lambda n: self.profile.kv_tokens(n, max_rank) < needed)

    def starts_unshortened(self, slots: int, max_rank: int) -> bool:
        """With a margin for the memory model's error, since a refusal to start is costly."""
        needed = self.profile.tokens_to_start() + self._spare_kv_tokens
        return self.profile.kv_tokens(slots, max_rank) >= needed

    def most_slots(self, group: Group) -> int:
        return min(len(self.demand.ranks(group)), self.most_slots_that_start(self.max_rank(group)))

    def run(self, group: Group, slots: int, load: float, seed: int) -> Outcome:
        return self.run_replay(self._replay(group, load, seed), slots)

    def run_replay(self, replay: Replay, slots: int) -> Outcome:
        server = ServerConfig(slots, max_model_len=self.max_model_len, cold_start=False)
        return simulate(self.profile, replay, server)

    def assess(self, group: Group, slots: int, load: float, seed: int) -> Assessment:
        return self.slo.assess(self.run(group, slots, load, seed))

    def passes(self, group: Group, slots: int, load: float) -> bool:
        return self._may_fit(group, load) and self.slo_ratio(group, slots, load) <= 1

    def slo_ratio(self, group: Group, slots: int, load: float) -> float:
        """The worst ratio of a figure to its target over the seeds, up to the first that fails."""
        worst = 0.0
        for seed in SEARCH_SEEDS:
            worst = max(worst, self.assess(group, slots, load, seed).slo_ratio)
            if worst > 1:
                break
        return worst

    def slots_that_fit(self, group: Group, load: float) -> int | None:
        if not self._may_fit(group, load):
            return None
        slots = self.tune_slots(group, load, self._likely_slots(group, load), enough_ratio=1)
        return slots if self.slo_ratio(group, slots, load) <= 1 else None

    def best_slots(self, group: Group, load: float) -> int:
        start = self.slots_that_fit(group, load) or self._likely_slots(group, load)
        best = self.tune_slots(group, load, start, enough_ratio=0)
        # Just below the best lies a cliff, and above it a gentle slope, so stand a little above.
        safer = min(self.most_slots(group), math.ceil(best * _SAFER))
        bearable = min(1, _SAFER * self.slo_ratio(group, best, load))
        slots = safer if self.slo_ratio(group, safer, load) <= bearable else best
        # On a quiet GPU, more slots cost next to nothing and leave room to grow.
        cheap = min(1, _CHEAP * self.slo_ratio(group, best, load))
        for ratio in _ROOMIER:
            more = min(self.most_slots(group), math.ceil(best * ratio))
            is_roomy = self.starts_unshortened(more, self.max_rank(group))
            if not is_roomy or self.slo_ratio(group, more, load) > cheap:
                break
            slots = more
        return slots

    def fits_when_idle(self, group: Group) -> bool:
        """Whether requests meet the SLO when each runs alone, without which no fleet can."""
        return self.slo.is_met_by(self.run_idle(group))

    def run_idle(self, group: Group) -> Outcome:
        """A sample of the group's requests, each alone on a server with one slot."""
        requests = self._replay(group, 1.0, 0).requests
        sample = requests.take(slice(None, None, len(requests.arrival_s) // _IDLE_SAMPLE + 1))
        sample = sample._replace(
            arrival_s=_IDLE_GAP_S * np.arange(len(sample.arrival_s), dtype=float)
        )
        return self.run_replay(Replay.of(sample, self.demand.ranks(group)), slots=1)

    def tune_slots(self, group: Group, load: float, slots: int, enough_ratio: float) -> int:
        """The slots with the least SLO ratio, or the first found with at most `enough_ratio`.

        Too few slots lengthen TTFT and too many TPOT, so the ratio has one valley to walk down.
        """
        most = self.most_slots(group)
        for ratio in _SLOT_RATIOS:
            for direction in (1, -1):
                while self.slo_ratio(group, slots, load) > enough_ratio:
                    stride = max(1, abs(round(slots * ratio**direction) - slots))
                    neighbour = min(most, max(1, slots + direction * stride))
                    if self.slo_ratio(group, neighbour, load) >= self.slo_ratio(group, slots, load):
                        break
                    slots = neighbour
            if enough_ratio and self.slo_ratio(group, slots, load) > _HOPELESS_SLO_RATIO:
                break
        return slots

    def _may_fit(self, group: Group, load: float) -> bool:
        has_slot = self.most_slots(group) > 0 or not len(self.demand.ranks(group))
        return has_slot and self.demand.peak_window(group).work * load < 1

    def _likely_slots(self, group: Group, load: float) -> int:
        """Enough for the adapters that are busy at once, by Little's law."""
        most, replay = self.most_slots(group), self._replay(group, load, SEARCH_SEEDS[0])
        requests = replay.requests
        if most <= 1 or len(requests.arrival_s) < 2:
            return most
        span_ms = 1e3 * max(1.0, requests.arrival_s[-1])
        decodes_per_ms = np.bincount(requests.adapter + 1, requests.output_tokens) / span_ms
        prompt_tokens = requests.prompt_tokens.mean()
        prefills_per_ms = len(requests.arrival_s) * prompt_tokens / span_ms
        pairs_per_ms = self.profile.prompt_pairs(requests.prompt_tokens).sum() / span_ms
        step_ms = empty_step_ms = self.profile.step_ms(EMPTY_STEP)
        for _ in range(12):
            running = decodes_per_ms * step_ms
            busy = -np.expm1(-running[1:])
            slots = min(most, math.ceil(busy.sum() + 3 * math.sqrt(busy @ (1 - busy))) + 1)
            batch = (running.sum(), prefills_per_ms * step_ms, running.sum() * prompt_tokens)
            pairs = pairs_per_ms * step_ms
            shape = StepShape(slots, self.max_rank(group), *batch, busy.sum(), prefill_pairs=pairs)
            step_ms = min(self.profile.step_ms(shape), self.slo.tpot_ms, 10 * empty_step_ms)
        return slots


def _shortest_model_len(profile: Profile, demand: Demand) -> int:
    """The power of two that holds the log's longest request, within the model's own limit."""
    requests = demand.log.requests
    longest = int((requests.prompt_tokens + requests.output_tokens).max())
    return min(profile.engine.max_model_len, max(1024, 1 << (longest - 1).bit_length()))
