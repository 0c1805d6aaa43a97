"""The parts of an estimate that observations can correct, each by one factor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from loratwin.core.profile import Profile, StepShape


class Part(NamedTuple):
    cost: str  # the name under which a profile says whether it was observed
    keys: str  # as section.key


PARTS = {
    # These two also scale the token curve: its value at one token, and its rise from there.
    "step": Part("step", "step.base_ms host.step_ms host.decode_launch_ms"),
    "curve": Part("prefill_token", ""),
    "prefill": Part("prefill_token", "step.prefill_token_ms"),
    "decode": Part("decode_token", "step.decode_token_ms host.request_ms"),
    "context": Part("context_token", "step.context_token_ms window.context_token_ms"),
    "attention": Part("prefill_attention", "step.prefill_pair_ms window.prefill_pair_ms"),
    "launch": Part("launches", "host.mixed_launch_ms host.eager_launch_ms host.lora_launch_ms"),
    "lora": Part("lora", "step.lora_ms lora.kernels_ms lora.busy_kernels_ms"),
    "batch_change": Part(
        "lora", "host.batch_change_ms host.batch_change_token_ms host.unhidden_ms"
    ),
    "lora_token": Part("lora_token", "lora.activation_token_ms lora.shrink_loop_ms"),
    "adapter": Part("adapter", "lora.weights_rank_ms host.adapter_ms host.listed_adapter_ms"),
    "tiles": Part("adapter", "lora.busy_shrink_ms lora.busy_expand_ms"),
    "slot": Part("slot", "lora.launched_shrink_ms lora.launched_expand_ms"),
    "load": Part("cpu_load", "load.cpu_ms load.cpu_rank_ms load.copy_ms load.copy_rank_ms"),
    "disk": Part("disk_load", "load.disk_ms load.disk_rank_ms"),
    "queue": Part("slot_queue", ""),
    "frontend": Part("frontend", "step.frontend_ms"),
    "intake": Part("frontend", "host.intake_ms host.intake_token_ms"),
}
COSTS = tuple(dict.fromkeys(part.cost for part in PARTS.values()))
OF_THE_HOST = ["load", "disk", "queue", "frontend", "intake"]
# An estimate has no cost for passing over a request that waits for a slot, so this one is scaled.
_SKIPPED_MS, _SKIPPED = 0.001, 64
# The steps in which some part matters most. A correction must be plausible in them all.
_BATCH, _SLOTS, _LONG_TOKENS = 128, 32, 8192
_LEAST_BASE_MS = 1e-3


def with_factors(estimate: Profile, factors: Mapping[str, float]) -> Profile:
    corrected, speculation = _with_own_factors(estimate, factors), estimate.speculation
    if speculation is None:
        return corrected
    changes: dict[str, Any] = {
        "draft_token_ms": float(factors["decode"] * speculation.draft_token_ms)
    }
    if speculation.plain and (plain := estimate.without_speculation()):
        plain = _with_own_factors(plain, factors)
        changes["plain"] = speculation.plain.model_copy(
            update={"step": plain.step, "physics": plain.physics}
        )
    return corrected.with_changes(speculation=changes)


def _with_own_factors(estimate: Profile, factors: Mapping[str, float]) -> Profile:
    physics = estimate.physics
    sections: dict[str, Any] = dict(physics) | {"step": estimate.step, "load": estimate.load}
    changes: dict[str, dict[str, Any]] = {name: {} for name in sections}
    for name, part in PARTS.items():
        for section, key in (each.split(".") for each in part.keys.split()):
            changes[section][key] = float(factors[name] * getattr(sections[section], key))
    changes["step"]["base_ms"] = max(_LEAST_BASE_MS, changes["step"]["base_ms"])
    changes["step"]["skipped_ms"] = float(factors["queue"] * _SKIPPED_MS)
    ms = np.array(physics.curve.ms)
    rise_ms = ms - ms.min()
    curve_ms = factors["step"] * ms.min() + factors["curve"] * rise_ms
    changes["curve"]["ms"] = tuple(curve_ms.tolist())
    changed = {name: section.model_copy(update=changes[name]) for name, section in sections.items()}
    outer = {name: changed.pop(name) for name in ("step", "load")}
    return estimate.model_copy(update=outer | {"physics": physics.model_copy(update=changed)})


def shares_of(estimate: Profile, slots: int, max_rank: int, step_times: float) -> pd.Series:
    """Each part's largest share of a step, if steps take `step_times` as long as estimated.

    What the host does is compared with a step of one token.
    """
    shape, nothing = _telling_steps(estimate, slots, max_rank), dict.fromkeys(PARTS, 0.0)
    step_ms = step_times * estimate.step_ms(shape)

    def share(name: str) -> float:
        alone = with_factors(estimate, nothing | {name: 1.0})
        if name not in OF_THE_HOST:
            return float(np.max((alone.step_ms(shape) - _LEAST_BASE_MS) / step_ms))
        host = alone.physics.host
        load_ms = alone.load.from_cpu_ms(max_rank) + alone.load.from_disk_ms(max_rank)
        other_ms = alone.step.frontend_ms + host.intake_ms + _SKIPPED * alone.step.skipped_ms
        return float((load_ms + other_ms) / step_ms.min())

    return pd.Series({name: share(name) for name in PARTS})


def _telling_steps(estimate: Profile, slots: int, max_rank: int) -> StepShape:
    engine = estimate.engine
    length = min(_LONG_TOKENS, engine.max_model_len, estimate.memory.kv_tokens_without_slots)
    batch, chunk = min(_BATCH, engine.max_sequences), min(length, engine.max_batched_tokens)
    context = min(batch * length, estimate.memory.kv_tokens_without_slots)
    slots, many = max(1, slots), max(slots, _SLOTS)
    steps = [
        StepShape(slots, max_rank, 1, 0, adapters=1),
        StepShape(slots, max_rank, batch, 0, adapters=1),
        StepShape(slots, max_rank, batch, 0, context, adapters=1),
        StepShape(many, max_rank, batch, 0, adapters=min(batch, many)),
        StepShape(slots, max_rank, 0, min(chunk, engine.graph_tokens + 1), adapters=1),
        StepShape(many, max_rank, 0, chunk, adapters=1),
        StepShape(slots, max_rank, 0, chunk, 0, 1, prefill_pairs=chunk * (length - chunk / 2)),
    ]
    return StepShape(*np.array(steps, float).T)
