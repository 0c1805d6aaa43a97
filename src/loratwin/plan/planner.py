"""From traffic and a latency target to a plan."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from loratwin.errors import require_between, require_whole
from loratwin.plan import limits
from loratwin.plan.baselines import BASELINES, by_demand, lower_bound
from loratwin.plan.confirm import Confirmed, TtftSample, confirm, peak_of, pooled_p99_ms
from loratwin.plan.demand import DEFAULT_WINDOW_S, Demand, Group
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.search import Search, highest_load
from loratwin.plan.stored import AdapterPlan, Limit, Plan
from loratwin.plan.warnings import plan_warnings
from loratwin.plan.whole_log import WholeLog
from loratwin.profile import Profile
from loratwin.search.slo import Slo
from loratwin.traces.log import TrafficLog

# If fresh seeds refute a plan, the next is made for this much more traffic.
_RETRY_MARGINS = (1.0, 1.08, 1.2, 1.5)
# That changes nothing where bursts bind, so then it gets this many times the GPUs.
_RETRY_FLEETS = (1.1, 1.3, 2.0)


def make_plan(
    profile: Profile,
    log: TrafficLog,
    slo: Slo | None = None,
    gpus: int | None = None,
    stretch_s: float = DEFAULT_WINDOW_S,
    report: Callable[[str], None] = lambda stage: None,
) -> Plan:
    """The fewest GPUs that meet `slo`, or the best that `gpus` of them can do."""
    if gpus is not None:
        each = profile.gpus_per_server
        label = "gpus" if each == 1 else f"Each server takes {each} GPUs, and gpus"
        require_whole(label, gpus, each, each * MAX_GPUS)
        gpus //= each  # from here on, one server is one GPU
    require_between("The stretch in seconds", stretch_s, 10, 86_400)
    evaluator = GpuEvaluator(profile, Demand(log, profile, stretch_s), slo or Slo())
    return _Planner(evaluator, report).plan(gpus)


class _Planner:
    def __init__(self, evaluator: GpuEvaluator, report: Callable[[str], None]) -> None:
        self._evaluator, self._report, self._search = evaluator, report, Search(evaluator, report)
        self._whole_log = WholeLog(evaluator)
        self._load = 1 + evaluator.slo.headroom
        self._baselines: dict[str, int | None] = {}
        self._baselines_up_to = 0

    def plan(self, gpus: int | None) -> Plan:
        evaluator = self._evaluator
        if limit := limits.limit_on_any_gpus(evaluator):
            return self._document([], None, limit)
        fewest = self._against_baselines(self._search.fewest_gpus(self._load))
        if fewest is None:
            return self._document([], None, limits.limit_without_plan(evaluator))
        for attempt, (groups, load) in enumerate(self._placements(fewest, gpus)):
            chosen = [(group, self._best_slots(group, load)) for group in groups]
            # The replicas of a busy adapter are alike, so one run speaks for them all.
            distinct = {pair: self._confirm(*pair, attempt) for pair in dict.fromkeys(chosen)}
            confirmed = [distinct[pair] for pair in chosen]
            if all(each.gpu.meets_target for each in confirmed):
                return self._document(confirmed, self._growth(chosen, load), None)
        growth = self._growth(chosen, load)
        missing = [pair for pair in chosen if not distinct[pair].gpu.meets_target]
        group, slots = max(missing, key=lambda pair: evaluator.slo_ratio(pair[0], pair[1], 1.0))
        more_gpus = f"Use {self._in_gpus(max(len(fewest), len(groups) + 1))} GPUs"
        fits_as_logged = all(self._fits(*pair, 1.0) for pair in missing)
        load = self._load if fits_as_logged else 1.0
        limit = limits.limit_on_gpu(evaluator, group, slots, load, more_gpus)
        if fits_as_logged and growth < 0:
            reason = f"The logged traffic fits, but not with the headroom. {limit.reason}"
            limit = limit.model_copy(update={"reason": reason})
        # The search's seeds may see room that the confirming ones have just refuted.
        return self._document(confirmed, growth if growth < 0 else None, limit)

    def _in_gpus(self, servers: int) -> int:
        return servers * self._evaluator.profile.gpus_per_server

    def _against_baselines(self, fewest: list[Group] | None) -> list[Group] | None:
        """Count what each simple rule needs, and take its placement if that is fewer."""
        ours = len(fewest) if fewest else lower_bound(self._evaluator.demand, self._load)
        self._baselines_up_to = min(MAX_GPUS, 3 * ours + 4)
        for baseline in BASELINES:
            self._report("Trying simple rules")
            groups = baseline.fewest_gpus(self._evaluator, self._load, self._baselines_up_to)
            self._baselines[baseline.name] = self._in_gpus(len(groups)) if groups else None
            if groups and (fewest is None or len(groups) < len(fewest)):
                fewest = groups
        return fewest

    def _placements(
        self, fewest: list[Group], gpus: int | None
    ) -> Iterator[tuple[list[Group], float]]:
        """Ever safer placements, each with the load to choose its slots for."""
        if gpus:
            yield self._placed_on(gpus, fewest)
            return
        for margin in _RETRY_MARGINS:
            load = self._load * margin
            groups = fewest if margin == 1 else self._search.fewest_gpus(load) or fewest
            yield self._search.spread(groups, load), load
        for count in sorted({math.ceil(len(fewest) * times) for times in _RETRY_FLEETS}):
            yield self._placed_on(min(count, MAX_GPUS), fewest)

    def _placed_on(self, gpus: int, fewest: list[Group]) -> tuple[list[Group], float]:
        load = self._load
        most = self._search.most_load(gpus, load * gpus / (len(fewest) - 0.5))
        if gpus >= len(fewest) and (most is None or most[1] < load):
            return fewest, load
        if most is None:
            return [group for group in by_demand(self._evaluator.demand, gpus) if group], 1.0
        return most[0], max(1.0, most[1])

    def _best_slots(self, group: Group, load: float) -> int:
        self._report("Choosing slots")
        return self._whole_log.mended_slots(group, self._evaluator.best_slots(group, load))

    def _confirm(self, group: Group, slots: int, attempt: int) -> Confirmed:
        self._report("Confirming")
        confirmed = confirm(self._evaluator, group, slots, attempt)
        if self._whole_log.holds(group, slots):
            return confirmed
        return confirmed._replace(gpu=confirmed.gpu.model_copy(update={"meets_target": False}))

    def _fits(self, group: Group, slots: int, load: float) -> bool:
        passes = self._evaluator.passes(group, slots, load)
        return passes and self._whole_log.slo_ratio(group, slots, load) <= 1

    def _growth(self, chosen: list[tuple[Group, int]], guess: float) -> float:
        most = math.inf
        for group, slots in chosen:
            self._report("Finding the room to grow")
            fits = partial(self._fits, group, slots)
            if most == math.inf or (most and not fits(most)):
                most = min(most, highest_load(fits, min(guess, most)))
        return most / self._load - 1

    def _document(
        self, confirmed: list[Confirmed], growth: float | None, limit: Limit | None
    ) -> Plan:
        evaluator, demand, slo = self._evaluator, self._evaluator.demand, self._evaluator.slo
        gpus = tuple(each.gpu for each in confirmed)
        adapters = _adapter_plans(demand.log, confirmed)
        worst = max(adapters, key=lambda adapter: adapter.p99_ttft_ms or 0, default=None)
        plan = Plan(
            profile=evaluator.profile.name,
            model=evaluator.profile.model.name,
            target=slo,
            stretch=peak_of(demand, demand.everything),
            meets_target=limit is None,
            gpus=gpus,
            adapters=adapters,
            worst_adapter=worst.name if worst and worst.p99_ttft_ms else None,
            growth=None if growth is None else round(growth, 3),
            limit=limit,
            gpus_per_server=evaluator.profile.gpus_per_server,
            lower_bound_gpus=self._in_gpus(lower_bound(demand, self._load)),
            baselines=self._baselines,
            baselines_up_to=self._in_gpus(self._baselines_up_to),
        )
        return plan.model_copy(
            update={"warnings": plan_warnings(plan, evaluator.profile, demand.log)}
        )


def _adapter_plans(log: TrafficLog, confirmed: list[Confirmed]) -> tuple[AdapterPlan, ...]:
    samples: dict[int, list[TtftSample]] = defaultdict(list)
    for each in confirmed:
        for number, sample in each.samples.items():
            samples[number].append(sample)
    counts = np.bincount(log.requests.adapter + 1, minlength=len(log.names) + 1)[1:]
    return tuple(
        AdapterPlan(
            name=name,
            rank=int(rank),
            path=str(log.paths[name]) if name in log.paths else None,
            requests=int(count),
            p99_ttft_ms=pooled_p99_ms(samples[number]),
        )
        for number, (name, rank, count) in enumerate(zip(log.names, log.ranks, counts, strict=True))
    )
