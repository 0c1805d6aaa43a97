"""One GPU of a plan: its flags, checked by the twin on seeds that the search never saw."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.plan.demand import AdapterShare, Demand, Group
from loratwin.plan.evaluator import SEARCH_SEEDS, GpuEvaluator
from loratwin.plan.stored import GpuPlan, LogWindow, SlotPoint
from loratwin.search.slo import tail_ms
from loratwin.twin import Outcome
from loratwin.workload import BASE_MODEL

CONFIRMING_SEEDS = 3
_MOST_SAMPLED = 10_000
_CURVE_RATIOS = (0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 4)


class TtftSample(NamedTuple):
    """TTFTs of one adapter on one GPU. Each stands for `stride` requests."""

    ttft_ms: NDArray
    stride: int


class Confirmed(NamedTuple):
    gpu: GpuPlan
    # Of the confirming runs, by the adapter's number in the log.
    samples: dict[int, TtftSample]


def confirm(evaluator: GpuEvaluator, group: Group, slots: int, attempt: int) -> Confirmed:
    demand, profile, max_rank = evaluator.demand, evaluator.profile, evaluator.max_rank(group)
    first_seed = len(SEARCH_SEEDS) + attempt * CONFIRMING_SEEDS
    outcomes = [evaluator.run(group, slots, 1.0, first_seed + i) for i in range(CONFIRMING_SEEDS)]
    assessments = [evaluator.slo.assess(outcome) for outcome in outcomes]
    shares = [share for share in group if share.adapter != BASE_MODEL]
    most_slots = evaluator.most_slots_that_start(max_rank)
    # A profile measured with its own limit says nothing about a server started without one.
    usual_len = profile.engine.max_model_len if profile.server_args else None
    starts = evaluator.starts_unshortened(slots, max_rank)
    gpu = GpuPlan(
        adapters=tuple(demand.log.names[share.adapter] for share in shares),
        weights=tuple(share.weight for share in shares),
        base_model_weight=sum(share.weight for share in group if share.adapter == BASE_MODEL),
        max_loras=slots,
        max_cpu_loras=len(shares),
        max_lora_rank=max_rank,
        max_model_len=usual_len if starts else evaluator.max_model_len,
        kv_tokens=profile.kv_tokens(slots, max_rank),
        meets_target=all(assessment.slo_ratio <= 1 for assessment in assessments),
        p99_ttft_ms=finite(max(assessment.tail_ttft_ms for assessment in assessments)),
        mean_tpot_ms=finite(max(assessment.tpot_ms for assessment in assessments)),
        peak_kv_share=round(max(outcome.peak_kv_share for outcome in outcomes), 4),
        stretch=peak_of(demand, group),
        most_slots_that_start=most_slots,
        slot_curve=_slot_curve(evaluator, group, slots),
    )
    return Confirmed(gpu, _samples(shares, outcomes))


def pooled_p99_ms(samples: list[TtftSample]) -> float | None:
    """The p99 TTFT of an adapter over all the GPUs that serve it."""
    if not samples:
        return None
    ttft_ms = np.concatenate([sample.ttft_ms for sample in samples])
    strides = np.concatenate([np.full(len(sample.ttft_ms), sample.stride) for sample in samples])
    order = ttft_ms.argsort()
    requests = strides[order].cumsum()
    return finite(float(ttft_ms[order[requests.searchsorted(0.99 * requests[-1] - 1e-9)]]))


def _samples(shares: list[AdapterShare], outcomes: list[Outcome]) -> dict[int, TtftSample]:
    """Only what an adapter's p99 needs, since a fleet's runs have 100 million requests."""
    adapter = np.concatenate([outcome.requests["adapter"] for outcome in outcomes])
    ttft_ms = np.concatenate([outcome.requests["ttft_ms"] for outcome in outcomes])
    order = np.argsort(adapter, kind="stable")
    by_share = np.split(ttft_ms[order], adapter[order].searchsorted(range(len(shares))))[1:]
    samples = {}
    for share, its_ttft_ms in zip(shares, by_share, strict=True):
        if not (count := len(its_ttft_ms)):
            continue
        if share.weight == 1:  # no other GPU adds to it
            samples[share.adapter] = TtftSample(np.array([tail_ms(its_ttft_ms, 0, 0.99)]), count)
        else:
            stride = math.ceil(count / _MOST_SAMPLED)
            samples[share.adapter] = TtftSample(np.sort(its_ttft_ms)[::-stride].copy(), stride)
    return samples


def peak_of(demand: Demand, group: Group) -> LogWindow:
    window = demand.peak_window(group)
    rate_per_s = len(demand.requests(group, window, seed=0).arrival_s) / window.length_s
    return LogWindow(start_s=window.start_s, length_s=window.length_s, rate_per_s=rate_per_s)


def finite(latency_ms: float) -> float | None:
    return round(latency_ms, 2) if math.isfinite(latency_ms) else None


def _slot_curve(evaluator: GpuEvaluator, group: Group, slots: int) -> tuple[SlotPoint, ...]:
    most = evaluator.most_slots(group)
    points = []
    for count in sorted({min(most, max(1, round(slots * ratio))) for ratio in _CURVE_RATIOS}):
        assessment = evaluator.assess(group, count, 1 + evaluator.slo.headroom, SEARCH_SEEDS[0])
        ttft_ms, tpot_ms = finite(assessment.tail_ttft_ms), finite(assessment.tpot_ms)
        points.append(SlotPoint(max_loras=count, p99_ttft_ms=ttft_ms, mean_tpot_ms=tpot_ms))
    return tuple(points)
