"""The cheapest fleet over GPU types, tensor-parallel sizes and token budgets.

Each type is planned in full as it would be alone. Its other set-ups are screened by how much of the
busiest stretch one server carries, and the best few are planned in full too.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from loratwin.core.errors import InputError, require_between
from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.budget import require_room_for_weights
from loratwin.core.estimate.gpus import find_gpu
from loratwin.core.estimate.model_files import ModelSource, find_model
from loratwin.core.parallel import in_parallel
from loratwin.core.profile import Profile
from loratwin.core.traces.log import TrafficLog
from loratwin.plan.demand import Demand
from loratwin.plan.goal import Goal
from loratwin.plan.limits import limit_on_any_gpus, limit_without_plan
from loratwin.plan.placement import most_that_fit
from loratwin.plan.planner import Planner
from loratwin.plan.search import Report
from loratwin.plan.shares import evenly_mixed
from loratwin.plan.sizing import Sizer
from loratwin.plan.stored import HOURS_PER_MONTH, Plan, TypePlan

MAX_GPU_TYPES = 32
_TENSOR_PARALLEL = (1, 2, 4, 8)
_BATCHED_TOKENS = (512, 2048, 8192, 16384)
# On a small log, a full plan is quick and rounding decides, so more set-ups get one.
_SMALL_LOG_REQUESTS, _FINALISTS = 200_000, 4
# For the screen, an adapter is cut into pieces of at most this share of one server's time.
_PIECE_WORK = 0.05
_MOST_PIECES = 4096
# A set-up replaces one with fewer GPUs a server, or with vLLM's default, only if it is this good.
_CLEARLY_BETTER = 0.97


class _Best(NamedTuple):
    row: TypePlan
    planner: Planner | None


class GpuTypes:
    """`prices` are for a GPU-hour. What `settings` of `estimate_profile` fix is not searched."""

    def __init__(
        self,
        prices: Mapping[str, float],
        model: ModelSource,
        settings: Mapping[str, Any],
        prefix_caching: bool | None = None,
    ) -> None:
        if len(prices) > MAX_GPU_TYPES:
            raise InputError(f"There are {len(prices)} GPU types. Give at most {MAX_GPU_TYPES}.")
        for gpu_type, price in prices.items():
            find_gpu(gpu_type)
            require_between(f"The price of {gpu_type}", price, 1e-6, 1e9)
        self._prices, self._model, self._settings = prices, find_model(model), settings
        self._prefix_caching = prefix_caching
        self._starting: dict[str, list[Profile]] = {gpu_type: [] for gpu_type in prices}
        self._refusals: dict[str, InputError] = {}
        for gpu_type, profiles in self._starting.items():
            for size in self._searched("tensor_parallel", _TENSOR_PARALLEL):
                try:
                    profiles.append(self._estimate(gpu_type, tensor_parallel=size))
                except InputError as error:
                    self._refusals.setdefault(gpu_type, error)
        if not any(self._starting.values()):
            raise next(iter(self._refusals.values()))
        # Any of them serves to read the traffic.
        self.some_profile = next(filter(None, self._starting.values()))[0]

    def cheapest(self, log: TrafficLog, goal: Goal, report: Report) -> tuple[Plan, Profile]:
        """The plan of the cheapest type, with every type's best in `gpu_types`."""
        busiest = _busiest_stretch(log, self.some_profile, goal)
        best_of = partial(self._best_of, log=log, busiest=busiest, goal=goal, report=report)
        found = in_parallel(best_of, list(self._prices))
        found.sort(key=lambda best: (best.row.cost_per_month or math.inf, best.planner is None))
        (row, planner), rows = found[0], [best.row for best in found]
        del found
        assert planner is not None
        plan = planner.plan().with_cost(row.price_per_gpu_hour)
        if plan.meets_target:  # the last check may have added a server
            rows[0] = _priced(row, planner, plan.total_gpus, log, goal)
        update = {
            "gpu_type": plan.gpu_type if plan.meets_target else None,
            "gpu_types": tuple(rows),
            "warnings": (*_close_call(rows), *plan.warnings),
        }
        return plan.model_copy(update=update), planner.profile

    def _best_of(
        self, gpu_type: str, log: TrafficLog, busiest: TrafficLog, goal: Goal, report: Report
    ) -> _Best:
        row = TypePlan(gpu_type=find_gpu(gpu_type).name, price_per_gpu_hour=self._prices[gpu_type])
        if not self._starting[gpu_type]:
            return _Best(row.model_copy(update={"reason": str(self._refusals[gpu_type])}), None)

        def say(_: str) -> None:
            report("Comparing GPU types")

        finalists = _FINALISTS if len(log.requests.adapter) < _SMALL_LOG_REQUESTS else 1
        alone = self._starting[gpu_type][0]
        best = Planner(alone, log, goal, say)
        fewest = best.fewest_gpus()
        is_least = fewest == alone.gpus_per_server * (1 + goal.spare)
        screened = [] if is_least else self._screened(gpu_type, busiest, goal, say)
        for place, profile in enumerate(screened):
            if profile is not alone and place < (finalists if fewest else _FINALISTS):
                planner = Planner(profile, log, goal, say)
                if gpus := planner.fewest_gpus(fewest - 1 if fewest else None):
                    best, fewest = planner, gpus
        if fewest is None:
            limit = limit_on_any_gpus(best.problem) or limit_without_plan(
                best.problem, goal.is_pool
            )
            return _Best(row.model_copy(update={"reason": limit.reason}), best)
        return _Best(_priced(row, best, fewest, log, goal), best)

    def _screened(
        self, gpu_type: str, busiest: TrafficLog, goal: Goal, say: Report
    ) -> list[Profile]:
        """The likeliest first: each size with vLLM's token budget, and the best with the others."""
        scored: list[tuple[float, Profile]] = []

        def add(profile: Profile) -> None:
            say("")
            gpus = _screened_gpus(profile, busiest, goal)
            scored.append((gpus / _CLEARLY_BETTER if scored else gpus, profile))
            scored.sort(key=lambda pair: pair[0])

        for profile in self._starting[gpu_type]:
            if not scored or profile.gpus_per_server < scored[0][0]:
                add(profile)
        best = scored[0][1]
        for tokens in self._searched("max_num_batched_tokens", _BATCHED_TOKENS):
            if tokens != best.engine.max_batched_tokens:
                with suppress(InputError):  # it does not start with that budget
                    sizes = {
                        "tensor_parallel": best.gpus_per_server,
                        "max_num_batched_tokens": tokens,
                    }
                    add(self._estimate(gpu_type, **sizes))
        return [profile for _, profile in scored]

    def _searched(self, setting: str, values: tuple[int, ...]) -> tuple[int, ...]:
        return (self._settings[setting],) if setting in self._settings else values

    def _estimate(self, gpu_type: str, **searched: Any) -> Profile:
        profile = estimate_profile(gpu_type, self._model, **{**self._settings, **searched})
        require_room_for_weights(profile)
        return profile.with_prefix_caching(self._prefix_caching)


