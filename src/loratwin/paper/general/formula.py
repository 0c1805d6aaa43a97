"""The formula: the most adapters of the steady state, and the general model's features there."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.core.search.steady_state import MOST_ADAPTERS, Case, SteadyState

# Each feature's name in a rule, and its definition.
WORDS = {
    "has_latency_target": ("criterion", "A latency target, or the paper's rule of 90% served"),
    "load": ("load", "The traffic over what the GPU would carry if no request waited for a slot"),
    "busy_adapters": ("busy adapters", "The mean number of adapters that have a request open"),
    "busy_per_slot": ("busy adapters per slot", "The busy adapters over the slots"),
    "slots_per_adapter": ("slots per adapter", "G over N"),
    "slots_kv_share": ("slots' share of the cache", "The share of the KV cache that slots take"),
    "requests_kv_share": ("cache use", "The share of what they leave that running requests hold"),
    "sequences_share": ("batch fill", "The running requests over `--max-num-seqs`"),
    "running": ("batch", "The mean number of running requests"),
    "slowdown": ("slowdown", "A step's time over that of a step with one request"),
    "tpot_use": ("TPOT use", "A step's time over the TPOT target; 0 without one"),
    "ttft_use": ("TTFT use", "The longest prompt's prefill over the TTFT target; 0 without"),
    "stay": ("stay", "A request's time over the TTFT target, or else over the run's length"),
    "prefill_share": ("prefill share", "The share of the GPU's time that prompts take"),
    "loading_share": ("loading share", "The share of its time that loading adapters takes"),
    "batch_swing": ("batch swing", "The standard deviation of the batch over its mean"),
    "gap_cv": ("burstiness", "The standard deviation of an adapter's gaps over their mean"),
    "skew": ("skew", "The highest rate of an adapter over the mean rate"),
    "cached_share": ("cached share", "The share of the prompt tokens found in the prefix cache"),
}


class Features(NamedTuple):
    """Of a server at the formula's number of adapters. None has a unit."""

    has_latency_target: NDArray
    load: NDArray
    busy_adapters: NDArray
    busy_per_slot: NDArray
    slots_per_adapter: NDArray
    slots_kv_share: NDArray
    requests_kv_share: NDArray
    sequences_share: NDArray
    running: NDArray
    slowdown: NDArray
    tpot_use: NDArray
    ttft_use: NDArray
    stay: NDArray
    prefill_share: NDArray
    loading_share: NDArray
    batch_swing: NDArray
    gap_cv: NDArray
    skew: NDArray
    cached_share: NDArray


class Formula(SteadyState):
    """`adapters` has the most that meet the criterion on each of `slots`."""

    def __init__(self, case: Case, slots: ArrayLike) -> None:
        super().__init__(case, slots, all_wait=True)
        self.adapters = self.most_adapters()

    def features(self) -> Features:
        case, slo, profile = self.case, self.slo, self.case.profile
        adapters, rates_per_s = np.maximum(self.adapters, 1), case.scenario.rates_per_s
        state, slots = self.at(adapters), np.minimum(self.slots, adapters)
        stay_s = case.request.output_tokens * state.step_s
        features = Features(
            has_latency_target=np.array(slo is not None),
            load=adapters / np.maximum(self.most_adapters(needs_slots=False), 1),
            busy_adapters=state.busy_adapters,
            busy_per_slot=state.busy_adapters / slots,
            slots_per_adapter=slots / adapters,
            slots_kv_share=1 - self.kv_tokens / profile.memory.kv_tokens_without_slots,
            requests_kv_share=state.kv_share,
            sequences_share=state.running / profile.engine.max_sequences,
            running=state.running,
            slowdown=1e3 * state.step_s / case.fastest_step_ms,
            tpot_use=1e3 * state.step_s / slo.tpot_ms if slo else np.array(0),
            ttft_use=np.array(case.longest_prefill_ms / slo.ttft_ms if slo else 0),
            stay=stay_s / (slo.ttft_ms / 1e3 if slo else case.duration_s),
            prefill_share=np.clip(state.prefill_s / state.step_s, 0, 1),
            loading_share=np.clip(state.loading_s / state.step_s, 0, 1),
            batch_swing=state.batch_swing,
            gap_cv=np.array(case.gap_cv),
            skew=np.max(rates_per_s) / np.mean(rates_per_s),
            cached_share=state.cached_tokens / case.request.prompt_tokens,
        )
        return Features(*(np.broadcast_to(each, slots.shape).astype(float) for each in features))


def slot_ladder(case: Case) -> NDArray:
    """Numbers of slots from 1 to the most that start, about a fifth apart."""
    most = min(case.most_slots, MOST_ADAPTERS // 4)
    return np.unique(np.rint(np.geomspace(1, most, 2 + int(np.log(most) / 0.18))).astype(int))
