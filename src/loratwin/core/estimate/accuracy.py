"""How far an estimate can be trusted: its errors at other sites, and what no real run backs."""

import math
from collections.abc import Sequence
from statistics import NormalDist, median
from typing import Any

from loratwin.core.estimate.constants import Family, SiteError
from loratwin.core.estimate.quantization import WEIGHT_ONLY
from loratwin.core.estimate.server import Server
from loratwin.core.profile.versions import version_warning

_LARGEST_SERVER_GPUS = 8
# The margin covers this share of sites, if their errors are normal.
_COVERED_SHARE = 0.95


def evidence(server: Server, errors: Sequence[SiteError]) -> dict[str, Any]:
    """The keys of an `EstimateBasis` that say how far it may be off."""
    alike, statement = (
        _slownesses(errors, server.model.kind),
        "This profile is estimated, not measured.",
    )
    if len(alike) < 2:  # while the constants are being fitted
        return {"statement": statement}
    doubts, lora_doubts = _doubts(server, errors), _lora_doubts(server)
    typical_pct, worst_pct = 100 * median(map(abs, alike)), -100 * math.expm1(-max(0, *alike))
    statement = (
        f"{statement[:-1]}: at real sites left out of its fit, such estimates were "
        f"typically {typical_pct:.0f}% off, and at worst {worst_pct:.0f}% too fast."
    )
    # A few sites can agree by luck, so no family's spread is taken to be under the dense models'.
    middle, spread = median(alike), max(_spread(alike), _spread(_slownesses(errors, "dense")))
    if server.drafting and (of_gains := _slownesses(errors, "speculation")):
        middle = max(0, middle) + max(0, median(of_gains))
        spread = math.hypot(spread, math.hypot(*of_gains) / math.sqrt(len(of_gains)))
        gain_pct = 100 * median(map(abs, of_gains))
        statement += f" The gain from speculation was typically {gain_pct:.0f}% off."

    def margin(doubts: int) -> float:
        """A bound on the next site's error. Each doubt is taken to add the variance again."""
        deviations = NormalDist().inv_cdf(_COVERED_SHARE) * math.sqrt(1 + 1 / len(alike) + doubts)
        return round(math.expm1(max(0.0, middle) + deviations * spread), 2)

    return {
        "statement": statement,
        "error_pct": round(typical_pct, 1),
        "cautions": _no_run_has(doubts),
        "lora_cautions": _no_run_has(lora_doubts),
        "slower": margin(len(doubts)),
        "lora_slower": margin(len(doubts) + len(lora_doubts)),
    }


def _slownesses(errors: Sequence[SiteError], family: Family) -> list[float]:
    return [each.slowness for each in errors if each.family == family and each.slowness is not None]


def _spread(slownesses: list[float]) -> float:
    """It rests on medians, since a few sites have one run or an odd machine."""
    middle = median(slownesses)
    return median(abs(each - middle) for each in slownesses) / NormalDist().inv_cdf(0.75)


def _doubts(server: Server, errors: Sequence[SiteError]) -> list[str]:
    gpu, model = server.gpu, server.model
    kernel = server.weights.kernel_on(gpu.capability)
    doubts = {
        f"the GPU {gpu.name}": not any(gpu.name in each.gpu_types for each in errors),
        f"vLLM {server.vllm_version}": version_warning(server.vllm_version) is not None,
        f"servers of over {_LARGEST_SERVER_GPUS} GPUs": server.gpus > _LARGEST_SERVER_GPUS,
        "images or sound, since only text is simulated": model.tower_weights > 0,
        f"vLLM {server.vllm_version}, which is too old to run this model": server.is_before_model,
        "this estimate of a hybrid on a B200, whose only runs were twice as slow": bool(
            model.states
        )
        and int(gpu.capability) == 10,
        "sparse attention": any(each.latent and each.latent.top_tokens for each in model.attention),
        "a draft that is a whole model": getattr(server.drafting, "method", "") == "draft_model",
        "32-bit weights": server.value_bytes == 4,
        "a dense model in MXFP4": kernel == "mxfp4" and not model.has_experts,
        "experts with 4-bit integer weights": server.weights.name == "w4a16"
        and kernel == WEIGHT_ONLY
        and model.kind == "experts",
    }
    return [topic for topic, applies in doubts.items() if applies]


def _lora_doubts(server: Server) -> list[str]:
    doubts = {
        "LoRA on a mixture of experts": server.model.has_experts,
        "LoRA on recurrent layers or latent attention": server.model.kind in ("hybrid", "latent"),
        "LoRA with speculation": server.drafting is not None,
        "LoRA with tensor parallelism": server.gpus > 1,
        "LoRA on quantised weights": server.weights.bytes_per_weight < 2,
    }
    return [topic for topic, applies in doubts.items() if applies]


def _no_run_has(topics: list[str]) -> tuple[str, ...]:
    return (f"The real runs hold no evidence for: {'; '.join(topics)}.",) if topics else ()
