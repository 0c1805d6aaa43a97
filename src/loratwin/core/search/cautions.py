"""Reasons to doubt, or to dislike, a simulated result."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile
from loratwin.core.profile.margin import estimate_statement
from loratwin.core.twin import Outcome

# A share of tokens, not of prompts, so that a few very long prompts count too.
_LONG_PROMPTS_SHARE = 0.01


def estimate_warnings(profile: Profile, has_lora: bool) -> list[str]:
    """For figures that come without a verdict, whose basis would say the same."""
    return [estimate_statement(profile, has_lora)] if profile.estimate else []


def missing_checkpoint(profile: Profile) -> list[str]:
    if not (profile.estimate and profile.estimate.needs_checkpoint):
        return []
    return [
        f"The files of {profile.model.name} do not hold {profile.estimate.weight_type} weights. "
        "Serve a checkpoint that does."
    ]


def without_lora(profile: Profile) -> list[str]:
    if not profile.estimate or profile.estimate.has_lora:
        return []
    return [f"vLLM has no LoRA for {profile.model.name}, so this profile serves no adapters."]


def outside_calibration(
    profile: Profile, adapters: int, slots: int, max_rank: int, rate_per_s: float
) -> list[str]:
    known = profile.calibrated
    if profile.estimate:
        warnings = missing_checkpoint(profile)
        if known and profile.cost_basis.get("slot") != "observed" and slots > 2 * known.max_slots:
            warnings.append(
                f"It was calibrated with {known.max_slots} slots, and this has {slots}."
            )
        return warnings
    if known is None:
        return [f"{profile.name} was not calibrated on a real server. To do so: loratwin profile."]
    pairs = {
        "adapters": (adapters, known.max_adapters),
        "slots": (slots, known.max_slots),
        "rank": (max_rank, known.max_rank),
        "requests/s": (rate_per_s, known.max_rate_per_s),
    }
    beyond = [
        f"{name} {value:,.4g} (measured up to {limit:,.4g})"
        for name, (value, limit) in pairs.items()
        if value > limit
    ]
    return [f"Outside the calibrated range: {', '.join(beyond)}."] if beyond else []


def unmeasured_attention(profile: Profile, prompt_tokens: NDArray) -> list[str]:
    """A warning if prompts run beyond the contexts whose prefill the profile measured."""
    attention = profile.prefill_attention
    long_tokens = prompt_tokens[prompt_tokens > attention.free_tokens]
    share = long_tokens.sum(dtype=np.int64) / max(1, prompt_tokens.sum(dtype=np.int64))
    if attention.is_measured or share < _LONG_PROMPTS_SHARE:
        return []
    return [
        f"Prompts of over {attention.free_tokens:,} tokens, and up to {long_tokens.max():,}, hold "
        f"{share:.0%} of the prompt tokens. {profile.name} never measured prefill attention, so "
        "that cost is estimated from the model's shape. loratwin profile measures it on a GPU."
    ]


def too_short(outcome: Outcome) -> list[str]:
    is_cut_off = outcome.mean_waiting < 1 and outcome.status == "starved"
    if not is_cut_off:
        return []
    return ["Nothing queues: the run ends before its requests do. Raise --duration."]


def uncached_prefixes(profile: Profile, has_prefixes: bool) -> list[str]:
    if profile.engine.prefix_caching or not has_prefixes:
        return []
    return ["Prompts share prefixes, but prefix caching is off. To use it, give --prefix-caching."]
