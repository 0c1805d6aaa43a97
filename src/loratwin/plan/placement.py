"""Fleets in which each server has adapters of its own."""

import math
from collections.abc import Callable, Iterator

from loratwin.core.parallel import in_parallel
from loratwin.plan import earlier as earlier_plans
from loratwin.plan.baselines import BASELINES, by_demand, lower_bound
from loratwin.plan.evaluator import GpuEvaluator
from loratwin.plan.fleet import RETRY_MARGINS, Fleet
from loratwin.plan.packing import MAX_GPUS
from loratwin.plan.search import Search
from loratwin.plan.shares import Placement
from loratwin.plan.standby import with_standbys
from loratwin.plan.stored import Plan

# Planning for more traffic changes nothing where bursts bind. Then these times the GPUs are tried.
_RETRY_SIZES = (1.1, 1.3, 2.0)
# The last resort tries up to this many times the lower bound, and this many more.
_TOGETHER_TIMES, _TOGETHER_MORE = 8, 64


class PlacementSearch:
    def __init__(
        self,
        evaluator: GpuEvaluator,
        spare: int,
        earlier: Plan | None,
        report: Callable[[str], None],
    ) -> None:
        self._evaluator, self._spare, self._report = evaluator, spare, report
        self._earlier, self._search = earlier, Search(evaluator, report)
        self._load = 1 + evaluator.slo.headroom
        self._searched_up_to = 0
        self.by_search: Placement | None = None
        self.by_rule: dict[str, Placement | None] = {}
        self.rules_up_to = 0

    def fewest(self, most: int = MAX_GPUS) -> Placement | None:
        """Of the search, and of the simple rules if they have been tried."""
        if self.by_search is None and most > self._searched_up_to:
            self.by_search, self._searched_up_to = self._search.fewest_gpus(self._load, most), most
        return min(filter(None, [self.by_search, *self.by_rule.values()]), key=len, default=None)

    def try_rules(self) -> None:
        fewest, evaluator = self.fewest(), self._evaluator
        ours = len(fewest) if fewest else lower_bound(evaluator.demand, self._load)
        self.rules_up_to = most = min(MAX_GPUS, 3 * ours + 4)
        self._report("Trying simple rules")
        found = in_parallel(lambda rule: rule.fewest_gpus(evaluator, self._load, most), BASELINES)
        self.by_rule = {rule.name: groups for rule, groups in zip(BASELINES, found, strict=True)}

    def fleets(self, size: int | None, is_roomy: bool, most: int = MAX_GPUS) -> Iterator[Fleet]:
        """Ever safer ones, of the fewest servers or of at most `size`."""
        most = size or most
        fleets = (
            self._mended() if self._earlier else self._fresh(size, is_roomy, most - self._spare)
        )
        for fleet in fleets:
            whole = self._with_standbys(fleet) if self._spare else fleet
            if whole and whole.servers <= most:
                yield whole

    def best_effort(self, size: int) -> Fleet:
        """The roomiest on `size` servers, whether or not that meets the target."""
        if found := self._roomiest(size):
            return self._tuned(found[0], max(1.0, found[1]))
        return self._tuned(self._balanced(size), 1.0)

    def _fresh(self, size: int | None, is_roomy: bool, most: int) -> Iterator[Fleet]:
        fewest = self.fewest(most)
        if size:
            least = len(fewest) if fewest and self._spare else most
            counts = range(most, max(1, least) - 1, -1)
        else:
            counts = range(len(fewest), len(fewest) + 1) if fewest and is_roomy else range(0)
        for count in counts:
            if (found := self._roomiest(count)) and found[1] >= self._load:
                yield self._tuned(*found)
        if fewest is None:
            yield from self._judged_together(most)
            return
        for load in (self._load * margin for margin in RETRY_MARGINS):
            groups = fewest if load == self._load else self._search.fewest_gpus(load, most)
            if groups:
                yield self._tuned(groups, load, is_roomy)
        for count in sorted({math.ceil(len(fewest) * times) for times in _RETRY_SIZES}):
            if count <= most:
                yield self._tuned(self._balanced(count), self._load)

    def _judged_together(self, most: int) -> Iterator[Fleet]:
        """A very long request can spoil the p99 of any one server, and yet not the fleet's."""
        evaluator = self._evaluator
        if self._spare or not evaluator.fits_when_idle(evaluator.demand.everything):
            return
        count = lower_bound(evaluator.demand, self._load)
        most = min(most, _TOGETHER_TIMES * count + _TOGETHER_MORE)
        while count <= most:
            fleet = self._tuned(self._balanced(count), self._load, is_roomy=False)
            yield fleet._replace(is_judged_together=True)
            count += 1 + count // 12

    def _mended(self) -> Iterator[Fleet]:
        evaluator = self._evaluator
        gpus = [gpu for gpu in self._earlier.gpus if not gpu.covers] if self._earlier else []
        groups = earlier_plans.groups_of(gpus, evaluator.demand)
        for load in (self._load * margin for margin in RETRY_MARGINS):
            placement = earlier_plans.mended(evaluator, groups, load, self._report)
            if placement is None:
                return
            slots = [gpu.max_loras for gpu in gpus]
            yield self._tuned(placement, load, kept_slots=dict(enumerate(slots)))

    def _with_standbys(self, fleet: Fleet) -> Fleet | None:
        covers = [gpu.covers for gpu in self._earlier.gpus if gpu.covers] if self._earlier else []
        covers_all = sorted(sum(covers, ())) == list(range(fleet.servers))
        return with_standbys(self._evaluator, fleet, self._report, covers if covers_all else None)

    def _roomiest(self, servers: int) -> tuple[Placement, float] | None:
        fewest, size = self.fewest(), self._evaluator.demand.size
        if fewest is None:
            return self._search.roomiest(servers, self._load)
        # The last GPU is partly empty, and the one before it shows how much it could hold.
        sizes = [sum(map(size, group)) for group in fewest[-2:]]
        filled = len(fewest) - 1 + (min(1, sizes[1] / sizes[0]) if sizes[1:] and sizes[0] else 0.5)
        known = (fewest, self._load) if len(fewest) <= servers else None
        return self._search.roomiest(servers, self._load * servers / filled, known)

    def _balanced(self, servers: int) -> Placement:
        return [group for group in by_demand(self._evaluator.demand, servers) if group]

    def _tuned(
        self,
        groups: Placement,
        load: float,
        is_roomy: bool = True,
        kept_slots: dict[int, int] | None = None,
    ) -> Fleet:
        """A server keeps its slots if they still do, so that it need not restart."""
        evaluator = self._evaluator

        def slots_of(number: int) -> int:
            self._report("Choosing slots")
            group, kept = groups[number], (kept_slots or {}).get(number)
            if kept and kept <= evaluator.most_slots(group) and evaluator.passes(group, kept, load):
                return kept
            fitting = None if is_roomy else evaluator.slots_that_fit(group, load)
            return evaluator.best_slots(group, load) if fitting is None else fitting

        slots = in_parallel(slots_of, range(len(groups)))
        return Fleet(list(map(evaluator.route, groups, slots)), load)