def _busiest_stretch(log: TrafficLog, profile: Profile, goal: Goal) -> TrafficLog:
    demand = Demand(log, profile, goal.stretch_s)
    start_s, length_s, *_ = demand.peak(demand.everything)
    rows = slice(*log.requests.arrival_s.searchsorted([start_s, start_s + length_s]))
    log = log.take(rows)
    requests = log.requests._replace(arrival_s=log.requests.arrival_s - start_s)
    return replace(log, requests=requests, span_s=length_s, is_drawn=False)


def _screened_gpus(profile: Profile, busiest: TrafficLog, goal: Goal) -> float:
    """The GPUs needed if every server did as well as one with a typical mix of adapters."""
    problem = replace(goal.problem(profile, busiest), may_shorten=True)
    demand, load = problem.demand, problem.stress.load
    if limit_on_any_gpus(problem) or not problem.fits_when_idle(demand.everything):
        return math.inf
    total = demand.size(*demand.everything)
    piece_size = max(_PIECE_WORK / load, total / _MOST_PIECES)
    shares = [
        piece
        for whole in evenly_mixed(demand.busiest_first())
        for piece in whole.pieces(max(1, math.ceil(demand.size(whole) / piece_size)))
    ]
    carried = demand.size(*most_that_fit(Sizer(problem), shares, problem.stress, 0.5 / load))
    return profile.gpus_per_server * total / carried if carried else math.inf


def _priced(row: TypePlan, planner: Planner, gpus: int, log: TrafficLog, goal: Goal) -> TypePlan:
    """The cost of a token is at the log's mean rate, over prompts and outputs together."""
    profile, hours = planner.profile, goal.schedule_s and planner.plan().gpu_hours_per_day
    cost_per_hour = (hours / 24 if hours else gpus) * row.price_per_gpu_hour
    tokens = goal.scale * sum(int(column.sum(dtype=int)) for column in log.requests[2:])
    figures = {
        "gpus": gpus,
        "tensor_parallel": profile.gpus_per_server,
        "max_num_batched_tokens": profile.engine.max_batched_tokens,
        "cost_per_month": round(HOURS_PER_MONTH * cost_per_hour, 6),
        "cost_per_million_tokens": float(f"{cost_per_hour * log.span_s / 3600 / tokens * 1e6:.4g}"),
        "estimate_error_pct": profile.estimate and profile.estimate.error_pct,
    }
    return row.model_copy(update=figures)


def _close_call(rows: list[TypePlan]) -> list[str]:
    first, *others = rows
    rivals = [
        f"{other.gpu_type} costs {lead:.0%} more, and the error is about {error_pct:.0f}%"
        for other in others
        if other.cost_per_month and first.cost_per_month
        for lead in [other.cost_per_month / first.cost_per_month - 1]
        for error_pct in [math.hypot(first.estimate_error_pct or 0, other.estimate_error_pct or 0)]
        if 100 * lead <= error_pct
    ]
    text = f"The lead of {first.gpu_type} is within the estimates' error: {'; '.join(rivals)}."
    return [f"{text} Measure before you commit."] if rivals else []
